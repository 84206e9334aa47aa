"""The parts of a model as nodes, and the edges between them."""

import re
from dataclasses import dataclass
from typing import Any

from dispersive_heads.errors import InputError
from dispersive_heads.lens.ablation import head_mask, head_pairs
from dispersive_heads.lens.edges.survey import HEAD_INPUTS, mlp_inputs, separable_layers
from dispersive_heads.lens.models.adapter import Adapter
from dispersive_heads.lens.shares import Shares
from dispersive_heads.lens.sites import Site

ONLY_INPUT = "in"
"""Of an MLP, and of the logits."""


@dataclass(frozen=True)
class Edge:
    """A site for an `EdgeGate`: what some senders add to the stream that one input of some receivers reads.

    With several of either, it stands for every pair whose sender comes before its receiver.
    """

    senders: tuple[Site, ...]
    receivers: tuple[Site, ...]
    input: str

    @property
    def layer(self) -> int:
        """The first that a patch changes."""
        return min(receiver.layer for receiver in self.receivers)


class Graph:
    """Made by a few short forwards, so not from inside a hook.

    Raises:
        InputError: If the residual stream is not a sum of what the blocks add to it.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self.shares = adapter, Shares(adapter)
        self.mlp_inputs, self._separable = mlp_inputs(adapter), separable_layers(adapter)
        self.embed, self.logits = Site("embed", 0), Site("logits", adapter.layers - 1)
        self.nodes = [self.embed]
        """In the order in which they are computed."""
        for layer in range(adapter.layers):
            if layer in adapter.attention_layers:
                self.nodes += [Site("head", layer, head) for head in range(adapter.heads)]
            if layer in self.mlp_inputs:
                self.nodes.append(Site("mlp", layer))
        self.nodes.append(self.logits)

    def node(self, name: Any) -> Site:
        """From a name such as `"4.10"`, `"mlp0"`, `"embed"` or `"logits"`, or from a `(layer, head)` pair."""
        if isinstance(name, str) and name in ("embed", "logits"):
            return self.embed if name == "embed" else self.logits
        if isinstance(name, str) and (mlp := re.fullmatch(r"mlp(\d+)", name)):
            site = Site("mlp", int(mlp[1]))
        else:
            try:
                (pair,) = head_pairs([name])
            except InputError:
                raise InputError(f"expected a name such as '4.10', 'mlp0', 'embed' or 'logits', not {name!r}") from None
            head_mask([pair], self.adapter.layers, self.adapter.heads)
            site = Site("head", *pair)
        if site.layer >= self.adapter.layers:
            raise InputError(f"{site.name} does not exist: the model has layers 0..{self.adapter.layers - 1}")
        if site not in self.nodes:
            lacks = "attention heads" if site.kind == "head" else "MLP that reads the residual stream"
            raise InputError(f"{site.name} does not exist: layer {site.layer} has no {lacks}")
        return site

    def inputs(self, receiver: Site) -> tuple[str, ...]:
        if receiver.kind != "head":
            return (ONLY_INPUT,)
        if receiver.layer not in self._separable:
            raise InputError(
                f"the inputs of head {receiver.name} cannot be patched apart: "
                "its output does not follow from its hook_q, hook_k and hook_v alone"
            )
        return tuple(HEAD_INPUTS)

    def feeds(self, sender: Site, receiver: Site) -> bool:
        """Whether the receiver reads the stream after the sender has written to it."""
        if sender.kind == "logits" or receiver.kind == "embed":
            return False
        if sender.kind == "embed" or receiver.kind == "logits" or sender.layer < receiver.layer:
            return True
        in_one_block = (sender.kind, receiver.kind, sender.layer) == ("head", "mlp", receiver.layer)
        return in_one_block and self.mlp_inputs[receiver.layer].after_attention
