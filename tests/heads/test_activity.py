import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from scipy import stats

import dispersive_heads as dh

SAMPLES = dh.targets.gaussian((30, 70), (2, 9)).sample(8, prompts=40)


@pytest.fixture(scope="module")
def fit():
    return dh.fit_kernel(dh.extract(tiny.pair()[1], SAMPLES, lengths=[0, 4, 8]))


@pytest.fixture(scope="module")
def activity():
    return dh.head_activity(tiny.pair()[1], SAMPLES)


@pytest.mark.parametrize("kind", tiny.CLASSES)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_direct_effects_reconcile_with_the_real_logits(architecture, kind):
    reference, model = tiny.pair(architecture, kind)
    numbers = SAMPLES.samples.values[0]
    found = dh.direct_effects(model, numbers, lengths=[8]).sel(prompt=0, n=8, prefix="4")
    tokens = torch.tensor([tiny.encode(model.tokenizer, numbers, tail="4")])
    np.testing.assert_allclose(found.logit, reference(tokens).logits[0, -1, 6:16].detach(), atol=1e-4)

    # With the norms' scales frozen, removing a last-layer head from the final stream removes just its term.
    if architecture != "gemma2":
        _, clean = model.run_with_cache(tokens)
        written = clean[tiny.z_name(2)][:, :, 1] @ model.blocks[2].attn.W_O[1]
        hooks = [
            ("blocks.2.hook_resid_post", lambda stream, hook: stream - written),
            ("ln_final.hook_scale", lambda scale, hook: clean["ln_final.hook_scale"]),
        ]
        without = model.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1, 6:16].detach()
        np.testing.assert_allclose(found.logit - found.direct.sel(layer=2, head=1), without, atol=1e-4)


def test_direct_effects_that_cannot_reconcile_are_refused():
    with pytest.raises(dh.InputError, match="do not add up"), pytest.warns(UserWarning, match="does not cover"):
        dh.direct_effects(tiny.wrap(tiny.checkpoint("granite"), "bridge"), [1, 2], lengths=[2])


def test_activity_equals_a_plain_cache(activity):
    model, numbers = tiny.pair()[1], SAMPLES.samples.values[3, :4]
    with torch.no_grad():
        _, cache = model.run_with_cache(torch.tensor([tiny.encode(model.tokenizer, numbers)]))
        norm = (cache[tiny.z_name(1)][0, -1, 2] @ model.blocks[1].attn.W_O[2]).norm()
    pattern = cache["blocks.1.attn.hook_pattern"][0, 2, -1].numpy()
    on_earlier = pattern[1:10].reshape(3, 3).sum(1)
    direct = dh.direct_effects(model, numbers).direct.sel(layer=1, head=2, prompt=0, n=4, prefix="").values
    expected = [
        stats.entropy(pattern),
        np.sqrt(np.cov(numbers[:3], aweights=on_earlier, ddof=0)),
        on_earlier.sum(),
        norm,
        direct[numbers // 10].mean() - direct.mean(),
    ]
    np.testing.assert_allclose(activity.activity.sel(layer=1, head=2, role="comma", prompt=3, n=4), expected, atol=1e-4)


def test_the_correlation_is_a_partial_spearman(activity, fit):
    extra = np.random.default_rng(0).normal(size=40)
    found = dh.correlate(activity, fit, against="width", covariates={"extra": extra})
    cell = dict(layer=1, head=0, role="comma", measure="attention_entropy", n=8)
    seen = SAMPLES.samples.values
    known = [seen.var(1).round(9), [len(set(row)) for row in seen], seen[:, -1], abs(seen[:, -1] - seen.mean(1)), extra]
    precision = np.linalg.inv(
        stats.spearmanr([activity.activity.sel(cell), fit.width.sel(n=8), *known], axis=1).statistic
    )
    r = -precision[0, 1] / np.sqrt(precision[0, 0] * precision[1, 1])
    assert found.correlation.sel(cell) == pytest.approx(r)
    assert found.p.sel(cell) == pytest.approx(2 * stats.t.sf(abs(r) * np.sqrt(33 / (1 - r**2)), 33), abs=0.05)
    assert found.correlation_low.sel(cell) < r < found.correlation_high.sel(cell)
    assert found.part_of_fit.values.tolist() == [False] * 4 + [True]
    assert (found.detectable < found.detectable_among_all).all()


def test_prompts_paired_at_random_are_significant_no_more_often_than_stated(activity, fit):
    rng, shares, any_found = np.random.default_rng(0), [], []
    for seed in range(20):
        shuffled = activity.activity.isel(prompt=rng.permutation(40)).drop_vars("prompt")
        found = dh.correlate(shuffled, fit, seed=seed)
        shares.append(float((found.p <= 0.05).sum() / found.p.count()))
        any_found.append(bool(found.significant.any()))
    assert 0.03 < np.mean(shares) < 0.065
    assert sum(any_found) <= 3


def test_a_shared_cause_is_partialled_out_and_a_real_link_is_found(fit):
    rng, spread = np.random.default_rng(0), SAMPLES.samples.std("sample").values
    own, noise = rng.normal(size=(2, 40))
    planted = fit.sel(n=[8]).assign(bandwidth=(("prompt", "n"), (2 * spread + own)[:, None]))
    tests = np.stack([2 * spread + noise, own + 0.2 * noise])
    assert stats.spearmanr(tests[0], planted.bandwidth.values[:, 0]).statistic > 0.8
    assert dh.correlate(tests[..., None], planted).significant.values.ravel().tolist() == [False, True]


def test_mismatched_inputs_are_named(activity, fit):
    cases = {
        "different samples": (activity, fit.assign(samples=fit.samples + 1)),
        "no length 4": (activity, fit.sel(n=[8])),
        "at least 11 prompts": (activity.isel(prompt=slice(5)), fit.isel(prompt=slice(5))),
        "must end in": (np.ones((3, 3)), fit),
        "result of fit_kernel": (activity, xr.Dataset()),
    }
    for message, arguments in cases.items():
        with pytest.raises(dh.InputError, match=message):
            dh.correlate(*arguments)
