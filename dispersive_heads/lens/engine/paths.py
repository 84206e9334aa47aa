"""Two ways to run a token tree, with one interface: in one pass, or as the ordinary prompts that it stands for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.lens.engine.attention import TreeAttention
from dispersive_heads.lens.engine.hooks import Forwards, is_hooked, replaced
from dispersive_heads.lens.engine.products import fast_products
from dispersive_heads.lens.engine.shortcuts import shortcuts
from dispersive_heads.lens.engine.skipping import fixed_attention, last_mlps_at_readers
from dispersive_heads.lens.engine.taps import Tap, tapped
from dispersive_heads.lens.models.adapter import Adapter, Residual
from dispersive_heads.lens.prompt.readout import Readout, precise, read_density, valid_share
from dispersive_heads.lens.prompt.tree import Tree

FULL_LOGITS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Start:
    """Where a run begins: at the tokens, or at the residual stream that enters `layer`."""

    tokens: Int[Tensor, "batch row"]
    layer: int = 0
    entering: tuple[Residual, dict[str, Any]] | None = None

    def repeated(self, copies: int) -> "Start":
        """Always a copy, since a hook may write into the stream."""
        entering = None if self.entering is None else (self.entering[0].repeat(copies, 1, 1), self.entering[1])
        return replace(self, tokens=self.tokens.repeat(copies, 1), entering=entering)


class Path(Protocol):
    def advance(self, start: Start, layer: int, taps: Sequence[Tap] = ()) -> Start:
        """A start from which runs that change nothing before `layer` are as cheap as this path allows.

        `taps` act on the layers that are passed. A run from the new start needs those of its own `layer` and above.
        """

    def run(self, start: Start, taps: Sequence[Tap] = ()) -> Readout: ...

    def visit(self, start: Start, taps: Sequence[Tap]) -> None:
        """A run for the taps alone."""


class FastPath:
    """The model's own blocks, one after another, with their attention replaced by the tree's."""

    def __init__(self, adapter: Adapter, tree: Tree) -> None:
        self._adapter, self._tree = adapter, tree
        self._rows = torch.arange(tree.size, device=adapter.device)
        self._positions = torch.as_tensor(tree.position, device=adapter.device)
        attend = TreeAttention(tree)
        self._forwards = shortcuts(adapter) | {
            block.attn: adapter.attention_forward(layer, attend, self._positions)
            for layer, block in enumerate(adapter.model.blocks)
        }

    def advance(self, start: Start, layer: int, taps: Sequence[Tap] = ()) -> Start:
        with tapped(self._adapter, taps, self._rows):
            return Start(start.tokens, layer, self._entering(start, layer, {}))

    def _entering(self, start: Start, layer: int, fixed: Forwards) -> tuple[Residual, dict[str, Any]]:
        with replaced("forward", (self._forwards | fixed).items()), fast_products(self._adapter.device):
            residual, arguments = start.entering or self._adapter.embed(start.tokens, self._positions)
            for each in range(start.layer, layer):
                residual = self._adapter.block(each, residual, arguments)
        return residual, arguments

    def _normalised(self, start: Start, fixed: Forwards) -> Residual:
        return self._adapter.normalise(self._entering(start, self._adapter.layers, fixed)[0])

    def _unembed_is_hooked(self) -> bool:
        return any(map(is_hooked, self._adapter.model.unembed.modules()))

    def visit(self, start: Start, taps: Sequence[Tap]) -> None:
        with tapped(self._adapter, taps, self._rows):
            normalised = self._normalised(start, {})
            if self._unembed_is_hooked():
                self._adapter.unembed(normalised)

    def run(self, start: Start, taps: Sequence[Tap] = ()) -> Readout:
        adapter = self._adapter
        fixed, taps = fixed_attention(adapter, taps, self._rows, len(start.tokens))
        with tapped(adapter, taps, self._rows), last_mlps_at_readers(adapter, self._tree, fixed):
            normalised = self._normalised(start, fixed)
            if self._unembed_is_hooked():
                logits = self._adapter.unembed(normalised)[:, self._tree.readers]
                return self._read(logits, logits[..., self._number_tokens], lambda chosen: chosen)
        weight, bias = self._number_unembedding
        readers = normalised[:, self._tree.readers].to(weight.device)
        return self._read(readers, self._adapter.cap(readers.to(weight.dtype) @ weight + bias), self._full_logits)

    @cached_property
    def _number_tokens(self) -> Int[np.ndarray, "token"]:
        return np.unique(self._tree.vocabularies)

    @cached_property
    def _number_unembedding(self) -> tuple[Float[Tensor, "d_model token"], Float[Tensor, "token"]]:
        unembed, vocabulary = self._adapter.model.unembed, self._number_tokens
        dtype = precise(unembed.W_U.device)
        return unembed.W_U[:, vocabulary].to(dtype), unembed.b_U[vocabulary].to(dtype)

    def _full_logits(self, normalised: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocabulary"]:
        unembed = self._adapter.model.unembed
        with fast_products(self._adapter.device, few_rows=True):
            logits = torch.nn.functional.linear(normalised.to(unembed.W_U.dtype), unembed.W_U.T, unembed.b_U)
        return self._adapter.cap(logits.float())

    def _read(
        self,
        readers: Float[Tensor, "batch n node feature"],
        number_logits: Float[Tensor, "batch n node token"],
        full_logits: Callable[[Float[Tensor, "row feature"]], Float[Tensor, "row vocabulary"]],
    ) -> Readout:
        tree, at_once = self._tree, max(128, FULL_LOGITS_AT_ONCE // self._adapter.cfg.d_vocab)

        def share_at(nodes: Int[Tensor, "batch n place"]) -> Float[Tensor, "batch n place"]:
            rows = readers.detach().take_along_dim(nodes[..., None], dim=2).flatten(0, 2)
            at = torch.arange(len(tree.lengths), device=nodes.device)[:, None].expand_as(nodes)
            parts = zip(rows.split(at_once), at.flatten().split(at_once), nodes.flatten().split(at_once), strict=True)
            return torch.cat([valid_share(tree, full_logits(some), *where) for some, *where in parts]).view_as(nodes)

        choices = torch.as_tensor(np.searchsorted(self._number_tokens, tree.vocabularies), device=number_logits.device)
        return read_density(tree.trie, number_logits.take_along_dim(choices[None, :, None], dim=3), share_at)


class PlainPath:
    """One ordinary forward per prefix. Slow, and right for any model."""

    def __init__(self, adapter: Adapter, tree: Tree) -> None:
        self._adapter, self._tree = adapter, tree

    def advance(self, start: Start, layer: int, taps: Sequence[Tap] = ()) -> Start:
        return start

    def _forwards(self, start: Start, taps: Sequence[Tap]) -> Iterator[tuple[list[int], Tensor]]:
        for rows in self._tree.plain_prompts():
            with tapped(self._adapter, taps, torch.as_tensor(rows)):
                logits = self._adapter.plain_logits(start.tokens[:, rows])
            yield rows.tolist(), logits

    def visit(self, start: Start, taps: Sequence[Tap]) -> None:
        for _ in self._forwards(start, taps):
            pass

    def run(self, start: Start, taps: Sequence[Tap] = ()) -> Readout:
        tree, number_logits, shares = self._tree, {}, {}
        predicts = {row: (at, node) for (at, node), row in np.ndenumerate(tree.readers)}
        for rows, logits in self._forwards(start, taps):
            for position in range(len(rows) - tree.spelling.depth, len(rows)):
                row = rows[position]
                at, node = torch.tensor(predicts[row], device=logits.device).split(1)
                number_logits[row] = logits[:, position, tree.vocabularies[predicts[row][0]]]
                shares[row] = valid_share(tree, logits[:, position], at, node)

        def by_node(values: dict[int, Tensor]) -> Tensor:
            return torch.stack([values[row] for row in tree.readers.flat], dim=1).unflatten(1, tree.readers.shape)

        return read_density(tree.trie, by_node(number_logits), lambda nodes: by_node(shares).gather(2, nodes))
