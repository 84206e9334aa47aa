"""The work that the fast path leaves out when whole layers of heads are ablated."""

import numpy as np
import pytest
import tiny

import dispersive_heads as dh
from dispersive_heads.lens.engine.attention import TreeAttention

SAMPLES = [[0, 7, 99, 50, 49], [88, 88, 3, 41, 9]]
DONORS = np.random.default_rng(0).integers(100, size=(3, 6))
LENGTHS = [2, 5]
# Layers 0 and 2 have no head left.
KEPT = [(1, 0), (1, 2)]
ABLATED = [head for head in np.ndindex(tiny.LAYERS, tiny.HEADS) if head not in KEPT]
every_class = pytest.mark.parametrize("kind", tiny.CLASSES)


def alone(model, method="mean"):
    ablation = dh.Ablation(KEPT, method, keep_only=True, donors=None if method == "zero" else DONORS)
    return dh.extract(model, SAMPLES, lengths=LENGTHS, ablate=ablation).pdf.values


@every_class
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_circuit_alone_equals_plain_hooks(architecture, kind):
    _, model = tiny.pair(architecture, kind, "whole")
    for method in ("mean", "resample", "zero"):
        expected = tiny.plain_ablation(model, SAMPLES, LENGTHS, ABLATED, method, DONORS)
        np.testing.assert_allclose(alone(model, method), expected, atol=1e-5, rtol=0)


@every_class
def test_only_the_layer_with_heads_left_attends(kind, monkeypatch):
    _, model = tiny.pair("llama", kind)
    alone(model, "zero")
    calls, attend = [], TreeAttention.__call__
    monkeypatch.setattr(TreeAttention, "__call__", lambda *args: calls.append(args) or attend(*args))
    alone(model, "zero")
    assert len(calls) == 1


@every_class
@pytest.mark.parametrize("name", ["0.attn.hook_pattern", "2.attn.hook_z", "2.hook_resid_pre", "1.hook_mlp_out"])
def test_a_users_hook_sees_all_that_it_would_have(kind, name):
    _, model = tiny.pair("llama", kind)
    ablation, name, seen = dh.Ablation(KEPT, "zero", keep_only=True), f"blocks.{name}", []
    with model.hooks([(name, lambda value, hook: seen.append(value.clone()))]):
        hooked = alone(model, "zero")
    np.testing.assert_allclose(hooked, alone(model, "zero"), atol=1e-6, rtol=0)
    # A cache runs every layer on every row.
    with model.hooks([(name, lambda value, hook: seen.append(value.clone()))]):
        dh.cache(model, SAMPLES, "blocks.0.hook_resid_pre", lengths=LENGTHS, ablate=ablation)
    np.testing.assert_allclose(*seen, atol=1e-5, rtol=0)
