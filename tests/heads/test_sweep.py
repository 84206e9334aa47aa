import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from scipy import stats

import dispersive_heads as dh
from dispersive_heads.heads.ablate.leaders import with_verdicts
from dispersive_heads.lens.engine.paths import FastPath
from dispersive_heads.report.about_heads import about_sweep
from dispersive_heads.report.tables import sweep_table
from dispersive_heads.stats.intervals import mean_interval, with_interval

SAMPLES = dh.targets.gaussian((30, 70), 5).sample(5, prompts=3)
LENGTHS = [2, 5]
every_class = pytest.mark.parametrize("kind", tiny.CLASSES)


@pytest.fixture(scope="module")
def effects():
    return dh.sweep(
        tiny.pair()[1], SAMPLES, lengths=LENGTHS, metric=lambda run: run.pdf.sel(bin=slice(0, 49)).sum("bin")
    )


@every_class
@pytest.mark.parametrize("method", ["mean", "zero", "resample"])
@pytest.mark.parametrize(("architecture", "style"), [("gemma2", "digits"), ("gpt2", "whole"), ("gpt_neox", "digits")])
def test_cells_equal_plain_hooks_on_plain_prompts(architecture, style, method, kind):
    _, model = tiny.pair(architecture, kind, style)
    swept = dh.sweep(model, SAMPLES, lengths=LENGTHS, method=method)
    donors = swept.donors.values if method != "zero" else None
    for layer, head in [(0, 0), (1, 3), (2, 1)]:
        expected = tiny.plain_ablation(model, SAMPLES.samples.values, LENGTHS, [(layer, head)], method, donors)
        assert abs(expected - swept.clean_pdf.values).max() > 1e-4
        np.testing.assert_allclose(swept.pdf.sel(layer=layer, head=head), expected, atol=1e-5, rtol=0)


def test_effects_are_the_paired_changes_of_separate_runs(effects):
    model = tiny.pair()[1]
    clean, cut = (dh.extract(model, SAMPLES, lengths=LENGTHS, ablate=each) for each in (None, dh.Ablation([(1, 2)])))
    expected = {
        "cross_entropy": (SAMPLES.truth * np.log(clean.pdf / cut.pdf)).sum("bin"),
        "hellinger": np.sqrt(1 - np.sqrt(clean.pdf * cut.pdf).sum("bin")),
        "width": dh.fit_kernel(cut).width - dh.fit_kernel(clean).width,
        "metric": (cut.pdf - clean.pdf).sel(bin=slice(0, 49)).sum("bin"),
    }
    assert effects.pdf.dims == ("layer", "head", "prompt", "n", "bin")
    np.testing.assert_allclose(effects.format_mass.sel(layer=1, head=2), cut.format_mass, atol=1e-6)
    for measure, change in expected.items():
        found = effects.sel(layer=1, head=2, measure=measure)
        interval = stats.ttest_1samp(change.mean("n"), 0).confidence_interval(1 - 0.05 * 3 / 7)
        summary = [found.effect, found.effect_low, found.effect_high]
        np.testing.assert_allclose(summary, [change.mean(), *interval], atol=2e-3 if measure == "width" else 1e-5)
    assert 0 < effects.noise_floor.sel(measure="hellinger") < 1e-5


def test_a_sweep_can_be_refitted_whole_or_in_part(effects):
    np.testing.assert_allclose(dh.fit_kernel(effects).residual, effects.residual, atol=1e-8)
    one = dh.fit_kernel(effects.sel(layer=1, head=2, prompt=1, n=5))
    np.testing.assert_allclose(one.residual, effects.residual.sel(layer=1, head=2, prompt=1, n=5), atol=1e-8)


def test_chosen_heads_and_small_batches_give_the_same_cells(effects):
    some = dh.sweep(tiny.pair()[1], SAMPLES, lengths=LENGTHS, heads=[(2, 3), (1, 0)], memory_gb=1e-6)
    assert np.argwhere(some.exact.values).tolist() == [[1, 0], [2, 3]]
    np.testing.assert_allclose(some.pdf, effects.pdf.where(some.exact), atol=1e-6)
    assert dh.fit_kernel(some).width.notnull().sum() == 2 * 3 * 2


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_many_prompts_are_split_without_changing_cells(method):
    model, samples = tiny.pair()[1], dh.targets.gaussian().sample(3, prompts=11)
    swept = dh.sweep(model, samples, lengths=[3], method=method)
    cut = dh.extract(model, samples, lengths=[3], ablate=dh.Ablation([(1, 1)], method))
    np.testing.assert_allclose(swept.pdf.sel(layer=1, head=1), cut.pdf, atol=1e-6)


def test_a_batch_that_runs_out_of_memory_is_halved(effects, monkeypatch):
    run, refused = FastPath.run, []

    def limited(self, start, taps=()):
        if len(start.tokens) > 4:
            refused.append(start)
            raise torch.OutOfMemoryError
        return run(self, start, taps)

    monkeypatch.setattr(FastPath, "run", limited)
    np.testing.assert_allclose(dh.sweep(tiny.pair()[1], SAMPLES, lengths=LENGTHS).pdf, effects.pdf, atol=1e-6)
    assert refused


def test_with_no_truth_the_loss_is_on_the_next_sample():
    values = SAMPLES.samples.values
    swept = dh.sweep(tiny.pair()[1], values, lengths=LENGTHS).sel(layer=0, head=1)
    ratio = np.log(swept.clean_pdf / swept.pdf).sel(n=2).values[np.arange(3), values[:, 2]]
    assert swept.effect.sel(measure="next_sample_loss") == pytest.approx(ratio.mean())


def test_a_head_whose_loss_breaks_the_format_is_marked_and_not_ranked():
    reference = tiny.checkpoint("gpt2")
    # Head 0 of the last layer writes a large constant, and that alone holds back a token that is no digit.
    attention, direction = reference.transformer.h[2].attn, reference.lm_head.weight.data[5]
    direction.copy_(20 * (torch.arange(32) % 2 - 0.5))
    attention.c_attn.bias.data[64] = 100
    attention.c_proj.weight.data[0] = -direction / 100
    attention.c_proj.bias.data += direction / 2
    swept = dh.sweep(tiny.wrap(reference, tiny.CLASSES[0]), SAMPLES, lengths=LENGTHS, method="zero")
    assert np.argwhere(swept.broken.values).tolist() == [[2, 0]]
    assert swept.effect.sel(layer=2, head=0).isnull().all() and swept["rank"].sel(layer=2, head=0).isnull()
    assert swept.change.sel(layer=2, head=0, measure="cross_entropy").notnull().all()
    assert swept.format_mass.sel(layer=2, head=0).max() < 0.01 * swept.clean_format_mass.min()


@every_class
@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "gpt2"])
def test_the_screens_gradient_equals_a_finite_difference_of_plain_hooks(architecture, kind):
    model = tiny.pair(architecture, kind)[1]
    swept = dh.sweep(model, SAMPLES, lengths=[5], screen=3)
    for head in [(0, 2), (2, 1)]:
        values, donors = SAMPLES.samples.values, swept.donors.values
        less, more = (tiny.plain_ablation(model, values, [5], [head], "mean", donors, dose) for dose in (0.98, 1.02))
        slope = (SAMPLES.truth.values[:, None] * np.log(more / less)).sum(-1).mean() / 0.04
        assert swept.estimate.values[head] == pytest.approx(slope, abs=2e-4, rel=0.02)


def test_a_screen_ablates_only_its_leaders_and_marks_the_rest(effects):
    swept = dh.sweep(tiny.pair()[1], SAMPLES, lengths=LENGTHS, screen=4)
    loss = swept.effect.sel(measure="cross_entropy")
    assert swept.exact.sum() == 4
    assert swept.exact.values.ravel()[np.argmax(abs(swept.estimate.values))]
    exact = effects.effect.sel(measure="cross_entropy")
    np.testing.assert_allclose(loss, exact.where(swept.exact, swept.estimate), atol=1e-6)
    assert swept.effect.sel(measure="width").notnull().equals(swept.exact.assign_coords(measure="width"))


@every_class
def test_in_half_precision_a_dead_head_shows_no_effect(kind):
    reference = tiny.hf_without_head(tiny.checkpoint(), 1, 2).to(torch.bfloat16)
    swept = dh.sweep(tiny.wrap(reference, kind), SAMPLES, lengths=LENGTHS).sel(measure="hellinger")
    assert swept.effect.sel(layer=1, head=2) < 1e-7
    assert 1e-4 < swept.noise_floor < swept.effect.max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(heads=[(0, 4)]), r"head \(0, 4\) does not exist"),
        (dict(heads=[]), "heads is empty"),
        (dict(metric=lambda run: 1.0), "one value per prompt"),
        (dict(metric="loss"), "must be a function"),
        (dict(lengths=[32]), "length 32 is past the 5 samples"),
        (dict(screen=0), "screen must be"),
    ],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(dh.InputError, match=message):
        dh.sweep(tiny.pair()[1], SAMPLES, **options)


def test_a_sweep_with_nothing_to_score_is_refused_before_any_run(monkeypatch):
    model = tiny.pair()[1]
    assert dh.sweep(model, [1, 2, 3], heads=["0.0"]).n.values.tolist() == [2]
    monkeypatch.setattr("dispersive_heads.heads.ablate.each.read_trajectory", None)
    with pytest.raises(dh.InputError, match="none follows length 5; give a length of at most 4"):
        dh.sweep(model, SAMPLES.samples.values, lengths=[5])


def test_the_order_of_the_lengths_moves_no_effect():
    samples = dh.targets.gaussian((25, 75), (2, 8)).sample(16, prompts=4)
    one, other = (dh.sweep(tiny.pair()[1], samples, lengths=lengths) for lengths in ([2, 4, 16], [16, 2, 4]))
    assert not one.shape_identified.all() and one.effect.sel(measure="kernel_shape").notnull().any()
    np.testing.assert_allclose(one.effect, other.effect, atol=1e-3)


def test_only_a_head_whose_interval_excludes_zero_is_ranked_or_named(effects):
    loss = dict(measure="cross_entropy")
    made = effects.assign({name: effects[name] * 0 for name in ("effect", "effect_low", "effect_high")})
    for (layer, head), values in {(0, 1): (0.5, -0.1, 1.1), (2, 3): (0.1, 0.05, 0.15), (1, 0): (0.3, 0.2, 0.4)}.items():
        for name, value in zip(("effect", "effect_low", "effect_high"), values, strict=True):
            made[name].loc[dict(loss, layer=layer, head=head)] = value
    ranked = with_verdicts(made)
    assert ranked["rank"].to_series().dropna().to_dict() == {(1, 0): 1, (2, 3): 2}
    sentence = about_sweep(ranked)
    assert "on 3 prompts" in sentence and "head 1.0, by 0.300 (95% interval 0.200 to 0.400); head 2.3" in sentence
    assert "head 0.1" not in sentence


def test_among_many_heads_with_no_effect_some_are_ranked_and_none_is_confirmed():
    change = np.random.default_rng(0).normal(size=(30, 9, 1, 6))
    change[3, 4] += 30
    flags = {name: (("layer", "head"), np.full((30, 9), name == "exact")) for name in ("exact", "broken")}
    made = xr.Dataset(
        with_interval("effect", ("layer", "head", "measure"), mean_interval(change)) | flags | {"noise_floor": 0.0},
        {"measure": ["cross_entropy"], "prompt": np.arange(6)},
    )
    assert np.argwhere(with_verdicts(made).confirmed.values).tolist() == [[3, 4]]
    null = with_verdicts(made.isel(layer=slice(4, None)))
    assert null["rank"].count() > 0 and "none remains, so they may be chance" in about_sweep(null)


@pytest.mark.parametrize("name", ["residual", "format_mass", "exact", "layer", "width_low"])
def test_a_metric_of_any_name_keeps_its_own_column(name, effects):
    swept = dh.sweep(tiny.pair()[1], SAMPLES, lengths=LENGTHS, metric={name: lambda run: run.pdf.max("bin")})
    table, usual = sweep_table(swept).sort_index(), sweep_table(effects).sort_index()
    np.testing.assert_allclose(table[f"metric_{name}"], swept.effect.sel(measure=name).values.ravel())
    np.testing.assert_allclose(table[name].astype(float), usual[name].astype(float))
