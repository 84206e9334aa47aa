"""What a model's heads and MLPs read, found from its behaviour on a few tokens and not from its name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dispersive_heads.lens import hook_names
from dispersive_heads.lens.engine.hooks import Call, attached, intercepted, user_hooks_suspended
from dispersive_heads.lens.models.adapter import Adapter

HEAD_INPUTS = {name: f"blocks.{{}}.attn.hook_{name}".format for name in "qkv"}
"""From each input of a head to a function that names its hook point in a layer."""

_TOKENS = 3
# Two tensors are the same if they differ by this many units of rounding, relative to their size.
_ROUNDINGS = 8


@dataclass(frozen=True)
class MlpInput:
    mlp: nn.Module
    """The MLP or, where it is no module of its own as in OPT, its first projection."""
    norm: nn.Module | None
    """Between the stream and the MLP. A parallel block may share it with attention, and OLMo-2 has none."""
    after_attention: bool
    """False in a parallel block, whose MLP reads the stream as it entered."""


def _run(adapter: Adapter, first_token: int, hooks: dict[str, Callable], calls: Iterable[tuple] = ()) -> None:
    tokens = first_token + torch.arange(_TOKENS, device=adapter.device)[None]
    points = [(adapter.hook_points[name], hook) for name, hook in hooks.items() if name in adapter.hook_points]
    with attached(points), intercepted(calls):
        adapter.plain_logits(tokens)


def _keeping(store: dict[str, Tensor], names: Iterable[str]) -> dict[str, Callable]:
    return {name: lambda value, hook, name=name: store.update({name: value.clone()}) for name in names}


def _same(first: Any, second: Tensor) -> bool:
    if not isinstance(first, Tensor) or first.numel() != second.numel():
        return False
    error, size = (first.to(second).flatten() - second.flatten()).float().norm(), second.float().norm()
    return bool(error <= _ROUNDINGS * torch.finfo(second.dtype).eps * size)


def mlp_inputs(adapter: Adapter) -> dict[int, MlpInput]:
    """For each layer whose MLP reads the residual stream."""
    blocks = dict(enumerate(adapter.model.blocks))
    streams: dict[str, Tensor] = {}
    calls: dict[int, list[tuple[Call, Tensor]]] = {layer: [] for layer in blocks}
    generator = torch.Generator().manual_seed(0)

    def loud(layer: int) -> Callable:
        """Attention's output, made as large as the stream, so that it shows in whatever reads it."""

        def hook(value: Tensor, hook: Any) -> Tensor:
            size = 1 + streams[hook_names.residual_before(layer)].float().std()
            output = (size * torch.randn(value.shape, generator=generator).to(size)).to(value)
            streams[hook_names.attention_output(layer)] = output.clone()
            return output

        return hook

    hooks = _keeping(streams, map(hook_names.residual_before, blocks))
    hooks |= {hook_names.attention_output(layer): loud(layer) for layer in blocks}
    watched = [
        (module, lambda call, at=layer: calls[at].append((call, call.input.clone())))
        for layer, block in blocks.items()
        for module in [*_mlp_modules(block), *(each for name, each in block.named_children() if name.startswith("ln"))]
    ]
    found = {}
    with user_hooks_suspended(adapter.modules), torch.no_grad():
        _run(adapter, 0, hooks, watched)
        for layer, block in blocks.items():
            entering = streams[hook_names.residual_before(layer)]
            attended = streams.get(hook_names.attention_output(layer), torch.zeros_like(entering))
            if reading := _reading(_mlp_modules(block), calls[layer], entering, attended):
                found[layer] = reading
    return found


def _mlp_modules(block: nn.Module) -> list[nn.Module]:
    mlp = getattr(block, "mlp", None)
    return [module for module in (mlp, getattr(mlp, "in", None)) if isinstance(module, nn.Module)]


def _reading(
    mlps: list[nn.Module], calls: list[tuple[Call, Tensor]], entering: Tensor, attended: Tensor
) -> MlpInput | None:
    at = next((at for at, (call, _) in enumerate(calls) if call.module in mlps), None)
    if at is None:
        return None
    mlp, read = calls[at][0].module, calls[at][1]
    for call, stream in reversed(calls[:at]):
        if _same(call.again(stream), read):
            return MlpInput(mlp, call.module, not _same(stream, entering))
    if _same(entering, read) or _same(entering + attended.to(entering), read):
        return MlpInput(mlp, None, not _same(entering, read))
    return None


def separable_layers(adapter: Adapter) -> set[int]:
    """Those in which another prompt's queries, keys and values give exactly that prompt's `z`."""
    layers = adapter.attention_layers
    inputs = [hook_of(layer) for layer in layers for hook_of in HEAD_INPUTS.values()]
    outputs = {layer: hook_names.head_outputs(layer) for layer in layers}
    first: dict[str, Tensor] = {}
    second: dict[str, Tensor] = {}
    with user_hooks_suspended(adapter.modules), torch.no_grad():
        _run(adapter, 0, _keeping(first, [*inputs, *outputs.values()]))
        swapped = {name: lambda value, hook, name=name: first[name] for name in inputs}
        _run(adapter, _TOKENS, swapped | _keeping(second, outputs.values()))
    return {layer for layer, name in outputs.items() if name in first and _same(second[name], first[name])}
