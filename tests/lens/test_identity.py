import pytest
import tiny
import torch

import dispersive_heads as dh


def identity(model):
    return dh.extract(model, [1], lengths=[1]).attrs


@pytest.mark.parametrize("kind", tiny.CLASSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_edit_to_any_weight_changes_the_checksum(kind, dtype):
    model, twin = (tiny.wrap(tiny.checkpoint().to(dtype), kind) for _ in range(2))
    seen = [identity(model)["weights_checksum"]]
    assert identity(twin)["weights_checksum"] == seen[0]
    output = model.blocks[1].attn.W_O.data
    edits = [
        lambda: output.copy_(output[[1, 0, 2, 3]]),
        lambda: output[2, 3, :2].neg_(),
        lambda: model.embed.W_E.data[5, 0].mul_(1.01),  # of a token that the prompt does not hold
    ]
    for edit in edits:
        edit()
        seen.append(identity(model)["weights_checksum"])
    assert len(set(seen)) == len(seen)


@pytest.mark.skipif("hooked" not in tiny.CLASSES, reason="needs HookedTransformer")
def test_the_checkpoint_step_and_weight_processing_are_recorded():
    model = tiny.wrap(tiny.checkpoint("gpt2"), "hooked")
    assert (identity(model)["checkpoint_step"], identity(model)["weight_processing"]) == ("none", "none")
    model.cfg.checkpoint_value = 3000
    model.process_weights_(fold_ln=False, center_writing_weights=False, center_unembed=True)
    assert identity(model)["checkpoint_step"] == "3000"
    assert identity(model)["weight_processing"] == "value biases folded, unembedding centred"


def test_compatibility_mode_is_recorded():
    model = tiny.wrap(tiny.checkpoint("gpt2"), "bridge")
    model.enable_compatibility_mode(disable_warnings=True)
    assert "compatibility mode" in identity(model)["weight_processing"]
