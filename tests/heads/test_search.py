import numpy as np
import planted
import pytest
import tiny

import dispersive_heads as dh
from dispersive_heads.heads.describe import profiles
from dispersive_heads.stats.significance import permutation_p, permutations

WRITES, LOOKS = "writes at comma, place 0", "looks at first_digit, place 0"
RELEASED_DRAW = [[52, 45, 49, 51], [51, 49, 53, 53]]


@pytest.fixture(scope="module")
def model():
    return planted.build()


@pytest.fixture(scope="module")
def found(model):
    return dh.find_heads(model, prompts=16)


def of(result, head, **selection):
    return result.sel(layer=head[0], head=head[1], **selection)


def heads_where(mask):
    return {tuple(pair) for pair in np.argwhere(mask.values).tolist()}


def test_every_planted_head_is_named(found):
    assert heads_where(found.kind == "dispersive") == {planted.DISPERSIVE, planted.LOOKER}
    assert heads_where(found.kind == "induction") == {planted.INDUCTION, planted.COPIER, planted.LAST_COPIER}
    assert of(found, planted.DISPERSIVE).evidence.item().startswith("writes")
    assert of(found, planted.LOOKER).evidence == LOOKS
    assert of(found, planted.DISPERSIVE).reach == "digits" and "favour near digits" in found.summary
    assert of(found, planted.SUCCESSOR, channel=WRITES).profile.idxmax() == 1


def test_planted_bandwidths_are_recovered(found):
    writer, looker = of(found, planted.DISPERSIVE, channel=WRITES), of(found, planted.LOOKER, channel=LOOKS)
    assert writer.profile_bandwidth == pytest.approx(planted.WRITE_BANDWIDTH, rel=0.15)
    assert looker.profile_bandwidth == pytest.approx(planted.LOOK_BANDWIDTH, rel=0.15)
    assert writer.profile_kernel_shape == pytest.approx(2, rel=0.15)
    assert writer.narrowing_low < 1e-3 and writer.narrowing_high > -1e-3
    assert of(found, planted.COPIER, channel=WRITES).share_at_zero == pytest.approx(1, abs=0.01)


def test_with_whole_number_tokens_a_decade_copier_is_not_dispersive_and_a_kernel_crosses_decades():
    kernels = dh.head_kernels(planted.build("whole", write_bandwidth=2.0), prompts=24)
    assert of(kernels, planted.DISPERSIVE).kind == "dispersive"
    assert [of(kernels, head).kind for head in (planted.COPIER, planted.LAST_COPIER)] == ["induction"] * 2
    assert [of(kernels, head).kind for head in (planted.SUCCESSOR, planted.EVEN, planted.NOISE)] == ["other"] * 3
    writer = of(kernels, planted.DISPERSIVE, channel="writes at comma, place 1")
    assert writer.profile_bandwidth == pytest.approx(2, rel=0.15)
    assert writer.decade_carry == pytest.approx(1, abs=0.1) and writer.reach == "numbers"
    lifted = of(kernels, planted.COPIER, channel="writes at comma, place 1").number_profile
    assert lifted.sel(number_offset=1) > lifted.sel(number_offset=5) > lifted.sel(number_offset=9)  # the trap


def test_classical_scores_find_the_previous_token_head(found):
    assert heads_where(found.previous_token_score > 0.9) == {(0, 0)}
    assert abs(of(found, planted.DISPERSIVE).jitter_attention).max() < 1e-2


def test_the_circuit_is_planted_heads_and_its_figures_are_those_of_real_ablations(model, found):
    assert found.does_task
    assert planted.DISPERSIVE in heads_where(found.circuit)
    assert not heads_where(found.circuit) & {planted.EVEN, planted.NOISE, planted.LOOKER}
    assert "1.0" in found.summary

    new = found[["samples", "truth"]].isel(prompt=~found.selected.values)

    def loss(**ablation):
        run = dh.extract(model, new, lengths=[4, 8, 16, 32], ablate=dh.Ablation(**ablation))
        return float(-(new.truth * np.log(run.pdf)).sum("bin").mean())

    clean, nothing = loss(), loss(keep_only=True)
    assert found.gain == pytest.approx(nothing - clean, abs=1e-4)
    gain = nothing - clean
    assert found.kept == pytest.approx((nothing - loss(heads=found.circuit, keep_only=True)) / gain, abs=1e-3)
    assert found.lost == pytest.approx((loss(heads=found.circuit) - clean) / gain, abs=1e-3)
    assert found.kept_low < found.kept < found.kept_high
    assert float(found.attribution.sum()) == pytest.approx(float(found.gain), rel=0.3)
    again = dh.evaluate_circuit(model, found.circuit, new)
    for name in ("kept", "kl_removed", "resampled_lost"):
        assert again[name] == pytest.approx(float(found[name]), abs=1e-4)


@pytest.mark.parametrize(("method", "start"), [("mean", ""), ("resample", "resampled_")])
def test_every_measure_of_faithfulness_is_that_of_real_ablations(model, method, start):
    new, heads = dh.targets.gaussian((25, 75), (2, 8)).sample(8, prompts=3), [planted.DISPERSIVE]
    judged = dh.evaluate_circuit(model, heads, new)
    without = dh.evaluate_circuit(model, heads, new, resample=False)
    assert without.equals(judged.drop_vars([name for name in judged if name.startswith("resampled_")]))
    clean, blind, alone, without = (
        dh.extract(model, new, lengths=[4, 8], ablate=dh.Ablation(chosen, method, keep_only=only))
        for chosen, only in (([], False), ([], True), (heads, True), (heads, False))
    )

    def cost(run, weights):
        return float((weights * np.log(clean.pdf / run.pdf)).sum("bin").mean())

    ratio = np.log(dh.fit_kernel(alone).width / dh.fit_kernel(clean).width)
    expected = {
        "gain": cost(blind, new.truth),
        "kept": 1 - cost(alone, new.truth) / cost(blind, new.truth),
        "lost": cost(without, new.truth) / cost(blind, new.truth),
        "kl_removed": 1 - cost(alone, clean.pdf) / cost(blind, clean.pdf),
        "width_ratio": float(np.exp(ratio.mean())),
    }
    assert {name: float(judged[start + name]) for name in expected} == pytest.approx(expected, abs=1e-3)
    if method == "mean":
        np.testing.assert_allclose(judged.width_ratio_by_n, np.exp(ratio.mean("prompt")), rtol=1e-3)


def test_the_curves_run_from_the_leading_head_to_the_whole_model(model, found):
    assert heads_where(found.mask_rank <= found.circuit.sum()) == heads_where(found.circuit)
    new = found[["samples", "truth"]].isel(prompt=~found.selected.values)
    two = dh.evaluate_circuit(model, np.argwhere(found.mask_rank.values <= 2), new)
    for name in ("kept", "lost", "kl_removed"):
        curve, steps = found[f"{name}_by_size"], np.log(found["size"])
        assert curve.sel(size=[2, 16]).values == pytest.approx([float(two[name]), 1], abs=1e-4)
        assert found[f"{name}_area"] == pytest.approx(np.trapezoid(curve, steps) / np.log(16))


def test_a_circuit_can_match_the_model_and_be_chosen_under_several_seeds(model):
    faithful = dh.find_heads(model, prompts=6, lengths=[8], match="model", seeds=2)
    assert faithful.kl_removed > 0.85 and faithful.match == "model"
    assert planted.DISPERSIVE in heads_where(faithful.chosen_share == 1)
    assert not heads_where(faithful.chosen_share > 0) & {planted.EVEN, planted.LOOKER}
    assert faithful.chosen_share.sum() == faithful.size_by_seed.mean()


def test_mlps_that_do_nothing_are_left_out_when_they_are_candidates(model):
    found = dh.find_heads(model, prompts=4, mlps=True, lengths=[8])
    assert planted.DISPERSIVE in heads_where(found.circuit) and not found.circuit_mlps.any()
    assert "and 0 of the 2 MLPs" in found.summary


def test_a_set_with_mlps_is_judged_with_the_other_mlps_ablated():
    model, new = tiny.pair()[1], dh.targets.gaussian((25, 75), (2, 8)).sample(4, prompts=2)
    judged = dh.evaluate_circuit(model, ["1.2"], new, mlps=[0])
    runs = [None, dh.Ablation(["1.2"], keep_only=True, mlps=[1, 2]), dh.Ablation(keep_only=True, mlps=[0, 1, 2])]
    clean, alone, blind = (dh.score(dh.extract(model, new, lengths=[4], ablate=each)).cross_entropy for each in runs)
    nats = judged.by_prompt.sel(quantity=["gain", "kept"])
    np.testing.assert_allclose(nats, [(blind - clean)[:, 0], (blind - alone)[:, 0]], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"match": "loss"}, "match must be"), ({"mlps": [0]}, "True or False"), ({"seeds": 0}, "seeds must be")],
)
def test_bad_options_are_named(model, options, cause):
    with pytest.raises(dh.InputError, match=cause):
        dh.find_heads(model, **options)


def test_random_sets_lose_nothing_beside_the_circuit_and_as_much_as_a_set_that_is_no_better(model, found):
    assert found.random_lost_high < 0.5 < found.lost_low
    new = dh.targets.gaussian((25, 75), (2, 8)).sample(8, prompts=6)
    idle = dh.evaluate_circuit(model, [planted.EVEN, planted.LOOKER], new)
    assert abs(idle.lost) < 1e-3 and idle.random_lost > 0.05
    whole_layer = dh.evaluate_circuit(model, [(1, head) for head in range(planted.HEADS)], new)
    assert whole_layer.random_lost == pytest.approx(float(whole_layer.lost), abs=1e-5)


def test_the_summary_gives_intervals_prompts_and_the_width(found):
    assert found.summary.count("95% interval") == 7 and "On 16 new prompts" in found.summary
    alone, whole = (found.width.sel(run=run).mean() for run in ("circuit alone", "model"))
    assert found.width_ratio == pytest.approx(float(alone / whole), rel=0.1)
    assert f"{float(found.width_ratio):.2f} (95% interval" in found.summary
    assert (found.kept.interval, found.gain.interval, found.kept.prompts) == ("Fieller", "widened Student t", 16)


def test_the_searchs_prompts_are_no_users_and_are_recognised(model, found):
    users = dh.targets.gaussian((25, 75), (2, 8)).sample(33, prompts=32)
    assert abs(np.corrcoef(users.samples.mean("sample"), found.samples.mean("sample"))[0, 1]) < 0.5
    assert dh.targets.gaussian().sample(4, prompts=2).samples.values.tolist() == RELEASED_DRAW

    own = found[["samples", "truth"]]
    with pytest.raises(dh.InputError, match="prompts that selected the circuit"):
        dh.evaluate_circuit(model, found.circuit, own.isel(prompt=slice(16), sample=slice(8)))
    with pytest.warns(UserWarning, match="2 of the 5 prompts selected the circuit"):
        assert dh.evaluate_circuit(model, found.circuit, own.isel(prompt=slice(14, 19)), lengths=[4]).prompts == 3


def test_weight_matrices_show_the_planted_kernels(model):
    weights, offset = dh.weight_kernels(model), np.arange(10) - np.arange(10)[:, None]
    bump = np.exp(-0.5 * (offset / planted.WRITE_BANDWIDTH) ** 2)
    assert (
        np.corrcoef(of(weights, planted.DISPERSIVE).ov.values.ravel(), (bump - bump.mean(1)[:, None]).ravel())[0, 1]
        > 0.99
    )
    assert np.corrcoef(of(weights, planted.LOOKER).qk.values.ravel(), -(offset**2).ravel())[0, 1] > 0.99
    np.testing.assert_allclose(weights.similarity, np.eye(10), atol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "style", "seed"),
    [
        ("llama", "digits", 0),
        ("gemma2", "digits", 1),
        ("gpt2", "whole", 2),
        ("gpt_neox", "digits", 3),
        ("qwen3", "word_start", 4),
    ],
)
def test_random_models_have_no_dispersive_head_and_no_circuit(architecture, style, seed):
    model = tiny.wrap(
        tiny.checkpoint(architecture, style, seed), tiny.CLASSES[seed % len(tiny.CLASSES)], tiny.tokenizer(style)
    )
    found = dh.find_heads(model, prompts=8, seed=seed)
    assert not (found.kind == "dispersive").any()
    assert not found.does_task and not found.circuit.any()
    assert found.attribution.isnull().all()
    assert found.summary.startswith("This model does not estimate a density")


@pytest.mark.parametrize(("digits", "places"), [(1, {0}), (3, {0, 1, 2})])
def test_other_numbers_of_digits(digits, places):
    found = dh.find_heads(tiny.pair()[1], prompts=4, digits=digits, lengths=[4])
    assert set(found.place.values) == places
    assert found.profile.notnull().all()


def test_own_prompts_with_no_truth(model):
    found = dh.find_heads(model, dh.targets.gaussian((25, 75), 3).sample(17, prompts=32).samples.values, prompts=4)
    assert planted.DISPERSIVE in heads_where(found.circuit)
    with pytest.raises(dh.InputError, match="at least 8 prompts, not 1"):
        dh.find_heads(model, [1, 2, 3])


def test_favourite_digits_are_no_kernel():
    liking = np.exp(-((np.arange(10) - 4.5) ** 2) / 8)
    matrix = liking + 2 * liking[:, None] + np.arange(10)
    np.testing.assert_allclose(profiles.profile_of(matrix), 0, atol=1e-12)
    noisy = 5 * matrix + np.random.default_rng(0).normal(size=(2000, 10, 10)) + 9 * np.eye(10)
    assert (profiles.neighbour_p(noisy, np.random.default_rng(1)) <= 0.05).mean() == pytest.approx(0.05, abs=0.02)


def test_a_lone_true_effect_among_many_tests_gets_a_small_enough_p():
    rng = np.random.default_rng(0)
    template, data = rng.normal(size=30), rng.normal(size=(2000, 30))
    data[0] = template
    p = permutation_p(data, template, lambda count: template[permutations(rng, count, 30)], family=2000)
    assert p[0] < 0.05 / 2000
