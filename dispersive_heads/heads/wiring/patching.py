"""Path patching: the exact effect of what each earlier part of the model gives one input of a later one."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from dispersive_heads.density.samples import Lengths, Samples
from dispersive_heads.errors import InputError, one_of, whole_number
from dispersive_heads.format import Format
from dispersive_heads.heads.ablate.each import Job, effects_of_each
from dispersive_heads.heads.ablate.effects import Metric, named_metrics
from dispersive_heads.lens import (
    Ablation,
    Edge,
    EdgeGate,
    Graph,
    Intervention,
    Site,
    gate_for,
    head_pairs,
    open_probe,
    settings_of,
)
from dispersive_heads.provenance import recorded
from dispersive_heads.task import Task, chosen_format

Node = str | tuple[int, int]
Nodes = Node | Iterable[Node] | xr.DataArray


def patch_paths(
    model: Any,
    samples: Samples,
    *,
    receiver: Nodes,
    senders: Nodes | Mapping[str, Nodes] | None = None,
    inputs: str | Iterable[str] | None = None,
    lengths: Lengths | None = None,
    method: str = "mean",
    donors: Samples | None = None,
    roles: Iterable[str] | None = None,
    ablate: Intervention | None = None,
    screen: int | None = None,
    metric: Metric | Mapping[str, Metric] | None = None,
    truth: ArrayLike | None = None,
    digits: int | None = None,
    format: Format | None = None,
    seed: int = 0,
    folder: str | os.PathLike | None = None,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """What feeds a head, an MLP or the logits: the exact effect of each earlier part on each of its inputs.

    A path patch replaces a sender's output in the residual stream that one input of the receiver reads, before that
    input's norm, and nowhere else. Everything after the receiver runs as usual. With grouped KV heads, only the
    receiver's own copy of k or v changes. Under a norm after attention, the sender's share is taken with that norm's
    scale held.

    The path is the direct one. What a sender gives the receiver by way of an MLP in between counts for that MLP.
    Senders that cover for each other can all have small effects; patch them as a group to see what they do together.

    Args:
        receiver: A head such as `"10.2"`, an MLP such as `"mlp7"`, or `"logits"`. Several heads, or several MLPs, are
            patched together, each from the senders that come before it.
        senders: Heads, MLPs and `"embed"`, which includes any learned positions; by default all that come before the
            receiver. Groups by name, such as `{"early MLPs": ["mlp0", "mlp1"]}`, are each patched as one.
        inputs: Of a head's `"q"`, `"k"` and `"v"`; by default all three. An MLP and the logits have one, `"in"`.
        roles: Replace the senders' outputs only at tokens with these roles, as in `token_table`.
        screen: Estimate every path's change in loss from one gradient, and patch only this many of the largest.
        method, donors, seed: As in `Ablation`.
        lengths, ablate, metric, folder: As in `sweep`.
        model, samples, truth, digits, format, memory_gb, progress: As in `extract`.

    Returns:
        All that `sweep` returns, with `sender` and `input` in place of `layer` and `head`: `effect[sender, input,
        measure]` with its interval, the `rank` of each path that clearly raises the loss, and `pdf[sender, input,
        prompt, n, bin]`. The attribute `receiver` names the receiver.

    Raises:
        InputError: As `sweep`; if a sender does not come before the receiver; if the model lacks a part; or if its
            residual stream is not a sum of what the parts write.
    """
    format = chosen_format(format, samples, ablate)
    task = Task.given(samples, lengths=lengths, truth=truth, digits=digits, format=format, seed=seed)
    metrics, ablation = named_metrics(metric), Ablation((), method, donors=donors, roles=roles, seed=seed)
    screened = 0 if screen is None else whole_number("screen", screen)
    with open_probe(model, task.at_usual_lengths(scored=True), memory_gb=memory_gb) as probe:
        graph = Graph(probe.adapter)
        receivers = _nodes(graph, "receiver", receiver)
        chosen_inputs, groups = _inputs(graph, receivers, inputs), _senders(graph, receivers, senders)
        # Input by input, since a batch that patches one input needs only one more call of the receiver's block.
        edges = np.array([Edge(group, receivers, name) for name in chosen_inputs for group in groups.values()])
        gate = EdgeGate.along(probe, graph, edges, ablation).under(gate_for(probe, ablate))

        settings = {name: ablation.settings[name] for name in ("method", "roles", "seed")}
        settings |= {"receiver": _names(receivers), "inputs": chosen_inputs}
        settings |= {"senders": [[label, _names(group)] for label, group in groups.items()]}
        settings |= {"lengths": probe.tree.lengths.tolist(), "screen": screened, "ablate": settings_of(ablate)}
        job = None if folder is None else Job(folder, {"command": "patch_paths"} | settings)
        labels: dict[str, ArrayLike] = {"input": chosen_inputs, "sender": list(groups)}
        asked = np.ones((len(chosen_inputs), len(groups)), dtype=bool)
        result = effects_of_each(
            probe, gate, asked, metrics, labels=labels, screened=screened, job=job, progress=progress
        )
    result = result.transpose("sender", "input", ...)
    return recorded(result, probe.provenance, **settings).assign_attrs(receiver=", ".join(_names(receivers)))


def _names(nodes: Iterable[Site]) -> list[str]:
    return [node.name for node in nodes]


def _nodes(graph: Graph, what: str, given: Any) -> tuple[Site, ...]:
    if isinstance(given, xr.DataArray) and given.dtype == bool:
        given = list(head_pairs(given))
    given = given.tolist() if isinstance(given, np.ndarray) else given
    given = given.values.tolist() if isinstance(given, xr.DataArray) else given
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(listed) == 2 and all(isinstance(each, int | np.integer) for each in listed):
        listed = [listed]
    if not listed:
        raise InputError(f"{what} is empty")
    return tuple(dict.fromkeys(map(graph.node, listed)))


def _inputs(graph: Graph, receivers: tuple[Site, ...], asked: str | Iterable[str] | None) -> list[str]:
    if graph.embed in receivers:
        raise InputError("embed cannot be a receiver: nothing comes before it")
    present, *others = {graph.inputs(receiver) for receiver in receivers}
    if others:
        raise InputError("heads have other inputs than MLPs and the logits, so they cannot be receivers together")
    if asked is None:
        return list(present)
    listed = list(asked) if isinstance(asked, Iterable) and not isinstance(asked, str) else [asked]
    if not listed:
        raise InputError("inputs is empty")
    return list(dict.fromkeys(one_of("an input", name, present) for name in listed))


def _senders(graph: Graph, receivers: tuple[Site, ...], asked: Any) -> dict[str, tuple[Site, ...]]:
    """Each label, and the senders that it stands for."""
    earlier = [node for node in graph.nodes if any(graph.feeds(node, receiver) for receiver in receivers)]
    if isinstance(asked, Mapping):
        if not asked or not all(isinstance(label, str) and label for label in asked):
            raise InputError("groups of senders need names, such as {'early MLPs': ['mlp0', 'mlp1']}")
        groups = {label: _nodes(graph, f"the group {label!r}", group) for label, group in asked.items()}
    else:
        groups = {node.name: (node,) for node in (earlier if asked is None else _nodes(graph, "senders", asked))}
    for sender in (sender for group in groups.values() for sender in group):
        if sender not in earlier:
            raise InputError(
                f"the receiver {', '.join(_names(receivers))} does not come after the sender {sender.name}, "
                "so it cannot read what that writes"
            )
    return groups
