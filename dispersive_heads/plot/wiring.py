"""Figures of what feeds what, and of the density layer by layer."""

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.errors import InputError, require_result, whole_number
from dispersive_heads.heads.ablate.loss import loss_measure
from dispersive_heads.plot.maps import EFFECT_TITLES
from dispersive_heads.plot.style import (
    GREY,
    PALETTE,
    Units,
    figure,
    interval,
    line,
    log_axis,
    pick,
    shades,
    text,
    whiskers,
)

BLUE, VERMILION, GREEN, PURPLE, ORANGE, _, BLACK = PALETTE
# Each kind of node: its name in the legend, its colour and its symbol.
_NODES = {
    "dispersive": ("dispersive head", VERMILION, "circle"),
    "induction": ("induction head", BLUE, "triangle-up"),
    "other": ("other head", GREEN, "diamond"),
    "mlp": ("MLP", GREY, "square"),
    "embed": (None, BLACK, "square-open"),
    "logits": (None, BLACK, "square-open"),
}
_EDGES = {
    "not confirmed": {"color": "#b5b5b5"},
    "its cut breaks the model": {"color": PURPLE},
    "confirmed by an exact patch": {"color": "#222"},
}
_INPUTS = {"q": ("queries", BLUE), "k": ("keys", ORANGE), "v": ("values", GREEN), "in": ("input", BLUE)}
# In rows: how far above a head's own row each of its inputs arrives, and the radius of an edge's turn.
_ARRIVES = {"q": 1 / 3, "k": 0.0, "v": -1 / 3, "in": 0.0}
_TURN = 0.45
# Three letters, one for each input, must fit above each other in a row.
_ROW_PIXELS = 48
_THINNEST, _THICKEST = 1.0, 5.0
_MOST_LENGTHS = 4


def wiring(traced: xr.Dataset) -> go.Figure:
    """The leading edges of `trace_circuit`, as a graph in which the model runs from the bottom to the top.

    Each node has a row and a column of its own. An edge rises from its sender, and turns right to its receiver; the
    letter at the turn names the input. Its thickness follows its score.
    """
    require_result(traced, "the result of trace_circuit, with its leaders patched", "score", "exact", "confirmed")
    if not traced["exact"].any():
        raise InputError("this result has no edges to draw")
    edges = traced.isel(edge=traced["exact"].values)
    ends = np.r_[edges["sender"].values, edges["receiver"].values]
    nodes = traced[["node_kind", "node_layer"]].isel(node=np.isin(traced["node"], ends))
    place = {name: at for at, name in enumerate(nodes["node"].values)}

    fig = figure(
        f"The circuit's {edges.sizes['edge']} leading edges, of {traced.sizes['edge']:,}",
        height=170 + _ROW_PIXELS * len(place),
    )
    status = np.select([edges["confirmed"], edges["broken"]], [2, 1], 0)
    for index, (name, style) in enumerate(_EDGES.items()):
        for count, at in enumerate(np.flatnonzero(status == index)):
            _draw_edge(fig, edges.isel(edge=at), place, float(abs(edges["score"]).max()), name, style, count == 0)
    _draw_letters(fig, edges, place)
    _draw_nodes(fig, nodes, place)

    layers = [
        "" if name in ("embed", "logits") else str(at)
        for name, at in zip(place, nodes["node_layer"].values, strict=True)
    ]
    fig.update_xaxes(visible=False, range=[-1, 1.12 * len(place) + 0.5])
    fig.update_yaxes(title="layer", tickvals=[*place.values()], ticktext=layers, range=[-0.7, len(place) - 0.3])
    fig.update_yaxes(showgrid=False, ticks="")
    subtitle = "An edge rises from its sender and turns right to its receiver. Thicker edges score higher."
    return fig.update_layout(title_subtitle_text=subtitle, margin_t=90, meta={"keep_height": True})


def _draw_edge(
    fig: go.Figure, edge: xr.Dataset, place: dict[str, int], largest: float, name: str, style: dict, listed: bool
) -> None:
    start, end = place[edge["sender"].item()], place[edge["receiver"].item()]
    height, angle = end + _ARRIVES[edge["input"].item()], np.linspace(0, np.pi / 2, 7)
    x = np.r_[start, start + _TURN * (1 - np.cos(angle)), end - _TURN, end]
    y = np.r_[start, height - _TURN * (1 - np.sin(angle)), height, end]
    width = _THINNEST + (_THICKEST - _THINNEST) * abs(float(edge["score"])) / (largest or 1)
    fig.add_scatter(
        x=x,
        y=y,
        mode="lines",
        line=style | {"width": width},
        name=name,
        legendgroup=name,
        showlegend=listed,
        hoverinfo="text",
        hovertext=f"{text(edge['edge'].item())}: score {float(edge['score']):.3f} nats",
    )


def _draw_letters(fig: go.Figure, edges: xr.Dataset, place: dict[str, int]) -> None:
    into_heads = edges.isel(edge=edges["input"].values != "in")
    letters = into_heads["input"].values.tolist()
    fig.add_scatter(
        x=[place[name] + _TURN for name in into_heads["sender"].values],
        y=[place[name] + _ARRIVES[letter] for name, letter in zip(into_heads["receiver"].values, letters, strict=True)],
        mode="markers+text",
        text=[f"<b>{text(letter)}</b>" for letter in letters],
        textfont_size=12,
        marker={"color": "white", "size": 11},
        showlegend=False,
        hoverinfo="skip",
    )


def _draw_nodes(fig: go.Figure, nodes: xr.Dataset, place: dict[str, int]) -> None:
    kinds = np.where(np.isin(nodes["node_kind"], list(_NODES)), nodes["node_kind"], "other")
    for kind, (label, shade, symbol) in _NODES.items():
        if len(names := nodes["node"].values[kinds == kind]):
            fig.add_scatter(
                x=[place[name] for name in names],
                y=[place[name] for name in names],
                mode="markers+text",
                text=[text(name) for name in names],
                textposition="middle right",
                marker={"color": shade, "symbol": symbol, "size": 15},
                name=label or kind,
                showlegend=label is not None,
                hoverinfo="text",
            )


def paths(patched: xr.Dataset, measure: str | None = None, *, count: int = 15) -> go.Figure:
    """The `count` largest effects of `patch_paths` on a `measure`, by default the loss, with their intervals."""
    require_result(patched, "the result of patch_paths", "effect", "clear", "sender", "input")
    one = pick(patched, measure=measure or loss_measure(patched))
    rows = one[["effect", "effect_low", "effect_high", "clear", "broken", "exact"]]
    rows = rows.expand_dims([name for name in ("sender", "input") if name not in rows.dims])
    rows = rows.stack(path=("sender", "input"))
    size = abs(rows["effect"]).where(rows["exact"]).fillna(-1).where(~rows["broken"], np.inf).values
    order = np.argsort(-size, kind="stable")[: min(whole_number("count", count), (size >= 0).sum())]
    rows = rows.isel(path=order)
    labels = np.array([text(f"{sender} → {name}".removesuffix(" → in")) for sender, name in rows["path"].values])

    title = f"What feeds {text(patched.attrs.get('receiver', 'the receiver'))}, on {patched['effect'].prompts} prompts"
    fig = figure(title, height=190 + 24 * len(labels))
    for name, (label, shade) in _INPUTS.items():
        for is_clear, ending, symbol in ((True, "", "circle"), (False, ", not clear", "circle-open")):
            if (shown := ((rows["input"] == name) & (rows["clear"] == is_clear) & ~rows["broken"]).values).any():
                some = rows.isel(path=shown)
                marker = {"color": shade, "symbol": symbol, "size": 9}
                where = {"x": some["effect"].values, "y": np.flatnonzero(shown), "error_x": whiskers(some, "effect")}
                fig.add_scatter(**where, mode="markers", marker=marker, name=label + ending)
    if len(broken := np.flatnonzero(rows["broken"].values)):
        marker = {"color": BLACK, "symbol": "x", "size": 9}
        fig.add_scatter(x=0 * broken, y=broken, mode="markers", marker=marker, name="breaks the model")
    name = one["measure"].item()
    fig.update_xaxes(title=f"{EFFECT_TITLES.get(name, f'change in {text(name)}')}, with 95% interval")
    fig.update_xaxes(zeroline=True, zerolinecolor=GREY, rangemode="tozero")
    fig.update_yaxes(tickvals=np.arange(len(labels)), ticktext=labels, range=[len(labels) - 0.5, -0.5])
    return fig.update_layout(showlegend=True)


def depth(lens: xr.Dataset, *, prompt: int | None = None, n: int | None = None) -> go.Figure:
    """The result of `layer_lens`: one prompt's density at one `n` after each layer, then the loss and the width.

    By default the density is that of the first prompt, at the longest length.
    """
    require_result(lens, "the result of layer_lens", "pdf", "mean_loss", "mean_width")
    if not {"layer", "prompt", "n"} <= set(lens.dims):
        raise InputError("pass the result of layer_lens whole, and choose with prompt= and n=")
    prompt, n = lens["prompt"].values[0] if prompt is None else prompt, lens["n"].values.max() if n is None else n
    one, units, layers = pick(lens, prompt=prompt, n=n), Units.of(lens), lens["layer"].values
    panels = (f"density of prompt {prompt}, n = {n}", "loss", "fitted width")
    fig = figure(f"The density after each layer, on {lens['mean_loss'].prompts} prompts", panels)

    pdf = one["pdf"].transpose("bin", "layer").values
    fig.add_heatmap(x=layers, y=units.at(one["bin"]), z=(pdf / pdf.max(0)) ** 0.5, colorscale="Blues", row=1, col=1)
    fig.update_traces(
        zmin=0,
        zmax=1,
        showscale=False,
        customdata=pdf,
        hovertemplate="layer %{x}, %{y}: %{customdata:.3f}<extra></extra>",
    )
    line(fig, layers, lens["mean_loss"], "against its own prompt", BLACK, band=interval(lens, "mean_loss"), col=2)
    if lens["mismatched_loss"].notnull().any():
        band = interval(lens, "mismatched_loss")
        line(fig, layers, lens["mismatched_loss"], "against another prompt", VERMILION, band=band, col=2)
    uniform = np.full(len(layers), float(lens["uniform_loss"]))
    line(fig, layers, uniform, "uniform guess", GREY, col=2, mode="lines", line_dash="dash")

    lengths = np.sort(lens["n"].values[lens["n"].values > 0])
    if len(lengths) > _MOST_LENGTHS:
        wanted = np.geomspace(lengths[min(3, len(lengths) - _MOST_LENGTHS)], lengths[-1], _MOST_LENGTHS)
        lengths = np.unique(lengths[abs(lengths[:, None] - wanted).argmin(0)])
    for length, shade in zip(lengths, shades(_MOST_LENGTHS), strict=False):
        at = lens.sel(n=length)
        band = tuple(units.step * each for each in interval(at, "mean_width"))
        line(fig, layers, units.step * at["mean_width"], f"n = {length}", shade, band=band, col=3)
    subtitle = "Darker is likelier, on a square-root scale up to each layer's own peak. Bands are 95% intervals."
    fig.update_layout(title_subtitle_text=subtitle, margin_t=105, height=455).update_xaxes(title="layer")
    fig.update_yaxes(title=units.title, col=1).update_yaxes(title="nats", col=2)
    return fig.update_yaxes(title=units.name, **log_axis(units.step * lens["mean_width"], narrow=True), col=3)
