"""Layer-by-head maps."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr
from plotly import colors

from dispersive_heads.errors import InputError
from dispersive_heads.plot.style import figure, pick, text

EFFECT_TITLES = {
    "cross_entropy": "change in cross-entropy (nats)",
    "next_sample_loss": "change in next-sample loss (nats)",
    "hellinger": "shift of the density (Hellinger distance)",
    "width": "change in fitted width (bins)",
    "kernel_shape": "change in fitted shape",
}
_SYMBOLS = {
    "interval excludes 0": "circle",
    "significant": "circle",
    "in the circuit": "square-open",
    "dispersive": "circle",
    "induction": "triangle-up",
    "broken": "x",
    "ablated exactly": "square-open",
}
_KINDS = "a sweep, the result of find_heads, head_kernels or correlate, or a DataArray over layer and head"
Marks = dict[str, xr.DataArray]


def head_map(result: xr.Dataset | xr.DataArray, variable: str | None = None, **selection: Any) -> go.Figure:
    """One value per head, centred on zero where it has a sign.

    For a sweep, the effect on `measure=` (the loss by default). For `find_heads`, the attribution, with kinds and the
    circuit marked. For `correlate`, the correlation at `role=`, `measure=` and `n=`. `variable` picks any other.
    """
    if isinstance(result, xr.DataArray):
        variable = str(result.name or "value")
        result = result.to_dataset(name=variable)
    if not isinstance(result, xr.Dataset) or not {"layer", "head"} <= set(result.dims):
        raise InputError(f"expected {_KINDS}")
    for name in selection:
        if name not in result.dims:
            raise InputError(f"the result has no dimension {name!r} to select from")
    variable = variable or _main_variable(result)
    if (
        variable not in result
        or not {"layer", "head"} <= set(result[variable].dims)
        or result[variable].dtype.kind not in "biuf"
    ):
        raise InputError(f"the result has no numeric variable {variable!r} over layer and head")
    others = [dimension for dimension in result[variable].dims if dimension not in ("layer", "head")]
    defaults = {str(name): result[name].values[-1 if name in ("role", "n") else 0].item() for name in others}
    chosen = defaults | selection
    result = pick(result, **chosen)
    values = result[variable].transpose("head", "layer").astype(float)

    if variable == "effect":
        measure = result["measure"].item()
        title = f"Ablating each head: {EFFECT_TITLES.get(measure, f'change in {text(measure)}')}"
    else:
        names = {
            "attribution": "Share of the gain by integrated gradients (nats)",
            "correlation": "Partial rank correlation",
        }
        against = f" with {text(result.against)}" if "against" in result.attrs else ""
        title = names.get(variable, text(variable).replace("_", " ")) + against
        title += "".join(f", {text(name)} = {text(label)}" for name, label in chosen.items())

    limit = float(abs(values).where(np.isfinite(values)).max().fillna(0)) or 1.0
    signed = bool((values < 0).any()) or (variable in ("effect", "correlation") and "Hellinger" not in title)
    cell = min(28, 600 / values.sizes["head"])
    fig = figure(title, height=int(190 + cell * values.sizes["head"]))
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
        colorbar={"thickness": 14},
        hovertemplate="layer %{x}, head %{y}: %{z:.4g}<extra></extra>",
    )
    size = min(cell, 800 / values.sizes["layer"])
    for name, mask in _marks(result, variable).items():
        head, layer = np.nonzero(mask.transpose("head", "layer").values)
        outlined = _SYMBOLS[name].endswith("open")
        marker = {"symbol": _SYMBOLS[name], "size": size * (0.75 if outlined else 0.33), "color": "black"}
        marker["line"] = {"width": 1.5} if outlined else {"width": 1, "color": "white"}
        at = {"x": values["layer"].values[layer], "y": values["head"].values[head]}
        fig.add_scatter(**at, mode="markers", marker=marker, name=name, hoverinfo="skip", showlegend=True)
    for update, name in ((fig.update_xaxes, "layer"), (fig.update_yaxes, "head")):
        labels = values[name].values
        update(
            title=name,
            showgrid=False,
            dtick=len(labels) // 33 + 1,
            tickangle=0,
            range=[labels.min() - 0.5, labels.max() + 0.5],
        )
    return fig.update_layout(
        legend={"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0}, plot_bgcolor="#ddd", margin_t=90
    )


def _main_variable(result: xr.Dataset) -> str:
    for name in ("effect", "correlation", "attribution", "neighbours"):
        if name in result and (name != "attribution" or result[name].notnull().any()):
            return name
    raise InputError(f"expected {_KINDS}; for this Dataset, name the variable")


def _marks(result: xr.Dataset, variable: str) -> Marks:
    marks: Marks = {}
    if variable == "effect":
        clear = (result["effect_low"] > 0) | (result["effect_high"] < 0)
        # A distance is never below zero, and among hundreds of heads tiny effects are clear by chance.
        large = abs(result["effect"]) >= np.maximum(0.05 * abs(result["effect"]).max(), result["noise_floor"])
        marks = {"interval excludes 0": clear & large & result["exact"], "broken": result["broken"]}
        if "estimate" in result:
            marks["ablated exactly"] = result["exact"]
    elif variable == "correlation":
        marks = {"significant": result["significant"]}
    elif "kind" in result:
        marks = {kind: result["kind"] == kind for kind in ("dispersive", "induction")}
        if "circuit" in result:
            marks["in the circuit"] = result["circuit"]
    return {name: mask for name, mask in marks.items() if mask.any()}
