"""Run a checkpoint's own attention module, and take over only the step from queries, keys and values to `z`.

A bridge runs TransformerLens's copy of that module. Here the module itself projects, normalises and rotates, so no
family's way of doing so is written down twice, and the bridge's hook points are fired around it.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from dispersive_heads.lens.engine.attention import Attend, Scoring
from dispersive_heads.lens.engine.hooks import Call
from dispersive_heads.lens.models.adapter import Residual
from dispersive_heads.lens.models.families import Family

IMPLEMENTATION = "dispersive_heads"
HeadsFirst = Float[Tensor, "batch head row d_head"]


@dataclass(frozen=True)
class _Window:
    """Stands in for a layer's mask, which the model would otherwise build for every pair of rows."""

    size: int | None


def _from_interface(
    module: Any, q: HeadsFirst, k: HeadsFirst, v: HeadsFirst, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    scoring = {"scale": options.get("scaling"), "soft_cap": options.get("softcap"), "sinks": options.get("s_aux")}
    return module.attend(q, k, v, attention_mask, **scoring).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _from_interface)
AttentionMaskInterface.register(IMPLEMENTATION, lambda *_, local_size=None, **__: _Window(local_size))


class _FromSdpa(TorchFunctionMode):
    """Takes only the first call. A later one is a hook's, which may be running the layer again."""

    def __init__(self, attend: Callable, kv_heads: int) -> None:
        super().__init__()
        self._attend, self._kv_heads, self._taken = attend, kv_heads, False

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.scaled_dot_product_attention and not self._taken:
            self._taken = True
            q, k, v = args
            copies = k.shape[1] // self._kv_heads  # the model may have repeated each for its group of heads
            return self._attend(q, k[:, ::copies], v[:, ::copies], kwargs.get("attn_mask"), scale=kwargs.get("scale"))
        return function(*args, **kwargs)


def can_take_over(attn: Any, family: Family) -> bool:
    forward = inspect.unwrap(type(attn.original_component).forward)
    return family.seam != "interface" or "ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names


def is_fused(attn: Any) -> bool:
    """Whether the checkpoint has one projection for queries, keys and values, which the bridge has split in three."""
    return "qkv" in attn.submodules


def own_forward(attn: Any, family: Family, attend: Attend, *args: Any, **kwargs: Any) -> tuple:
    """A stand-in for the forward of the bridge's `attn`. It changes no module, so it can be called from a hook."""
    call = Call(attn, args, kwargs)
    args, kwargs = call.with_input(hidden := attn.hook_in(call.input))
    if "hook_cos" in attn._modules and "position_embeddings" in kwargs:
        kwargs["position_embeddings"] = attn._apply_position_embedding_hooks(kwargs["position_embeddings"])
    window = None
    if isinstance(kwargs.get("attention_mask"), _Window):
        window, kwargs["attention_mask"] = kwargs["attention_mask"].size, None
    twin = _twin(attn, family, hidden.shape[1])
    take_over = partial(_attend, attn, attend, window=window)
    if family.seam == "sdpa":
        with _FromSdpa(take_over, attn.config.n_key_value_heads or attn.config.n_heads):
            output, *rest = type(twin).forward(twin, *args, **kwargs)
    else:
        vars(twin)["attend"] = take_over
        if family.scoring:
            scale, window = family.scoring(twin)
            vars(twin)["_attn"] = lambda q, k, v, mask: (take_over(q, k, v, mask, scale=scale, window=window), None)
        output, *rest = type(twin).forward(twin, *args, **kwargs)
    if is_fused(attn):
        output = attn.hook_hidden_states(output)
    return attn.hook_out(output), *rest


def _attend(
    attn: Any, attend: Attend, q: HeadsFirst, k: HeadsFirst, v: HeadsFirst, mask: Any, scale: float | None, **more: Any
) -> HeadsFirst:
    # TransformerLens 3 has these hook points on a fused layer too, but never calls them there.
    if "hook_rot_q" in attn._modules and (not is_fused(attn) or hasattr(type(attn), "_apply_rotary_hooks")):
        q, k = attn.hook_rot_q(q), attn.hook_rot_k(k)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scoring = Scoring(scale, attn.hook_attn_scores, attn.hook_pattern, mask=mask, **more)
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scoring).transpose(1, 2)


def _twin(attn: Any, family: Family, rows: int) -> Any:
    """A shallow copy of the checkpoint's module, which calls us for attention and the bridge for its parts."""
    original, named = attn.original_component, {key: part.name for key, part in attn.submodules.items()}
    parts: dict[str, Callable] = {named["o"]: partial(_output, attn)}
    if is_fused(attn):
        parts[named["qkv"]] = partial(_fused, attn, family.fused_by_head)
    for which in "qk":
        if (norm := f"{which}_norm") in named and (hook := attn._modules.get(f"hook_{which}_normed")):
            parts[named[norm]] = partial(_normed, attn._modules[norm], hook, rows)
    config = _with(original.config, _attn_implementation_internal="sdpa" if family.seam == "sdpa" else IMPLEMENTATION)
    return _with(original, _modules=original._modules | parts, config=config)


def _with(original: Any, **attributes: Any) -> Any:
    twin = copy.copy(original)
    vars(twin).update(attributes)
    return twin


def _fused(attn: Any, by_head: bool, hidden: Residual) -> Float[Tensor, "batch row qkv"]:
    parts = [linear(hidden).flatten(2) for linear in (attn.q, attn.k, attn.v)]
    groups = parts[1].shape[-1] // attn.config.d_head if by_head else 1
    return torch.cat([part.unflatten(-1, (groups, -1)) for part in parts], dim=-1).flatten(2)


def _normed(norm: Any, hook: Any, rows: int, x: Tensor) -> Tensor:
    """Hooks on a bridge's norm of queries or keys see the heads before the rows, whatever the checkpoint's order."""
    is_square = x.shape[1] == x.shape[2]
    if x.ndim < 4 or not (x.stride(1) > x.stride(2) if is_square else x.shape[1] == rows):
        return hook(norm(x))
    has_gain_per_head = any(weight.ndim == 2 for weight in norm.parameters())
    return hook(norm(x).transpose(1, 2) if has_gain_per_head else norm(x.transpose(1, 2))).transpose(1, 2)


def _output(attn: Any, z: Float[Tensor, "batch row z"]) -> Residual:
    if not getattr(attn.config, "use_attn_result", False):
        return attn.o(z)
    shape = attn.config.n_heads, attn.config.d_head
    return attn._compute_per_head_result(attn.o.hook_in(z).unflatten(-1, shape), *shape)
