"""Draw one value per head as a layer-by-head grid, with marks on some of the heads."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from plotly import colors

Marks = dict[str, xr.DataArray]

MOST_LAYER_TICKS, MOST_HEAD_TICKS = 12, 16

_SYMBOLS = {
    "interval excludes 0": "circle",
    "significant": "circle",
    "in the circuit": "square-open",
    "dispersive": "circle",
    "induction": "triangle-up",
    "dispersive, not settled": "circle",
    "induction, not settled": "triangle-up",
    "clear slope": "diamond",
    "broken": "x",
    "ablated exactly": "square-open",
}


def _square_size(values: xr.DataArray) -> float:
    return min(28, 600 / values.sizes["head"])


def grid_height(values: xr.DataArray) -> int:
    return int(190 + _square_size(values) * values.sizes["head"])


def draw_grid(fig: go.Figure, values: xr.DataArray, marks: Marks, *, signed: bool, col: int | None = None) -> None:
    """Fill the figure, or its panel `col`. A mark with no symbol of its own is a dot."""
    values = values.transpose("head", "layer").astype(float)
    where: dict[str, Any] = {} if col is None else {"row": 1, "col": col}
    left, right = (0, 1) if col is None else fig.get_subplot(1, col).xaxis.domain
    limit = float(abs(values).where(np.isfinite(values)).max().fillna(0)) or 1.0
    fig.add_heatmap(
        x=values["layer"].values,
        y=values["head"].values,
        z=values.values,
        zmin=-limit if signed else 0,
        zmax=limit,
        # Without the darkest shades, on which the black marks would vanish.
        colorscale=colors.diverging.RdBu_r[1:-1] if signed else colors.sequential.Reds[:-2],
        xgap=1,
        ygap=1,
        colorbar={"thickness": 12, "ypad": 0, "nticks": 6} | ({} if col is None else {"x": right}),
        hovertemplate="head %{x}.%{y}: %{z:.4g}<extra></extra>",
        **where,
    )
    size = min(_square_size(values), 800 * (right - left) / values.sizes["layer"])
    for name, mask in marks.items():
        head, layer = np.nonzero(mask.transpose("head", "layer").values)
        symbol = _SYMBOLS.get(name, "circle")
        outlined = symbol.endswith("open")
        marker = {"symbol": symbol, "size": size * (0.8 if outlined else 0.42), "color": "black"}
        marker["line"] = {"width": 1.5} if outlined else {"width": 0.5, "color": "white"}
        if name.endswith("not settled"):
            marker |= {"color": "white", "line": {"width": 1, "color": "black"}}
        at = {"x": values["layer"].values[layer], "y": values["head"].values[head]}
        fig.add_scatter(**at, mode="markers", marker=marker, name=name, hoverinfo="skip", showlegend=True, **where)
    axes = (fig.update_xaxes, "layer", MOST_LAYER_TICKS), (fig.update_yaxes, "head", MOST_HEAD_TICKS)
    for update, name, most in axes:
        labels = values[name].values
        update(
            title=name,
            showgrid=False,
            dtick=next((step for step in (1, 2, 5, 10) if len(labels) <= most * step), 20),
            minor={"dtick": 1, "ticks": "outside", "ticklen": 2},
            tickangle=0,
            range=[labels.min() - 0.5, labels.max() + 0.5],
            **where,
        )
    fig.layout.meta = {"grid": values.shape[::-1], "cell": _square_size(values), "marked_cell": size}
    fig.update_layout(
        legend={"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0}, plot_bgcolor="#ddd", margin_t=90
    )
