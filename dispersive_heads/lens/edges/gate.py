"""The gate on edges: `stream + strength * (replacement - output)`, for one sender and in one receiver's input alone.

An MLP's norm is called again on its own stream. A head's whole block is: once for each patched input, as far as that
input, and the last time on to `z`. Only that head's `z` goes into the real run, so heads that share its keys and
values, or a norm, are left as they were.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.lens import hook_names
from dispersive_heads.lens.ablation import Ablation
from dispersive_heads.lens.edges.graph import ONLY_INPUT, Graph
from dispersive_heads.lens.edges.survey import HEAD_INPUTS
from dispersive_heads.lens.engine.hooks import Call
from dispersive_heads.lens.engine.taps import AtRows, Tap
from dispersive_heads.lens.gate import Gate, Strengths, rows_with
from dispersive_heads.lens.models.adapter import PerHead, Residual, Stop
from dispersive_heads.lens.probe import Probe
from dispersive_heads.lens.replacements import replacement_for
from dispersive_heads.lens.sites import Site, Sites

Rows = Int[Tensor, "row"]
Port = tuple[Site, str]
"""One input of one receiver."""
Incoming = list[tuple[Site, Float[Tensor, "#cell #prompt 1 1"]]]
"""The senders of a port's open edges, each with its strength."""


@dataclass
class _Written:
    """What was seen at one sender's hook point."""

    output: Float[Tensor, "cell prompt row ..."]
    replacement: Float[Tensor, "..."]
    """Broadcasts against the output."""
    acts: Float[Tensor, "row 1"] | None


@dataclass(frozen=True, eq=False)
class EdgeGate(Gate):
    """Its sites are `Edge`s. One run at a time: a restart reads what the last `passing` saw."""

    graph: Graph = field(kw_only=True)
    _passed: dict[str, _Written] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def along(cls, probe: Probe, graph: Graph, edges: Sites, ablation: Ablation) -> "EdgeGate":
        """With the ablation's method, donors and roles. The roles are those of the tokens at which senders write."""
        replacement = replacement_for(probe, ablation, [sender.hook for edge in edges.flat for sender in edge.senders])
        return cls(edges, replacement, probe.adapter.heads, rows_with(probe, ablation.roles), graph=graph)

    @cached_property
    def _pairs(self) -> list[list[tuple[Site, Port]]]:
        """For each site, the single edges that it stands for."""
        feeds = self.graph.feeds
        return [
            [(sender, (to, edge.input)) for to in edge.receivers for sender in edge.senders if feeds(sender, to)]
            for edge in self.sites.flat
        ]

    def passing(self, prompts: slice, layers: range) -> list[Tap]:
        senders = [sender for edge in self.sites.flat for sender in edge.senders if sender.layer in layers]
        return super().passing(prompts, layers) + _Run(self, prompts, {}, self._passed).recording(senders)

    def taps(self, prompts: slice, strengths: Strengths | None = None, layers: range | None = None) -> list[Tap]:
        if strengths is None:
            strengths = torch.full((1, 1, *self.sites.shape), self.strength)
        by_site = strengths.flatten(2).to(self.graph.adapter.device, torch.float32)
        is_open = (by_site.any(dim=(0, 1)) | by_site.requires_grad).tolist()
        columns, ports = by_site[..., None, None].unbind(2), defaultdict(list)
        for index in np.flatnonzero(is_open):
            for sender, port in self._pairs[index]:
                ports[port].append((sender, columns[index]))

        first = 0 if layers is None else layers.start
        run = _Run(self, prompts, dict(ports), dict(self._passed) if first else {})
        senders = [sender for incoming in ports.values() for sender, _ in incoming if sender.layer >= first]
        background = [] if self.background is None else self.background.taps(prompts, layers=layers)
        return background + run.taps(senders)


@dataclass
class _Detour:
    """A second call of a block."""

    stream: Residual
    given: dict[str, PerHead]
    """Put in place of its own activations, by hook point."""
    goal: str
    found: PerHead | None = None


class _Run:
    """The taps of one run, and what they hand to one another."""

    def __init__(
        self, gate: EdgeGate, prompts: slice, ports: dict[Port, Incoming], written: dict[str, _Written]
    ) -> None:
        self._gate, self._graph, self._ports, self._written = gate, gate.graph, ports, written
        self._prompts, self._count = prompts, prompts.stop - prompts.start
        self._shares: dict[str, dict[Site, Tensor]] = defaultdict(dict)
        self._detour: _Detour | None = None
        # Of the block that is running.
        self._calls: dict[str, Call] = {}
        self._own: dict[str, Tensor] = {}

    def taps(self, senders: Iterable[Site]) -> list[Tap]:
        receivers = list(dict.fromkeys(receiver for receiver, _ in self._ports))
        taps: list[Tap] = []
        for layer in sorted({each.layer for each in receivers if each.kind == "head"}):
            taps += self._head_taps(layer, [each for each in receivers if (each.kind, each.layer) == ("head", layer)])
        for receiver in receivers:
            if receiver.kind == "mlp":
                taps += self._mlp_taps(receiver)
            elif receiver.kind == "logits":
                taps.append(
                    (receiver.hook, lambda stream, rows: self._patched(stream, (self._graph.logits, ONLY_INPUT)))
                )
        # Last, so that a head that is both receiver and sender is seen as patched.
        return taps + self.recording(senders)

    def recording(self, senders: Iterable[Site]) -> list[Tap]:
        hooks, replacement = dict.fromkeys(sender.hook for sender in senders), self._gate.replacement
        return [(hook, partial(self._record, hook, replacement.at(hook, self._prompts))) for hook in hooks]

    def _record(self, hook: str, replacement: AtRows, output: Float[Tensor, "batch row ..."], rows: Rows) -> None:
        if self._detour is None:
            acts_at = self._gate.acts_at
            acts = None if acts_at is None else acts_at.to(rows.device)[rows, None]
            # A copy, since a later hook or the block itself may write into it.
            by_cell = output.unflatten(0, (-1, self._count)).clone()
            self._written[hook] = _Written(by_cell, replacement(rows).to(output.device), acts)
            self._shares.pop(hook, None)

    def _share(self, sender: Site) -> Float[Tensor, "#cell prompt row d_model"]:
        """The change in the stream when the sender's output is replaced."""
        known, shares = self._shares[sender.hook], self._graph.shares
        if sender not in known:
            written = self._written[sender.hook]
            output, replacement = written.output, written.replacement.expand_as(written.output)
            if sender.head is not None:
                output, replacement = output[..., sender.head, :], replacement[..., sender.head, :]
            change = replacement - output.to(torch.promote_types(output.dtype, torch.float32))
            if written.acts is not None:
                change = change * written.acts
            if sender.head is not None:
                change = shares.of_head(sender.layer, sender.head, change, written.output)
            known[sender] = shares.of_mlp(sender.layer, change) if sender.kind == "mlp" else change
        return known[sender]

    def _patched(self, stream: Residual, port: Port) -> Residual:
        total = stream.to(torch.promote_types(stream.dtype, torch.float32))
        for sender, strength in self._ports[port]:
            share = self._share(sender).to(total)
            total = torch.addcmul(total.reshape(-1, *share.shape[1:]), strength.to(total), share)
        return total.reshape(stream.shape).to(stream.dtype)

    def _keep_call(self, key: str) -> Callable:
        def keep(call: Call, rows: Rows) -> None:
            if self._detour is None:
                self._calls[key] = call

        return keep

    def _mlp_taps(self, receiver: Site) -> list[Tap]:
        reading, port = self._graph.mlp_inputs[receiver.layer], (receiver, ONLY_INPUT)

        def patched_input(call: Call, rows: Rows) -> Residual | None:
            if self._detour is not None:
                return None
            if reading.norm is None:
                return self._patched(call.input, port)
            norm = self._calls.pop("norm")
            return norm.again(self._patched(norm.input, port)).to(call.input)

        before: list[Tap] = [] if reading.norm is None else [(reading.norm, self._keep_call("norm"))]
        return [*before, (reading.mlp, patched_input)]

    def _head_taps(self, layer: int, receivers: list[Site]) -> list[Tap]:
        entering, output = hook_names.residual_before(layer), hook_names.head_outputs(layer)

        def on_the_way(hook: str, value: Tensor, rows: Rows) -> Tensor | None:
            if self._detour is None:
                self._own[hook] = value
                return None
            if hook == self._detour.goal:
                self._detour.found = value
                raise Stop
            # The stream goes in here, after a user's hooks, since it already holds what they did.
            return self._detour.stream if hook == entering else self._detour.given.get(hook)

        def with_patched_heads(z: PerHead, rows: Rows) -> PerHead:
            if self._detour is not None:
                on_the_way(output, z, rows)
            z = z.clone()
            for receiver in receivers:
                z[:, :, receiver.head] = self._output_of(receiver)[:, :, receiver.head]
            self._own.clear()
            return z

        hooks = [entering, *(hook_of(layer) for hook_of in HEAD_INPUTS.values())]
        block = self._graph.adapter.model.blocks[layer]
        return [
            (block, self._keep_call("block")),
            *((hook, partial(on_the_way, hook)) for hook in hooks),
            (output, with_patched_heads),
        ]

    def _output_of(self, receiver: Site) -> PerHead:
        """The layer's `z`, had all its heads read what this one reads."""
        hooks = {name: hook_of(receiver.layer) for name, hook_of in HEAD_INPUTS.items()}
        given = {hook: self._own[hook] for hook in hooks.values()}
        *earlier, last = [name for name in hooks if (receiver, name) in self._ports]
        for name in earlier:
            given[hooks[name]] = self._again((receiver, name), {}, hooks[name])
        del given[hooks[last]]
        return self._again((receiver, last), given, receiver.hook)

    def _again(self, port: Port, given: dict[str, PerHead], goal: str) -> PerHead:
        own = self._own[hook_names.residual_before(port[0].layer)]
        detour = self._detour = _Detour(self._patched(own, port), given, goal)
        try:
            with suppress(Stop):
                self._calls["block"].again(own.clone())
        finally:
            self._detour = None
        assert detour.found is not None
        return detour.found
