"""Each head's direct path to the number logits.

With the scale of every norm held at its value in the run, the logits are a sum over what the components wrote. A logit
soft-cap shrinks each term by the factor by which it shrinks their sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.errors import InputError
from dispersive_heads.lens import hook_names
from dispersive_heads.lens.engine.hooks import user_hooks_suspended
from dispersive_heads.lens.engine.parity import TOLERANCE
from dispersive_heads.lens.engine.taps import Tap
from dispersive_heads.lens.models.adapter import PerHead, Residual
from dispersive_heads.lens.probe import Probe
from dispersive_heads.lens.prompt.readout import log_density
from dispersive_heads.lens.shares import Norm, NoShares, Shares

Logits = Float[Tensor, "batch row choice"]


class DirectPaths:
    def __init__(self, probe: Probe) -> None:
        adapter, vocabulary = probe.adapter, probe.tree.trie.vocabulary
        model, self._adapter, self.shares = adapter.model, adapter, Shares(adapter).attention
        unembedding = model.unembed.W_U[:, vocabulary]
        if len(unembedding) != adapter.cfg.d_model:
            raise NoShares("this model projects its residual stream before the unembedding")
        with user_hooks_suspended(adapter.modules):
            self._final = Norm(getattr(model, "ln_final", None), unembedding[:, 0], adapter.eps)
        self._logit_scale = adapter.logit_scale_and_cap[0]
        self._from_stream = self._logit_scale * self._final.before(unembedding).float()
        offset = self._final.bias.float() @ unembedding.float() + model.unembed.b_U[vocabulary].float()
        self._offset = self._logit_scale * offset
        self._from_z = {layer: share.before(self._from_stream).float() for layer, share in self.shares.items()}

    def of_stream(self, written: Residual) -> Logits:
        """What a vector added to the residual stream gives each logit, before the final `factor`."""
        return written.to(self._from_stream) @ self._from_stream

    def factor(self, final_stream: Residual) -> tuple[Logits, Logits]:
        """What multiplies each term of each logit, and the logits."""
        scale = self._final.factor(final_stream).to(self._offset)
        uncapped = self.of_stream(final_stream) * scale + self._offset
        logits = self._adapter.cap(uncapped / self._logit_scale)
        return scale * (logits / uncapped).nan_to_num(1.0), logits

    def of_head(self, layer: int, head: int | slice) -> Float[Tensor, "*head d_head choice"]:
        """The map from a head's `z` to the logits, before either factor."""
        return self._from_z[layer][head]

    def of_values(self, layer: int, values: PerHead) -> Float[Tensor, "batch row head choice"]:
        """What each head's `z`, or the value that it would read, gives each logit, before either factor."""
        through = self._from_z[layer]
        by_head = values.to(through).repeat_interleave(len(through) // values.shape[2], dim=2)
        return einops.einsum(by_head, through, "batch row head d, head d choice -> batch row head choice")

    def layer_factor(self, layer: int, z: PerHead) -> Float[Tensor, "batch row 1"]:
        """One, unless the model normalises attention's output, as Gemma-2 does."""
        return self.shares[layer].factor(z).float()


class RowStore:
    """Keeps a function of an activation at chosen rows of the tree, on either path."""

    def __init__(self, rows: Int[np.ndarray, "row"], size: int) -> None:
        self._slot = torch.full((size,), -1).index_put_((torch.tensor(rows),), torch.arange(len(rows)))
        self._count = len(rows)
        self._run: tuple[Tensor, Tensor, Tensor] | None = None
        self.values: dict[Any, Tensor] = {}

    def _kept_and_slots(self, rows: Int[Tensor, "row"]) -> tuple[Tensor, Tensor]:
        """Worked out once for a run's rows, since it makes an accelerator wait for the host."""
        if self._run is None or self._run[0] is not rows:
            slot = self._slot[rows.cpu()]
            kept = (slot >= 0).nonzero()[:, 0]
            self._run = rows, kept.to(rows.device), slot[kept].to(rows.device)
        return self._run[1:]

    def tap(self, hook: str, key: Any, reduce: Callable[[Tensor], Tensor] = lambda x: x) -> Tap:
        def keep(activation: Tensor, rows: Int[Tensor, "row"]) -> None:
            kept, slots = self._kept_and_slots(rows)
            values = reduce(activation[:, kept])
            if key not in self.values:
                self.values[key] = values.new_empty(len(values), self._count, *values.shape[2:])
            self.values[key][:, slots.to(values.device)] = values

        return hook, keep


@dataclass(frozen=True)
class Decomposition:
    heads: Float[Tensor, "layer head batch n node choice"]
    """Zero in a layer that has no heads."""
    logits: Float[Tensor, "batch n node choice"]
    ablated: Float[Tensor, "layer head batch n node choice"] | None
    """What each head would write with its replacement for `z`, all else held still."""


def decompose(
    probe: Probe, paths: DirectPaths, prompts: slice, replaced: Callable[[int], PerHead] | None = None
) -> Decomposition:
    """The heads' terms at every node of the tree, checked against the model's own attention outputs and density.

    `replaced` gives a layer's replacement for `z` at the rows that predict.
    """
    tree, layers = probe.tree, probe.adapter.attention_layers
    if (tree.vocabularies != tree.trie.vocabulary).any():
        raise InputError("in this format the first number has tokens of its own, so direct effects start at length 1")
    store, taps = RowStore(tree.readers.ravel(), tree.size), []

    def of_total(layer: int, z: PerHead) -> Logits:
        return paths.of_stream(paths.shares[layer].total(z))

    for layer in layers:
        taps += [
            store.tap(hook_names.head_outputs(layer), ("z", layer), partial(paths.of_values, layer)),
            store.tap(hook_names.head_outputs(layer), ("factor", layer), partial(paths.layer_factor, layer)),
            store.tap(hook_names.head_outputs(layer), ("total", layer), partial(of_total, layer)),
            store.tap(hook_names.attention_output(layer), ("output", layer), paths.of_stream),
        ]
    last = hook_names.residual_after(probe.adapter.layers - 1)
    taps.append(store.tap(last, "stream", lambda x: torch.stack(paths.factor(x), 2)))
    real = probe.path.run(probe.start(prompts), taps).log_pdf
    factor, logits = store.values["stream"].unbind(2)

    def by_node(term_of: Callable[[int], Tensor]) -> Float[Tensor, "layer head batch n node choice"]:
        terms = factor.new_zeros(probe.adapter.layers, *factor.shape[:2], probe.adapter.heads, factor.shape[-1])
        for layer in layers:
            terms[layer] = term_of(layer) * store.values["factor", layer][..., None]
        pattern = "layer batch (n node) head choice -> layer head batch n node choice"
        return einops.rearrange(terms * factor[:, :, None], pattern, n=len(tree.lengths))

    totals, outputs = (torch.stack([store.values[key, layer] for layer in layers]) for key in ("total", "output"))
    logits = logits.unflatten(1, tree.readers.shape)
    _reconcile(probe, totals, outputs, "attention's output")
    _reconcile(probe, log_density(tree.trie, logits), real, "the density")
    ablated = None if replaced is None else by_node(lambda layer: paths.of_values(layer, replaced(layer)))
    return Decomposition(by_node(lambda layer: store.values["z", layer]), logits, ablated)


def _reconcile(probe: Probe, ours: Tensor, real: Tensor, what: str) -> None:
    error = float((ours - real).abs().max())
    if not error <= TOLERANCE[probe.adapter.dtype] * float(real.max() - real.min()) + 1e-5:
        raise NoShares(
            f"direct effects do not add up to {what} (off by {error:.2g}): this model, or a hook on it, "
            "does something to the heads' outputs that they cannot express"
        )
