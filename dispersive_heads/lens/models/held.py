"""A copy of a Hugging Face model that the user already holds. Wrapping changes a model, so theirs is never wrapped."""

import copy
from typing import Any

import torch
from torch import nn

from dispersive_heads.errors import InputError

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


def check_held(model: Any) -> None:
    from transformers import PreTrainedModel

    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if any(type(module).__module__.startswith("transformer_lens") for module in modules):
        raise InputError("this model is already in TransformerLens's hands; pass that model straight to any function")
    core = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if core is None or core.get_output_embeddings() is None or core.config.is_encoder_decoder:
        raise InputError(
            "load_model takes a hub name, a folder or a Hugging Face causal language model, not a "
            f"{type(model).__name__}"
        )
    if getattr(core, "is_quantized", False) or not all(_is_plain(weight) for weight in model.parameters()):
        raise InputError("the model is quantised; pass its name or folder, or call its dequantize() first")
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError("some of the model's weights are offloaded or were never loaded; pass its name or folder")
    for name, module in model.named_modules():
        if not all(map(_is_librarys, (hook for table in _HOOK_TABLES for hook in getattr(module, table).values()))):
            raise InputError(
                f"the model has a hook of yours on {name or 'itself'}; remove it, and hook the model that is returned"
            )


def _is_plain(weight: torch.Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.element_size() > 1


def _is_librarys(hook: Any) -> bool:
    """transformers leaves hooks behind after `output_attentions`, and after a model is readied for training."""
    return (getattr(hook, "__module__", None) or "").startswith(("transformers.", "peft."))


def copy_of(model: Any, dtype: torch.dtype, device: torch.device | None) -> Any:
    """Each weight is copied once, straight to its dtype and device. With no device, each stays where it is."""
    from accelerate.hooks import remove_hook_from_module
    from transformers import PreTrainedModel

    copies = {
        id(weight): nn.Parameter(weight.detach().to(device or weight.device, dtype, copy=True))
        for weight in model.parameters()
    }
    # Buffers keep their dtype, as they do when a checkpoint is read: rotary frequencies need all their digits.
    twin = copy.deepcopy(model, copies)
    for module in twin.modules():
        for table in _HOOK_TABLES:
            getattr(module, table).clear()
        vars(module).pop("_output_capturing_hooks_installed", None)
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation = "eager"
            module.config.dtype = dtype
    if device is not None:
        remove_hook_from_module(twin, recurse=True)
        twin.to(device)
    return twin.eval()
