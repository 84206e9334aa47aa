"""Programs, their edits and the tracing of order and narrowing, on heads that are known."""

import numpy as np
import planted
import pytest
import tiny
import torch

import dispersive_heads as dh
from dispersive_heads import lens
from dispersive_heads.heads.explain.written import token_tables
from dispersive_heads.report import about_explanation
from dispersive_heads.task import Task

SMOOTHER, RECENT = (1, 0), (1, 1)
BANDWIDTH, PSEUDO_COUNT = 0.9, 5.0
TARGET = dh.targets.gaussian((25, 75), (4, 14))
FITTED, NEW = TARGET.sample(16, prompts=24), TARGET.sample(16, prompts=8, seed=1)


def build(*, sink=True, kernel=True, recency=0.0):
    planter = planted.Planter()
    against_the_sink = [("one", "bos", torch.tensor([[20 + np.log(PSEUDO_COUNT)]]))] * sink
    writes = 6 * (planter.bump(BANDWIDTH) if kernel else planter.eye)
    planter.plant(SMOOTHER, [*planter.first_digits, *against_the_sink], writes=writes)
    later = "one", "position", torch.arange(planted.POSITIONS)[None].float()
    planter.plant(
        RECENT,
        [later, planted.on_place(0, 200), ("place", "bos", 500 * (1 - torch.eye(3)[2][:, None]))],
        writes=recency * planter.eye,
    )
    return planter.wrapped()


@pytest.fixture(scope="module")
def model():
    return build(recency=0.5)


@pytest.fixture(scope="module")
def programs(model):
    return dh.fit_programs(model, [SMOOTHER, RECENT], FITTED)


def test_programs_recover_the_planted_kernel_sink_and_recency(model, programs):
    smoother, recent = (programs.sel(program=name) for name in ("1.0", "1.1"))
    assert (smoother.main_query, smoother.main_key) == ("comma", "first_digit")
    last = dh.attention(model, NEW, [SMOOTHER]).pattern.values[0, -1]
    assert smoother.pseudo_count == pytest.approx(last[0] / last[1], rel=0.02)
    assert smoother.pseudo_count == pytest.approx(PSEUDO_COUNT, rel=0.2)  # the planted norms lower it a little
    np.testing.assert_allclose(
        smoother.written_kernel, 6 * np.exp(-0.5 * (smoother.offset / BANDWIDTH) ** 2), atol=0.25
    )
    assert abs(smoother.recency) < 0.1 and recent.recency > 3
    assert recent.write_peak == pytest.approx(0.5, abs=0.05) and abs(recent.write_neighbours) < 0.03
    assert programs.numbers <= 10_000 and (programs.explained > 0.98).all()


def test_programs_restore_their_heads_and_survive_saving(model, programs, tmp_path):
    dh.save(programs, tmp_path / "programs.nc")
    loaded = dh.load(tmp_path / "programs.nc")
    restored = dh.evaluate_programs(model, loaded, NEW, orders=2)
    assert restored.restored > 0.98 and (restored.restored_singly > 0.9).all()
    clean, swapped = (dh.extract(model, NEW, lengths=[4, 8, 16], ablate=each).pdf for each in (None, loaded))
    kl = (clean * np.log(clean / swapped)).sum("bin").mean()
    assert restored.kl.sel(run="programs") == pytest.approx(float(kl), abs=1e-5)
    assert "remove 100%" in about_explanation.about_restored(restored) or restored.restored < 0.995
    with pytest.raises(dh.InputError, match="prompts that selected the programs"):
        dh.evaluate_programs(model, loaded, FITTED)


@pytest.mark.parametrize(
    ("style", "form"), [("digits+text", dh.Format(", ", "a: ", decimals=1)), ("whole+text", dh.Format(" "))]
)
def test_a_program_on_the_tree_equals_itself_on_plain_prompts_and_reads_only_earlier_tokens(style, form):
    model, values = tiny.pair(style=style)[1], NEW.samples.values[:1]
    programs = dh.fit_programs(model, ["1.2", "2.0"], FITTED, format=form)
    swapped = dh.extract(model, values, lengths=[3, 9], ablate=programs.sel(program="1.2"))

    with lens.open_probe(model, Task.given(values, format=form)) as probe:

        def forward(tokens):
            # The program runs on a plain prompt that begins with these tokens, and goes on with other numbers.
            whole = next(
                each for each in endings if (plain.tokens(each[None])[0, : tokens.shape[1]] == tokens[0].numpy()).all()
            )
            z = lens.run_programs(programs, plain, whole[None])[0, 0] @ torch.tensor(programs.basis.values[0])

            def swap(value, hook):
                lead = len(plain.spelling.lead)
                value[0, lead:, 2] = z[lead : tokens.shape[1]]
                return value

            return model.run_with_hooks(tokens, fwd_hooks=[(tiny.z_name(1), swap)])

        endings = [np.array([*values[0, :3], next_number, 99]) for next_number in range(100)]
        plain = probe.on(endings[0][None], []).tree
        expected, _ = tiny.plain_trajectory(forward, model.tokenizer, values, [3], form=form)
    np.testing.assert_allclose(swapped.pdf.sel(n=[3]), expected, atol=1e-5)
    assert programs.numbers <= 10_000


def test_programs_of_another_model_or_format_are_refused(model, programs):
    with pytest.raises(dh.InputError, match="from another model"):
        dh.extract(tiny.pair()[1], NEW, ablate=programs)
    with pytest.raises(dh.InputError, match="fitted with format"):
        dh.extract(model, NEW, ablate=programs, format=dh.Format(bos=False))
    with pytest.raises(dh.InputError, match="at least 100 samples"):
        dh.fit_programs(model, ["1.0"], [1, 2, 3])


def test_edits_change_the_written_kernel_as_they_say(programs):
    def logits(**edit):
        return next(token_tables(dh.edit_programs(programs, **edit)))

    before, at = logits(), {offset: index for index, offset in enumerate(logits().offsets)}
    np.testing.assert_allclose(logits(writes=0).kernel[0], before.kernel[0] * (before.offsets == 0), atol=1e-3)
    assert logits(writes=2).kernel[0, at[2]] == pytest.approx(before.kernel[0, at[1]], abs=1e-3)
    removed, scrambled = (logits(writes=0, scrambled=each).logits[0] - before.logits[0] for each in (False, True))
    removed, scrambled = (each - each.mean(1, keepdims=True) for each in (removed, scrambled))
    assert scrambled.std() == pytest.approx(removed.std(), rel=0.02)
    assert abs(np.corrcoef(removed.ravel(), scrambled.ravel())[0, 1]) < 0.4


def test_the_neighbours_of_a_planted_kernel_are_the_models_kernel_as_the_programs_predict(model, programs):
    test = dh.dispersion_test(model, programs, NEW)
    assert test.neighbours_widen.values.tolist() == [True, False]
    predicted, measured = (test.number.sel(origin=each, edit="none") for each in ("predicted", "measured"))
    assert predicted.sel(quantity="kernel_width") == pytest.approx(float(measured[0]), rel=0.05)
    # The prediction takes off the programs' mean on uniform samples, which nothing in the planted model cancels.
    assert predicted.sel(quantity="pseudo_count") == pytest.approx(float(measured[1]), rel=0.25)
    doubled = test.factor.sel(edit="sink doubled", quantity="pseudo_count")
    assert (doubled > 1.4).all()
    assert "those neighbours widen the model's kernel" in about_explanation.about_dispersion(test)
    assert len(dh.plot.edits(test).data) == 5


@pytest.mark.parametrize("make", [lambda: build(kernel=False), lambda: tiny.pair()[1]], ids=["copier", "random"])
def test_a_copier_and_a_random_model_have_no_neighbours_that_matter(make):
    model = make()
    programs = dh.fit_programs(model, [SMOOTHER], FITTED)
    assert abs(programs.write_neighbours) < 0.1
    test = dh.dispersion_test(model, programs, NEW.isel(prompt=slice(4)), lengths=[4, 16])
    assert not test.neighbours_widen.any() and not test.neighbours_help.any()


def test_a_planted_sink_carries_the_narrowing_and_without_it_nothing_narrows():
    options = dict(few=4, repeats=4, count=1, prompts=6, orders=1)
    traced = dh.trace_narrowing(build(), **options)
    assert traced.narrows and traced.carries.all()
    assert (
        np.argwhere(traced.sink_carrier.values).tolist()
        == [list(SMOOTHER)]
        == np.argwhere(traced.head_carrier.values).tolist()
    )
    np.testing.assert_allclose(traced.carried, 1, atol=0.01)
    np.testing.assert_allclose(traced.random_carried, 0, atol=0.01)
    sentence = about_explanation.about_carriers_of_narrowing(traced)
    assert "Patching 1 head and 0 MLPs between the two carries 100%" in sentence and "not clearly" not in sentence
    np.testing.assert_allclose(dh.plot.narrowing(traced).data[1].y, traced.carried.values.ravel())
    for model in (build(sink=False), tiny.pair()[1]):
        traced = dh.trace_narrowing(model, **options)
        assert not traced.narrows and not traced.carries.any()
        assert "nothing to trace" in about_explanation.about_carriers_of_narrowing(traced)


def test_a_program_can_imitate_a_kernel_that_narrows():
    """So, as the manual says, a good program does not show that its head's kernel is fixed."""
    planter = planted.Planter()
    planter.plant_previous_token_head()
    planter.plant_changing_kernel(SMOOTHER, 2.5, 0.7, height=6)
    model, new = planter.wrapped(), TARGET.sample(32, prompts=8, seed=1)
    programs = dh.fit_programs(model, [SMOOTHER], TARGET.sample(32, prompts=16))
    for ablate in (None, programs):
        width = dh.fit_kernel(dh.extract(model, new, lengths=[4, 32], ablate=ablate)).width
        assert np.log(width.sel(n=4) / width.sel(n=32)).mean() > np.log(2)


def test_a_recency_head_carries_the_order_and_a_counting_head_has_none(model):
    traced = dh.trace_order(model, length=6, count=1, prompts=8)
    assert traced.carries and np.argwhere(traced.carrier.values).tolist() == [list(RECENT)]
    assert traced.carried > 0.8 and "Heads 1.1, chosen on other prompts" in about_explanation.about_order(traced)
    assert not dh.trace_order(build(), length=6, count=1, prompts=4).carries
