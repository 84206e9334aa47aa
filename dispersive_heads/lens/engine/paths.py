"""Two ways to run a token tree, with one interface: in one pass, or as the ordinary prompts that it stands for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from dispersive_heads.errors import InputError
from dispersive_heads.lens import hook_names
from dispersive_heads.lens.engine.attention import TreeAttention
from dispersive_heads.lens.engine.hooks import Call, attached, intercepted, is_hooked, replaced, user_hooked
from dispersive_heads.lens.engine.products import fast_products
from dispersive_heads.lens.engine.shortcuts import shortcuts
from dispersive_heads.lens.models.adapter import Adapter, Residual
from dispersive_heads.lens.prompt.readout import Readout, precise, read_density, valid_share
from dispersive_heads.lens.prompt.tree import Tree

Tap = tuple[str | nn.Module, Callable[[Any, Int[Tensor, "row"]], Tensor | None]]
"""A hook point's name, and a function of its activation and of the tree rows that the activation covers.

With a module in place of the name, the function gets the module's `Call`, and may return another input for it.
"""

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


@contextmanager
def _tapped(adapter: Adapter, taps: Sequence[Tap], rows: Int[Tensor, "row"]) -> Iterator[None]:
    named = [(name, function) for name, function in taps if isinstance(name, str)]
    silent = dict.fromkeys(name for name, _ in named)

    def hook_for(name: str, function: Callable) -> Callable:
        def call(activation: Tensor, hook: Any) -> Tensor | None:
            silent.pop(name, None)
            if name.endswith(".hook_z") and activation.shape[2:-1] != (adapter.heads,):
                raise InputError(f"TransformerLens does not split this model's {name!r} into its {adapter.heads} heads")
            return function(activation, rows.to(activation.device))

        return call

    def on_call(function: Callable) -> Callable[[Call], Tensor | None]:
        return lambda call: function(call, rows.to(call.input.device))

    with (
        attached([(adapter.hook_point(name), hook_for(name, function)) for name, function in named]),
        intercepted([(module, on_call(function)) for module, function in taps if isinstance(module, nn.Module)]),
    ):
        yield
    for name in silent:
        raise InputError(f"the model never produces {name!r} with its present settings; see the use_* flags of its cfg")


class FastPath:
    """The model's own blocks, one after another, with their attention replaced by the tree's."""

    def __init__(self, adapter: Adapter, tree: Tree) -> None:
        self._adapter, self._tree = adapter, tree
        self._rows = torch.arange(tree.size, device=adapter.device)
        self._positions = torch.as_tensor(tree.position, device=adapter.device)
        attend = TreeAttention(tree)
        self._forwards = [
            (block.attn, adapter.attention_forward(layer, attend, self._positions))
            for layer, block in enumerate(adapter.model.blocks)
        ]
        self._forwards += shortcuts(adapter)

    def advance(self, start: Start, layer: int, taps: Sequence[Tap] = ()) -> Start:
        with (
            _tapped(self._adapter, taps, self._rows),
            replaced("forward", self._forwards),
            fast_products(self._adapter.device),
        ):
            residual, arguments = start.entering or self._adapter.embed(start.tokens, self._positions)
            for each in range(start.layer, layer):
                residual = self._adapter.block(each, residual, arguments)
        return Start(start.tokens, layer, (residual, arguments))

    def _normalised(self, start: Start) -> Residual:
        final = self.advance(start, self._adapter.layers).entering
        assert final is not None
        return self._adapter.normalise(final[0])

    def _unembed_is_hooked(self) -> bool:
        return any(map(is_hooked, self._adapter.model.unembed.modules()))

    def visit(self, start: Start, taps: Sequence[Tap]) -> None:
        with _tapped(self._adapter, taps, self._rows):
            normalised = self._normalised(start)
            if self._unembed_is_hooked():
                self._adapter.unembed(normalised)

    @cached_property
    def _after_last_attention(self) -> set[nn.Module]:
        model, last = self._adapter.model, self._adapter.model.blocks[-1]
        ends = [last, model.unembed, getattr(model, "ln_final", model.unembed)]
        entry = self._adapter.hook_points.get(hook_names.residual_before(self._adapter.layers - 1))
        before = {last, entry, *getattr(last, "attn", last).modules()}
        return {module for end in ends for module in end.modules()} - before

    @contextmanager
    def _last_mlp_at_readers(self) -> Iterator[None]:
        """No density depends on what the last MLP gives the other rows, so they are skipped unless a hook sees them."""
        last = self._adapter.model.blocks[-1]
        mlp, is_watched = getattr(last, "mlp", None), last._forward_hooks or user_hooked(self._after_last_attention)
        if mlp is None or not self._adapter.is_tested or is_watched:
            yield
            return
        readers = self._tree.readers.ravel()

        def spread(module: nn.Module, args: tuple, output: Residual) -> Residual:
            everywhere = output.new_zeros(len(output), self._tree.size, output.shape[-1])
            everywhere[:, readers] = output
            return everywhere

        with intercepted([(mlp, lambda call: call.input[:, readers])]), mlp.register_forward_hook(spread):
            yield

    def run(self, start: Start, taps: Sequence[Tap] = ()) -> Readout:
        with _tapped(self._adapter, taps, self._rows), self._last_mlp_at_readers():
            normalised = self._normalised(start)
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
            with _tapped(self._adapter, taps, torch.as_tensor(rows)):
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
