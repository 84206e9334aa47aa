"""What a head or an MLP adds to the residual stream, read off the model's behaviour and not off its name.

A block adds `multiplier * norm(z W_O + b_O)` and a multiple of its MLP's output. Most models have no such norm, and
multipliers of one. With the norm's scale held at its value in the run, each head has a share of its own.
"""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dispersive_heads.errors import InputError
from dispersive_heads.lens import hook_names
from dispersive_heads.lens.engine.agreement import tolerance
from dispersive_heads.lens.engine.hooks import attached, user_hooks_suspended
from dispersive_heads.lens.models.adapter import Adapter, OutputProjection

Stream = Float[Tensor, "*batch d_model"]

# The trial has one prompt for each of these. Every block's inputs are set to zero, but for the one that is named.
_EMPTY, _WITH_Z, _WITH_MLP, _WITH_STREAM = _TRIALS = range(4)
# So that the rounding of a large bias does not hide an input.
_LARGE = 64.0


class NoShares(InputError):
    """What the heads write cannot be told apart in this model, or under the hooks on it."""


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Norm:
    """A LayerNorm or RMSNorm as gain, bias and scale, whichever library made it. None is the identity."""

    def __init__(self, module: Any, like: Float[Tensor, "d_model"], eps: float) -> None:
        inner = getattr(module, "original_component", module)
        self.absent, self._centres = inner is None or isinstance(inner, torch.nn.Identity), False
        self._eps = getattr(inner, "eps", None) or getattr(inner, "variance_epsilon", eps)
        self.gain, self.bias = _wide(torch.ones_like(like)), _wide(torch.zeros_like(like))
        if not self.absent:
            # Under a device map the norm may be on another device than what reads it.
            home = next(module.parameters(), like).device
            signs = 1 - 2 * (torch.arange(len(like), device=like.device) % 2)
            trials = (64 * torch.stack([0 * signs, signs.abs(), signs])).to(like)
            self.bias, constant, alternating = module(trials[None].to(home))[0].to(self.gain)
            self._centres = torch.allclose(constant, self.bias, atol=1e-4)
            self.gain = (alternating - self.bias) / (self._centred(_wide(trials[2])) * self.factor(trials[2]))

    def _centred(self, x: Stream) -> Stream:
        return x - x.mean(-1, keepdim=True) if self._centres else x

    def factor(self, x: Stream) -> Float[Tensor, "*batch 1"]:
        """The scale by which the norm multiplies this input."""
        if self.absent:
            return _wide(torch.ones_like(x[..., :1]))
        return (self._centred(_wide(x)).square().mean(-1, keepdim=True) + self._eps).rsqrt()

    def after(self, x: Stream) -> Stream:
        """What a part of the input becomes, less the scale."""
        return self._centred(x.to(self.gain)) * self.gain

    def before(self, reader: Float[Tensor, "d_model out"]) -> Float[Tensor, "d_model out"]:
        """A linear map of the norm's output, moved to its input, less the scale."""
        return self._centred(self.gain * reader.to(self.gain).T).T


@dataclass(frozen=True)
class AttentionShare:
    """The way from one layer's `z` into the stream."""

    projection: OutputProjection
    norm: Norm
    multiplier: float = 1.0

    def _projected(self, z: Float[Tensor, "*batch head d_head"]) -> Stream:
        weights, bias = self.projection
        return z.flatten(-2).to(weights) @ weights.flatten(0, 1) + bias

    def factor(self, z: Float[Tensor, "*batch head d_head"]) -> Float[Tensor, "*batch 1"]:
        """One, unless the model normalises attention's output, as Gemma-2 and OLMo-2 do."""
        return self.norm.factor(z[..., 0, :] if self.norm.absent else self._projected(z))

    def weights(self, head: int | slice) -> Float[Tensor, "*head d_head d_model"]:
        """From a head's `z` to the stream, before `factor`."""
        return self.multiplier * self.norm.after(self.projection.weights[head])

    def before(self, reader: Float[Tensor, "d_model out"]) -> Float[Tensor, "head d_head out"]:
        """From each head's `z` through a linear map of the stream, before `factor`."""
        return _wide(self.projection.weights) @ (self.multiplier * self.norm.before(reader))

    def total(self, z: Float[Tensor, "*batch head d_head"]) -> Stream:
        """What the layer's heads and biases add together."""
        return self.multiplier * (self.norm.after(self._projected(z)) * self.factor(z) + self.norm.bias)


class Shares:
    """Made by one short forward, so not from inside a hook.

    Raises:
        InputError: If the residual stream is not a sum of what the blocks add to it.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._tolerance = tolerance(adapter.dtype)
        self.attention: dict[int, AttentionShare] = {}
        self._mlp: dict[int, float] = {}
        with user_hooks_suspended(adapter.modules), torch.no_grad():
            for layer, seen in enumerate(_trial(adapter)):
                self._read(adapter, layer, seen)

    def of_head(
        self, layer: int, head: int, change: Float[Tensor, "*batch d_head"], z: Float[Tensor, "*#batch head d_head"]
    ) -> Stream:
        """The change in the stream for this change in one head's output. `z` is the whole layer's, as in the run."""
        if layer not in self.attention:
            raise InputError(f"layer {layer} has no softmax attention")
        share = self.attention[layer]
        weights = share.weights(head)
        return change.to(weights) @ weights * share.factor(z).to(weights)

    def of_mlp(self, layer: int, change: Stream) -> Stream:
        """The change in the stream for this change at the layer's `hook_mlp_out`."""
        if layer not in self._mlp:
            raise InputError(f"layer {layer} has no MLP")
        return self._mlp[layer] * _wide(change)

    def _read(self, adapter: Adapter, layer: int, seen: dict[str, Tensor]) -> None:
        output = _wide(seen["output"])
        undefined = NoShares(
            f"layer {layer} does not add its heads' and its MLP's outputs to the residual stream as they are, "
            "so they have no shares of their own in it"
        )
        if "mlp" in seen:
            if (multiplier := self._multiple(output, _WITH_MLP, seen["mlp"])) is None:
                raise undefined
            self._mlp[layer] = multiplier
        if "z" not in seen:
            return
        if self._multiple(output, _WITH_STREAM, seen["stream"]) != 1:
            raise undefined
        # Which of the block's norms follows attention, if any, is found by trying each.
        projection = adapter.output_projection(layer)
        norms = [module for name, module in adapter.model.blocks[layer].named_children() if name.startswith("ln")]
        for module in (None, *norms):
            norm = Norm(module, projection.bias, adapter.eps)
            if multiplier := self._multiple(output, _WITH_Z, AttentionShare(projection, norm).total(seen["z"])):
                self.attention[layer] = AttentionShare(projection, norm, multiplier)
                return
        raise undefined

    def _multiple(self, output: Float[Tensor, "trial d_model"], trial: int, cause: Tensor) -> float | None:
        """The number of times that this trial's change in `cause` was added to the block's output, if there is one."""
        cause = cause.to(output)
        moved, change = output[trial] - output[_EMPTY], cause[trial] - cause[_EMPTY]
        multiple = float(moved @ change / (change @ change)) if change.any() else 1.0
        if abs(multiple - 1) <= self._tolerance:
            multiple = 1.0
        fits = (moved - multiple * change).norm() <= self._tolerance * output[[_EMPTY, trial]].norm()
        return multiple if fits else None


def _trial(adapter: Adapter) -> list[dict[str, Float[Tensor, "trial ..."]]]:
    """For each block: the inputs that were forced on it, and its output."""
    seen: list[dict[str, Tensor]] = [{} for _ in range(adapter.layers)]
    generator = torch.Generator().manual_seed(0)

    def force(layer: int, key: str, varied: int, size: float) -> Any:
        def hook(value: Float[Tensor, "trial position ..."], hook: Any) -> Tensor:
            forced = torch.zeros(value.shape)
            forced[varied] = size * torch.randn(value.shape[1:], generator=generator)
            forced = forced.to(value)
            seen[layer][key] = forced[:, 0].clone()
            return forced

        return hook

    hooks = []
    for layer in range(adapter.layers):
        hooks += [
            (hook_names.residual_before(layer), force(layer, "stream", _WITH_STREAM, _LARGE)),
            (hook_names.head_outputs(layer), force(layer, "z", _WITH_Z, 1.0)),
            (hook_names.mlp_output(layer), force(layer, "mlp", _WITH_MLP, _LARGE)),
            (hook_names.residual_after(layer), lambda value, hook, at=layer: seen[at].update(output=value[:, 0])),
        ]
    with attached([(adapter.hook_points[name], hook) for name, hook in hooks if name in adapter.hook_points]):
        adapter.plain_logits(torch.zeros(len(_TRIALS), 1, dtype=torch.long, device=adapter.device))
    return seen
