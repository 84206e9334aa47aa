"""`table` and `compare`."""

import copy
import json
from pathlib import Path

import numpy as np
import planted
import pytest
import tiny
import xarray as xr
from scipy import stats

import dispersive_heads as dh
from dispersive_heads.stats.intervals import ratio_interval

SAMPLES = dh.targets.gaussian((25, 75), (2, 8)).sample(8, prompts=12)
LENGTHS = [4, 8]
HEADS = [planted.DISPERSIVE, planted.COPIER, planted.LOOKER, planted.NOISE]


@pytest.fixture(scope="module")
def model():
    return planted.build("digits+text")


@pytest.fixture(scope="module")
def effects(model):
    return dh.sweep(model, SAMPLES, lengths=LENGTHS, heads=HEADS)


def grid(values, *dims, **labels):
    values = np.asarray(values)
    coords = {"layer": np.arange(values.shape[0]), "head": np.arange(values.shape[1])} | labels
    return xr.DataArray(values, coords, ("layer", "head", *dims))


def test_a_sweep_is_ranked_by_its_effect_on_the_loss(effects):
    table = dh.table(effects)
    loss = effects.sel(measure="cross_entropy")
    assert table.index[0] == "1.0" and sorted(table.index) == ["1.0", "1.2", "1.5", "1.6"]
    for name, row in table.iterrows():
        cell = loss.sel(layer=row["layer"], head=row["head"])
        assert name == f"{row['layer']}.{row['head']}"
        assert [row.effect, row.effect_low, row.effect_high] == [cell.effect, cell.effect_low, cell.effect_high]
    assert dh.Ablation(table.index[:1]).heads == (planted.DISPERSIVE,)
    by_width = dh.table(effects, measure="width")
    assert "rank" not in by_width and by_width.effect["1.0"] == effects.effect.sel(layer=1, head=0, measure="width")
    at_four = dh.table(effects, "change", n=4)
    assert at_four.change["1.0"] == pytest.approx(float(loss.change.sel(layer=1, head=0, n=4).mean()))


def test_broken_heads_are_left_out_and_unclear_ones_do_not_lead():
    effect = grid([[[9.0], [5], [1], [2], [-7]]], "measure", measure=["cross_entropy"])
    swept = xr.Dataset(
        {
            "effect": effect,
            "clear": effect.copy(data=[[[False], [False], [True], [True], [True]]]),
            "broken": grid([[True, False, False, False, False]]),
            "rank": grid([[np.nan, np.nan, 2, 1, np.nan]]),
        }
    )
    table = dh.table(swept)
    assert list(table.index) == ["0.3", "0.2", "0.1", "0.4"] and table.attrs["broken"] == ["0.0"]
    assert list(dh.table(swept, "effect").index) == ["0.1", "0.3", "0.2", "0.4"]
    by_width = swept.assign_coords(measure=["width"])
    assert list(dh.table(by_width).index) == ["0.4", "0.3", "0.2", "0.1"]


def test_other_results_are_ranked_by_their_own_values(model, effects):
    kernels = dh.head_kernels(model, prompts=8, progress=False)
    table = dh.table(kernels)
    assert len(table) == 16 and set(table.index[:2]) == {"1.0", "1.6"} and set(table.kind[:2]) == {"dispersive"}
    assert dh.table(effects, kinds=kernels).kind["1.0"] == "dispersive"
    with pytest.raises(dh.InputError, match="another model"):
        dh.table(effects.assign_attrs(weights_checksum="other"), kinds=kernels)

    activity = dh.head_activity(model, SAMPLES, lengths=LENGTHS)
    norms = dh.table(activity, measure="output_norm", role="comma")
    per_prompt = activity.activity.sel(layer=1, head=0, measure="output_norm", role="comma").mean("n")
    interval = stats.ttest_1samp(per_prompt, 0).confidence_interval(1 - 0.05 * 12 / 16)
    row = norms.loc["1.0"]
    np.testing.assert_allclose([row.activity, row.activity_low, row.activity_high], [per_prompt.mean(), *interval])
    assert len(dh.table(activity)) == 16 * 3

    mlps = dh.sweep(tiny.pair()[1], SAMPLES.isel(prompt=[0, 1]), lengths=[4], over="mlps")
    assert {*dh.table(mlps).index, *dh.table(mlps).attrs["broken"]} == {"mlp0", "mlp1", "mlp2"}
    assert list(dh.table(grid([[1, 3], [2, np.nan]])).index) == ["0.1", "1.0", "0.0"]
    stored = dh.load(Path(__file__).parents[1] / "format-1-sweep.nc")
    assert len(dh.table(stored)) == int((stored.exact & ~stored.broken).sum())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda swept: dh.table(SAMPLES), "no dimension of heads"),
        (lambda swept: dh.table([1]), "not a list"),
        (lambda swept: dh.table(swept, "size"), "cannot rank by 'size'"),
        (lambda swept: dh.table(swept, measure="size"), "one of cross_entropy"),
        (lambda swept: dh.table(swept, role="comma"), "no dimension 'role'"),
        (lambda swept: dh.compare({"a": swept}), "two or more"),
        (lambda swept: dh.compare(swept), "two or more"),
        (lambda swept: dh.compare({"a": swept, "b": SAMPLES}), "a search as 'b'"),
        (lambda swept: dh.compare({"a": swept, "b": swept}, baseline="c"), "one of a, b"),
        (lambda swept: dh.compare({"a": swept, "b": swept.assign_attrs(over="mlps")}), "over mlps"),
        (lambda swept: dh.compare({"a": swept.sel(n=[4]), "b": swept.sel(n=[8])}), "no length in common"),
        (lambda swept: dh.compare({"a": swept, "b": swept.isel(prompt=slice(None, None, -1))}), "other samples"),
        (lambda swept: dh.compare({"a": swept, "b": swept.isel(prompt=slice(6))}), "other samples"),
        (lambda swept: dh.compare({"a": swept, "b": swept.assign(truth=0 * swept.truth + 0.01)}), "other truth"),
    ],
)
def test_bad_input_is_refused(effects, call, message):
    with pytest.raises(dh.InputError, match=message):
        call(effects)


def test_a_weakened_head_differs_and_an_idle_one_does_not(model, effects, tmp_path):
    weaker = copy.deepcopy(model)
    weaker.blocks[1].attn.W_O.data[planted.DISPERSIVE[1]] *= 0.3
    other = dh.sweep(weaker, SAMPLES, lengths=[8, 2, 4], heads=HEADS)
    compared = dh.compare({"base": effects, "weaker": other, "same": effects})
    assert not compared.differs.sel(variant="same").any()

    one = compared.sel(variant="weaker", measure="cross_entropy")
    assert one.differs.sel(layer=1, head=0) and not one.differs.sel(layer=1, head=6)
    paired = (other.change - effects.change).sel(layer=1, head=0, measure="cross_entropy").mean("n")
    interval = stats.ttest_1samp(paired, 0).confidence_interval(1 - 0.05 * 12 / 16)
    found = [one[f"difference{end}"].sel(layer=1, head=0) for end in ("", "_low", "_high")]
    np.testing.assert_allclose(found, [paired.mean(), *interval])
    losses = [dh.score(dh.extract(each, SAMPLES, lengths=LENGTHS)).cross_entropy.mean() for each in (model, weaker)]
    assert one.clean_difference.sel(quantity="loss") == pytest.approx(float(losses[1] - losses[0]), abs=1e-5)

    assert [line.partition(":")[0] for line in compared.differences.splitlines()] == [
        "the weights (checksum)",
        "lengths",
    ]
    assert dh.table(compared, variant="weaker").index[0] == "1.0"
    assert dh.plot.head_map(compared, "difference", variant="weaker").data[0].z[0][1] == one.difference[1, 0]
    dh.save(compared, tmp_path / "compared.nc")
    xr.testing.assert_equal(dh.load(tmp_path / "compared.nc"), compared)


def test_the_bos_the_format_and_the_method_are_named(model, effects):
    other = dh.sweep(model, SAMPLES, lengths=LENGTHS, heads=HEADS, method="zero", format=dh.Format(bos=False))
    named = dict(line.split(": ", 1) for line in dh.compare({"a": effects, "b": other}).differences.splitlines())
    assert set(named) == {"the tokens before the first number (BOS and prefix)", "format bos", "method", "donors"}
    assert named["method"] == '"mean" in a, "zero" in b'
    # Two tokenizers can have different BOS tokens under the same format.
    instruct = effects.assign_attrs(prompt_start=json.dumps(["<|im_start|>"]))
    assert '["<|im_start|>"] in b' in dh.compare({"a": effects, "b": instruct}).summary


def test_models_of_different_shapes_are_compared_only_as_wholes(effects):
    compared = dh.compare({"small": effects.isel(head=slice(4)), "large": effects})
    assert "difference" not in compared and not compared.clean_difference.any() and "shape" in compared.summary


def test_noise_alone_rarely_differs(effects):
    """Both sweeps share large, skewed effects, and each has skewed noise of its own."""
    rng, like = np.random.default_rng(0), effects.change
    shared = rng.exponential(5, like.shape)

    def noisy():
        return effects.assign(change=like.copy(data=shared + rng.exponential(0.1, like.shape)))

    draws = [dh.compare({"a": noisy(), "b": noisy()}) for _ in range(50)]
    assert np.mean([each.differs.any(("layer", "head")) for each in draws]) <= 0.07
    assert np.mean([(each.difference_low < 0) & (each.difference_high > 0) for each in draws]) >= 0.94


def search(gain, kept, heads):
    by_prompt = xr.DataArray([gain, kept], {"quantity": ["gain", "kept"]}, ("quantity", "judged"))
    low = ratio_interval(kept, gain).low
    return SAMPLES.assign(by_prompt=by_prompt, kept_low=low, does_task=True, circuit=grid([np.isin(range(4), heads)]))


def test_searches_differ_in_a_share_only_if_it_does():
    rng = np.random.default_rng(0)
    found = {0.9: [], 0.7: []}
    for _ in range(60):
        gain = rng.gamma(4, 0.25, 16)
        base = search(gain, 0.9 * gain + rng.normal(0, 0.1, 16), [0, 1])
        for share, draws in found.items():
            other = search(2 * gain, 2 * share * gain + rng.normal(0, 0.1, 16), [1, 2, 3])
            compared = dh.compare({"base": base, "other": other}).sel(variant="other")
            kept = compared.sel(quantity="kept")
            draws.append([kept.differs, kept.difference_low < share - 0.9 < kept.difference_high])
    (false_hits, null_covered), (hits, covered) = (np.mean(each, 0) for each in found.values())
    assert false_hits <= 0.1 and hits > 0.95 and min(null_covered, covered) >= 0.9
    assert compared.difference.sel(quantity="gain") == pytest.approx(gain.mean())
    assert [int(compared[f"{name}_heads"]) for name in ("shared", "gained", "dropped")] == [1, 2, 1]
    no_clear_gain = search(gain - 0.95 * gain.mean(), gain, [0])
    unsure = dh.compare({"base": base, "unsure": no_clear_gain}).sel(variant="unsure", quantity="kept")
    assert unsure.difference_low == -np.inf and not unsure.differs
    with pytest.raises(dh.InputError, match="run find_heads again"):
        dh.compare({"base": base, "old": other.drop_vars("by_prompt")})
