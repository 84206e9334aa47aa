import numpy as np
import pytest
import tiny
import torch

import dispersive_heads as dh
from dispersive_heads.lens.engine import products, shortcuts

needs_onednn = pytest.mark.skipif(not products.ONEDNN_AVAILABLE, reason="this build of torch has no oneDNN")


@needs_onednn
@pytest.mark.parametrize("transposed", [False, True])
def test_products_and_their_gradients_equal_torchs(transposed):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in [(3, 70, 96), (130, 96), (130,)])
    weight = weight.T.contiguous().T if transposed else weight
    x.requires_grad_(True)

    def outputs():
        found = [torch.nn.functional.linear(x, weight, bias), torch.addmm(bias, x.flatten(0, 1), weight.T)]
        return found + [torch.autograd.grad(each.sin().sum(), x)[0] for each in found]

    with products.OneDnnProducts():
        fast = outputs()
    torch.testing.assert_close(fast, outputs(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("kind", tiny.CLASSES)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_large_model_shortcuts_change_nothing(architecture, kind, monkeypatch):
    model, samples = tiny.pair(architecture, kind)[1], dh.targets.gaussian().sample(6, prompts=2)
    with monkeypatch.context() as plain:
        plain.setattr(shortcuts, "_QUICKER", {})
        before = dh.sweep(model, samples, screen=3)
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "SMALLEST_PRODUCT", 0)
    monkeypatch.setattr(shortcuts, "MLP_LEAST_ROWS", 9)
    monkeypatch.setattr(shortcuts, "MLP_ELEMENTS_AT_ONCE", 0)
    after = dh.sweep(model, samples, screen=3)
    np.testing.assert_allclose(after.pdf, before.pdf, atol=1e-5)
    np.testing.assert_allclose(after.estimate, before.estimate, atol=1e-4)
    name = "blocks.0.mlp.hook_post"
    assert dh.cache(model, samples, name)[name].shape == (2, 19 + 70, model.cfg.d_mlp)


@needs_onednn
@pytest.mark.parametrize("slowed", ["default", "onednn"])
def test_the_faster_library_is_chosen(slowed, monkeypatch):
    owner, name = (torch.nn.functional, "linear") if slowed == "default" else (products._Linear, "apply")
    monkeypatch.setattr(owner, name, lambda *_: sum(range(10**6)))
    monkeypatch.setattr(products, "TIMED_ROWS", 8)
    monkeypatch.setattr(products, "TIMED_ROUNDS", 4)
    assert products.onednn_is_faster.__wrapped__() == (slowed == "default")


def test_no_timing_decides_under_deterministic_algorithms(monkeypatch):
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not isinstance(products.fast_products(torch.device("cpu")), products.OneDnnProducts)
