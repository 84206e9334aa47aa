"""Sentences about a circuit's edges, and about the density by depth. Each stays true when nothing was found."""

import numpy as np
import pandas as pd
import xarray as xr

from dispersive_heads.heads.ablate.loss import loss_measure
from dispersive_heads.stats.wording import counted, stated

WIRING_TERMS = {
    "edge": "what one part of the model gives one input of a later part. It is cut by putting an average in its place.",
    "q, k, v": "a head's three inputs: queries and keys decide where it looks, and values what it reads there.",
    "MLP": "the part of a layer that works on each token by itself.",
    "score": "an edge's estimated part in the rise of the loss when all edges are cut together.",
}
DEPTH_TERMS = {
    "layer lens": "the density that the model would give if it ended after a layer. It misses whatever that layer "
    "holds in a form that the model's last step cannot read.",
}
NAMED_EDGES = 3
_NO_EDGES = "Attention is not shown to help this model with the task, so there are no edges to trace."
_INPUTS = {"q": "queries", "k": "keys", "v": "values"}


def _node(name: str) -> str:
    ends = {"embed": "the embedding", "logits": "the logits"}
    return ends.get(name) or (f"MLP {name[3:]}" if name.startswith("mlp") else f"head {name}")


def _edge(edge: xr.Dataset) -> str:
    sender, receiver, name = (edge[each].item() for each in ("sender", "receiver", "input"))
    return f"from {_node(sender)} to {f'the {_INPUTS[name]} of ' if name in _INPUTS else ''}{_node(receiver)}"


def _confirmed(wiring: xr.Dataset) -> list[xr.Dataset]:
    """The largest first."""
    edges = wiring.isel(edge=wiring["confirmed"].values).sel(measure=loss_measure(wiring)).sortby("rank")
    return [edges.isel(edge=at) for at in range(edges.sizes["edge"])]


def about_wiring(wiring: xr.Dataset) -> str:
    if not wiring["does_task"]:
        return _NO_EDGES
    text = (
        f"With every head outside the circuit mean-ablated, {counted(wiring.sizes['edge'], 'edge')} join its heads, "
        f"the MLPs, the embedding and the logits. Scores on {wiring.scoring_prompts} prompts chose "
        f"{int(wiring['chosen'].sum()):,} of them. On {wiring.judging_prompts} new prompts those alone keep "
        f"{stated(wiring, 'kept', '.0%')} of the gain, where all of them keep {stated(wiring, 'circuit_kept', '.0%')} "
        f"and as many random edges into the same inputs keep {stated(wiring, 'random_kept', '.0%')}."
    )
    confirmed = _confirmed(wiring)
    text += (
        f" Of {counted(int(wiring['exact'].sum()), 'leading edge')}, each cut by itself on the new prompts, "
        f"{len(confirmed) or 'none'} {'raises' if len(confirmed) < 2 else 'raise'} the circuit's loss after "
        "false-discovery control."
    )
    if confirmed:
        named = [f"{_edge(edge)}, {stated(edge, 'effect', '.3f')}" for edge in confirmed[:NAMED_EDGES]]
        text += f" The largest, in nats: {'; '.join(named)}."
    if broken := [_edge(wiring.isel(edge=at)) for at in np.flatnonzero(wiring["broken"].values)]:
        text += f" The model breaks, and so no effect is given, without the edge {', or that '.join(broken)}."
    return text


def conclude_wiring(wiring: xr.Dataset) -> str:
    if not wiring["does_task"]:
        return _NO_EDGES
    chosen = f"{int(wiring['chosen'].sum()):,} of the circuit's {counted(wiring.sizes['edge'], 'edge')}"
    text = f"The chosen {chosen} are not shown to do better than random ones."
    if wiring["beats_random"]:
        text = f"On their own, {chosen} keep {float(wiring['kept']):.0%} of the gain, and more than random ones do."
    into_heads = [edge for edge in _confirmed(wiring) if edge["input"].item() in _INPUTS]
    if not into_heads:
        return f"{text} No single edge into a head was confirmed."
    return f"{text} The largest confirmed edge into a head is that {_edge(into_heads[0])}."


def edge_table(wiring: xr.Dataset) -> pd.DataFrame:
    """The edges that were patched exactly, by score. `effect` is that on the loss."""
    columns = ["sender", "receiver", "input", "score", "effect", "effect_low", "effect_high", "confirmed", "broken"]
    if not wiring["does_task"]:
        return pd.DataFrame(columns=columns)
    leaders = wiring.isel(edge=wiring["exact"].values).sel(measure=loss_measure(wiring))
    rows = pd.DataFrame({name: leaders[name].values for name in columns})
    return rows.sort_values("score", ascending=False, ignore_index=True)


def _first(depth: xr.Dataset, verdict: str) -> int | None:
    return next(iter(depth["layer"].values[depth[verdict].values].tolist()), None)


def about_depth(depth: xr.Dataset) -> str:
    last, informed, formed = int(depth["layer"][-1]), _first(depth, "informed"), _first(depth, "formed")
    text = (
        f"On {counted(depth['mean_loss'].prompts, 'prompt')}, the loss read off after the last layer, {last}, is "
        f"{stated(depth.sel(layer=last), 'mean_loss')} nats, against {float(depth['uniform_loss']):.2f} for a uniform "
        "guess."
    )
    if informed is not None:
        text += (
            f" From layer {informed} on, each density fits its own prompt clearly better than another prompt, there by "
            f"{stated(depth.sel(layer=informed), 'advantage')} nats."
        )
    if formed is None:
        return f"{text} The last loss is not clearly below that guess, so no layer is shown to form a density."
    if last == 0:
        return text
    at = depth.sel(layer=min(formed, last - 1))
    where = f"The loss stays clearly below that guess from layer {formed} on, where it"
    return (
        f"{text} {where if formed < last else 'One layer before the last, the loss'} is {stated(at, 'mean_loss')} and "
        f"the fitted width is {stated(at, 'width_ratio')} times the last layer's."
    )


def conclude_depth(depth: xr.Dataset) -> str:
    last = int(depth["layer"][-1])
    informed, formed, settled = (_first(depth, name) for name in ("informed", "formed", "width_settled"))

    def since(layer: int) -> str:
        return "only after the last layer" if layer == last else f"from layer {layer} on"

    if formed is None:
        return "Read off layer by layer, the density is not shown to end better than a uniform guess."
    follows = "" if informed is None else f"follows its prompt {since(informed)}, and it "
    text = f"Read off after each of layers 0 to {last}, the density {follows}beats a uniform guess {since(formed)}."
    if settled is None or settled == last:
        return text
    return f"{text} Its width stays within {float(depth['settled_factor']):g} times the final one {since(settled)}."
