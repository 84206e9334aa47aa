import numpy as np
import pytest
import tiny
import torch
from scipy import stats

import dispersive_heads as dh

SAMPLES = dh.targets.gaussian((30, 70), (2, 9)).sample(8, prompts=40)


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
    model = tiny.pair()[1]
    with (
        pytest.raises(dh.InputError, match="do not add up"),
        model.hooks([("ln_final.hook_scale", lambda x, hook: 2 * x)]),
    ):
        dh.direct_effects(model, [1, 2], lengths=[2])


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
