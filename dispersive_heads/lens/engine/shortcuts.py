"""Quicker forwards for a model's norms and MLPs on a CPU. Each computes the same function, up to rounding."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from dispersive_heads.lens.engine.hooks import Forwards, is_hooked, replaced
from dispersive_heads.lens.models.adapter import Adapter, Residual

MLP_ELEMENTS_AT_ONCE = 2**22
MLP_LEAST_ROWS = 512
# Twice the linear and the cubic coefficient of GPT-2's GELU.
GELU_LINEAR = 2 * float(np.sqrt(2 / np.pi))
GELU_CUBIC = 0.044715 * GELU_LINEAR


def shortcuts(adapter: Adapter) -> Forwards:
    if adapter.device.type != "cpu":
        return {}
    forwards: Forwards = {}
    if adapter.dtype == torch.float32:
        for module in adapter.modules:
            # A forward that the user has replaced is theirs to keep.
            if (quicker := _QUICKER.get(_class_name(module))) and "forward" not in vars(module):
                forwards[module] = quicker(module)
    if adapter.is_tested:
        for mlp in (block.mlp for block in adapter.model.blocks if hasattr(block, "mlp")):
            forwards[mlp] = _in_pieces(mlp, forwards.get(mlp, mlp.forward), adapter.cfg.d_mlp or adapter.cfg.d_model)
    return forwards


def _class_name(module: nn.Module) -> tuple[str, str]:
    return type(module).__module__.partition(".")[0], type(module).__name__


def _unless_hooked(module: nn.Module, own: Callable, quicker: Callable) -> Callable:
    """A hook on a part of the module needs the module's own steps, on all rows at once."""
    parts = list(module.modules())[1:]
    return lambda x: own(x) if any(map(is_hooked, parts)) else quicker(x)


def _in_pieces(mlp: nn.Module, forward: Callable, d_mlp: int) -> Callable:
    """A few rows at a time, so that the wide activations stay small enough for the allocator to reuse."""
    rows = max(MLP_LEAST_ROWS, MLP_ELEMENTS_AT_ONCE // d_mlp)

    def piecewise(x: Residual) -> Residual:
        pieces = round(x.shape[:-1].numel() / rows)
        if pieces < 2:
            return forward(x)
        return torch.cat([forward(piece[None])[0] for piece in x.flatten(0, -2).tensor_split(pieces)]).view_as(x)

    return _unless_hooked(mlp, forward, piecewise)


def _layer_norm(norm: Any) -> Callable:
    weight, bias = getattr(norm, "w", None), getattr(norm, "b", None)
    return _unless_hooked(
        norm, norm.forward, lambda x: nn.functional.layer_norm(x, x.shape[-1:], weight, bias, norm.eps)
    )


def _rms_norm(norm: Any) -> Callable:
    weight = getattr(norm, "w", None)

    def quicker(x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        normalised = x * (mean_square + norm.eps).rsqrt()
        return normalised if weight is None else normalised.mul_(weight)

    return _unless_hooked(norm, norm.forward, quicker)


def _gelu(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """GPT-2's GELU, with `(1 + tanh(u)) / 2` written as `sigmoid(2 u)`, which takes a third of the time."""
    return x * (x * x).mul_(GELU_CUBIC).add_(GELU_LINEAR).mul_(x).sigmoid_()


def _mlp(mlp: Any) -> Callable:
    own, activation = mlp.forward, mlp.act_fn
    if getattr(activation, "__name__", "") != "gelu_new" or not activation.__module__.startswith("transformer_lens"):
        return own

    def quicker(x: Residual) -> Residual:
        with replaced("act_fn", [(mlp, _gelu)]):
            return own(x)

    return quicker


_QUICKER: dict[tuple[str, str], Callable[[Any], Callable]] = {
    ("transformer_lens", "LayerNorm"): _layer_norm,
    ("transformer_lens", "LayerNormPre"): _layer_norm,
    ("transformer_lens", "RMSNorm"): _rms_norm,
    ("transformer_lens", "RMSNormPre"): _rms_norm,
    ("transformer_lens", "MLP"): _mlp,
    ("transformer_lens", "GatedMLP"): _mlp,
    ("transformers", "NewGELUActivation"): lambda module: _gelu,
}
