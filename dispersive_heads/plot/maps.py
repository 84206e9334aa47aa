"""Layer-by-head maps."""

from typing import Any

import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.errors import InputError
from dispersive_heads.heads.ablate.loss import loss_measure
from dispersive_heads.plot.controls import LINKS, is_link, link_marks, link_subtitle, link_title
from dispersive_heads.plot.grid import Marks, draw_grid, grid_height
from dispersive_heads.plot.style import figure, pick, text

EFFECT_TITLES = {
    "cross_entropy": "change in cross-entropy (nats)",
    "next_sample_loss": "change in next-sample loss (nats)",
    "hellinger": "shift of the density (Hellinger distance)",
    "width": "change in fitted width (bins)",
    "kernel_shape": "change in fitted shape",
}
_LAYER_SITES = {"mlps": "MLP", "layers": "attention layer"}
_KINDS = "a sweep, the result of find_heads, head_kernels or correlate, or a DataArray over layer and head"


def head_map(result: xr.Dataset | xr.DataArray, variable: str | None = None, **selection: Any) -> go.Figure:
    """One value per head, centred on zero where it has a sign.

    For a sweep, the effect on `measure=` (the loss by default). For `find_heads`, the attribution, with kinds and the
    circuit marked. For `correlate`, the correlation at `role=`, `measure=` and `n=`. `variable` picks any other.
    A sweep over MLPs or layers is drawn as bars.
    """
    if isinstance(result, xr.DataArray):
        variable = str(result.name or "value")
        result = result.to_dataset(name=variable)
    if isinstance(result, xr.Dataset) and result.attrs.get("over") in _LAYER_SITES:
        return _layer_effects(result, variable, selection)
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
    if variable in ("effect", "change") and "measure" in defaults:
        defaults["measure"] = loss_measure(result)
    chosen = defaults | selection
    result = pick(result, **chosen)
    values = result[variable].transpose("head", "layer").astype(float)

    if variable == "effect":
        title = f"Ablating each head: {_effect_title(result['measure'].item())}"
    else:
        names = {"attribution": "Attribution: each head's estimated part of the gain (nats)"}
        title = names.get(variable, text(variable).replace("_", " "))
        if is_link(result, variable):
            title = link_title(result, variable)
        title += "".join(f", {text(name)} = {text(label)}" for name, label in chosen.items())

    signed = bool((values < 0).any()) or (variable in ("effect", *LINKS) and "Hellinger" not in title)
    fig = figure(title, height=grid_height(values))
    draw_grid(fig, values, _marks(result, variable), signed=signed)
    if is_link(result, variable):
        fig.update_layout(title_subtitle_text=link_subtitle(result, variable), margin_t=120)
        fig.layout.height += 30
    return fig


def _layer_effects(effects: xr.Dataset, variable: str | None, selection: dict[str, Any]) -> go.Figure:
    """With one site in each layer, there is room for the intervals."""
    if variable not in (None, "effect") or set(selection) - {"measure"}:
        raise InputError("a sweep over MLPs or layers is drawn by its effect; choose only the measure")
    one = pick(effects, measure=selection.get("measure", loss_measure(effects)))
    fig = figure(f"Ablating each {_LAYER_SITES[effects.attrs['over']]}, on {effects.sizes['prompt']} prompts")
    whiskers = {
        "array": (one["effect_high"] - one["effect"]).values,
        "arrayminus": (one["effect"] - one["effect_low"]).values,
    }
    fig.add_bar(x=one["layer"].values, y=one["effect"].values, error_y=whiskers, name="effect, with 95% interval")
    if len(broken := one["layer"].values[one["broken"].values]):
        fig.add_scatter(x=broken, y=0 * broken, mode="markers", marker={"symbol": "x", "color": "black"}, name="broken")
    return fig.update_layout(xaxis_title="layer", yaxis_title=_effect_title(one["measure"].item()), showlegend=True)


def _effect_title(measure: str) -> str:
    return EFFECT_TITLES.get(measure, f"change in {text(measure)}")


def _main_variable(result: xr.Dataset) -> str:
    for name in ("effect", *LINKS, "attribution", "neighbours"):
        if name in result and (name != "attribution" or result[name].notnull().any()):
            return name
    raise InputError(f"expected {_KINDS}; for this Dataset, name the variable")


def _marks(result: xr.Dataset, variable: str) -> Marks:
    marks: Marks = {}
    if variable == "effect":
        marks = {"interval excludes 0": result["clear"]} if "clear" in result else {}
        marks["broken"] = result["broken"]
        if "estimate" in result:
            marks["ablated exactly"] = result["exact"]
    elif is_link(result, variable):
        marks = link_marks(result)
    elif "kind" in result:
        settled = result.get("settled", xr.ones_like(result["kind"], dtype=bool))
        for kind in ("dispersive", "induction"):
            marks |= {
                kind: (result["kind"] == kind) & settled,
                f"{kind}, not settled": (result["kind"] == kind) & ~settled,
            }
        if "circuit" in result:
            marks["in the circuit"] = result["circuit"]
    return {name: mask for name, mask in marks.items() if mask.any()}
