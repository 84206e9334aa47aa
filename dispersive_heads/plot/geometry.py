"""Figures of InPCA embeddings."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.density.inpca import CURVE_POINTS
from dispersive_heads.errors import InputError, require_result
from dispersive_heads.plot.style import GREY, colour, figure, text

_TITLES = {
    "hellinger": "InPCA, Hellinger distance",
    "bhattacharyya": "InPCA, Bhattacharyya distance",
    "symmetric_kl": "InPCA, symmetrised KL",
    "euclidean": "Plain PCA",
}
# Open shapes, so that a trajectory shows through an exact imitation of it.
_META_SYMBOLS = ("circle-open", "square-open", "diamond-open", "x")
_GUIDE_NAMES = {
    "ignorance": "ignorance: the uniform density",
    "truth": "truth",
    "geodesic": "geodesic: the shortest path",
    "gaussians": "Gaussians, from wide to narrow",
}
_GUIDE_STYLES: dict[str, dict[str, Any]] = {
    "ignorance": {"mode": "markers", "marker": {"color": GREY, "symbol": "square", "size": 11}},
    "truth": {"mode": "markers", "marker": {"color": "black", "symbol": "diamond-open", "size": 18, "line_width": 2}},
    "geodesic": {"mode": "lines", "line": {"color": GREY, "dash": "dash"}},
    "gaussians": {"mode": "lines", "line": {"color": "#bbb", "width": 3}},
}


def inpca(embedding: xr.Dataset, dimensions: int = 2) -> go.Figure:
    """The leading two or three components of `inpca` or `meta_inpca`. A trajectory's large dot is its end."""
    require_result(embedding, "the result of inpca or meta_inpca", "position", "explained", "imaginary", "source")
    if dimensions not in (2, 3):
        raise InputError(f"dimensions must be 2 or 3, not {dimensions!r}")
    if not {"point", "component"} <= set(embedding.dims):
        raise InputError("this embedding has been cut to one point or component, or averaged; pass it whole")
    leading = embedding.reindex(
        component=range(dimensions), fill_value={"position": 0, "explained": 0, "imaginary": False}
    )
    is_meta, axes = "n" not in embedding.coords, "xyz"[:dimensions]
    title = "Meta-InPCA of whole trajectories" if is_meta else _TITLES.get(embedding.attrs.get("distance", ""), "InPCA")
    fig = figure(f"{title}: {float(leading['explained'].sum()):.0%} of the variance", height=560)
    add, shrink = (fig.add_scatter, 1.0) if dimensions == 2 else (fig.add_scatter3d, 0.5)

    sources, guides = (
        leading["source"].values,
        np.zeros(leading.sizes["point"], bool) if is_meta else leading["guide"].values,
    )
    prompts = np.zeros(len(sources)) if is_meta else leading["prompt"].values
    drawn: list[tuple] = []
    ends: list[dict[str, Any]] = []
    for guide, source, prompt in dict.fromkeys(zip(guides, sources, prompts, strict=True)):
        points = leading.isel(point=(guides == guide) & (sources == source) & (prompts == prompt))
        first = (guide, source) not in drawn
        drawn += [(guide, source)] * first
        index = drawn.index((guide, source))
        if guide:
            style: dict[str, Any] = _GUIDE_STYLES[source] | {"hoverinfo": "name"}
            if "marker" in style:
                style["marker"] = style["marker"] | {"size": style["marker"]["size"] * shrink}
            elif dimensions == 2:
                style["zorder"] = -1
        elif is_meta:
            symbol = _META_SYMBOLS[index % len(_META_SYMBOLS)]
            style = {
                "mode": "markers",
                "marker": {"color": colour(index), "size": 14 * shrink, "symbol": symbol, "line_width": 2},
                "hoverinfo": "name",
            }
        else:
            points = points.sortby("n")
            dot = {"size": 13 * shrink, "color": colour(index), "line": {"color": "black", "width": 1.5}}
            end = dict(zip(axes, points["position"].values[-1:].T, strict=True))
            label = f"{text(source)} at n = {int(points['n'][-1])}"
            ends.append(end | {"marker": dot, "name": label, "legendgroup": str(index)})
            style = {
                "mode": "lines+markers",
                "line": {"color": colour(index), "width": 1},
                "marker": {"size": 4 * shrink, "line_width": 0},
                "opacity": 0.45,
                "hovertext": [f"prompt {text(prompt)}, n = {n}" for n in points["n"].values],
                "hoverinfo": "text+name",
            }
        position = dict(zip(axes, points["position"].values.T, strict=True))
        name = _GUIDE_NAMES[source] if guide else text(source)
        add(**position, **style, name=name, legendgroup=str(index), showlegend=first)
    for end in reversed(ends):  # over every path, and the first trajectory's on top
        add(**end, mode="markers", hovertemplate=f"{end['name']}<extra></extra>", showlegend=False)

    layout: dict[str, dict[str, Any]] = {}
    for axis, component in zip(axes, range(dimensions), strict=True):
        imaginary, share = bool(leading["imaginary"][component]), float(leading["explained"][component])
        label = f"component {component + 1} ({share:.1%}{', imaginary' if imaginary else ''})"
        layout[f"{axis}axis"] = {"title": {"text": label, "font": {"color": colour(1) if imaginary else "#222"}}}
        layout[f"{axis}axis"] |= {"nticks": 5} if dimensions == 3 else {"range": _in_view(leading, component)}
    if dimensions == 3:
        return fig.update_layout(
            scene=layout | {"aspectmode": "cube", "camera": {"eye": {"x": 1.6, "y": 1.6, "z": 0.9}}}, margin_b=10
        )
    return fig.update_layout(layout, yaxis_scaleanchor="x")


def _in_view(embedding: xr.Dataset, component: int) -> list[float]:
    """The Gaussians run on far past a wide truth, and would leave the trajectories a corner of the figure."""
    position, source = embedding["position"].values, embedding["source"].values
    shown = np.ones(len(source), bool)
    if "guide" in embedding.coords:
        for truth in np.flatnonzero(embedding["guide"].values & (source == "truth")):
            curve = truth + np.flatnonzero(source[truth:] == "gaussians")[:CURVE_POINTS]
            if len(curve):
                shown[curve[np.linalg.norm(position[curve] - position[truth], axis=1).argmin() + 2 :]] = False
    low, high = position[shown, component].min(), position[shown, component].max()
    return [low - 0.08 * (high - low), high + 0.08 * (high - low)]
