"""Figures of the controls, the correlations and the dose slopes."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.density.uncertainty import as_fit
from dispersive_heads.errors import InputError, one_of, require_result
from dispersive_heads.plot.grid import Marks, draw_grid, grid_height
from dispersive_heads.plot.style import Units, colour, figure, head_of, interval, line, log_axis, pick, shades, text
from dispersive_heads.provenance import IDENTITY

# Of the domain, on each side of the sample.
SHOWN_SHARE = 0.45
LINKS = ("correlation", "slope")
"""The variables that link a head to the fitted kernel. Their maps take their words and marks from this file."""


def is_link(result: xr.Dataset, variable: str) -> bool:
    """False for a bare DataArray that only has such a name."""
    return variable in LINKS and "significant" in result and "against" in result.attrs


def link_title(result: xr.Dataset, variable: str) -> str:
    against = text(result.against).replace("_", " ")
    return (
        f"Causal slope of the log {against} on the dose"
        if variable == "slope"
        else f"Partial rank correlation with {against}"
    )


def link_subtitle(result: xr.Dataset, variable: str) -> str:
    """The prompts and the power."""
    if variable == "correlation" and "placebo_p" not in result:
        return "Untested: not set against placebos"
    least, prompts = float(result["detectable_among_all"].max()), int(result["prompts_used"].min())
    if np.isnan(least):
        return f"Nothing to test on {prompts} prompts"
    what = "any slope" if variable == "slope" else "a typical link"
    return f"{prompts} prompts find {what} above {least:.2f}, 4 times in 5"


def link_marks(result: xr.Dataset) -> Marks:
    if "slope" in result:
        return {"clear slope": result["significant"]}
    return {"told apart from the input": result["significant"]} if "placebo_p" in result else {}


def correlation_and_cause(correlation: xr.Dataset, slopes: xr.Dataset) -> go.Figure:
    """Each head's leading correlation with the fitted kernel, beside its causal slope on it.

    Args:
        correlation: From `correlate`, on activity with `layer` and `head`.
        slopes: From `dose_slopes`, on the same model.
    """
    require_result(correlation, "the result of correlate, over layer and head", "leading_correlation", "stands_out")
    require_result(slopes, "the result of dose_slopes", "slope", "significant")
    for name in IDENTITY:
        if name in correlation.attrs and name in slopes.attrs and correlation.attrs[name] != slopes.attrs[name]:
            raise InputError(f"the correlation and the slopes differ in {name}, so they are not of one model")
    panels = {"correlation": correlation, "slope": slopes}
    titles = tuple(f"{link_title(result, name)}<br>{link_subtitle(result, name)}" for name, result in panels.items())
    title = "Which heads follow the kernel, and which move it"
    fig = figure(title, titles, height=grid_height(slopes["slope"]) + 60, horizontal_spacing=0.16)
    stands_out = {"told apart from the input": correlation["stands_out"]}
    draw_grid(fig, correlation["leading_correlation"], stands_out, signed=True, col=1)
    draw_grid(fig, slopes["slope"], {"clear slope": slopes["significant"]}, signed=True, col=2)
    legend = {"yref": "container", "y": 0, "yanchor": "bottom"}
    return fig.update_layout(legend=legend, margin_t=110, margin_r=70)


def dose(controls: xr.Dataset) -> go.Figure:
    """As each group of heads is scaled: the change in width, the part beyond a temperature, and the damage.

    A cross marks a dose at which the model is not clearly better than the uniform density.
    """
    require_result(controls, "the result of kernel_controls", "dose_width_change")
    tempered = "width_beyond_temperature" if "width_beyond_temperature" in controls else "dose_tempered_width_change"
    panels = {
        "dose_width_change": ("kernel alone", "change in width (bins)"),
        tempered: ("beyond a temperature", "change in tempered width (bins)"),
        "dose_loss_change": ("damage", "change in loss (nats)"),
    }
    fig = figure("Dose against fitted width", tuple(title for title, _ in panels.values()), height=500)
    for col, (variable, (_, axis)) in enumerate(panels.items(), start=1):
        for index, name in enumerate(controls["group"].values):
            group, shade = controls.sel(group=name), "black" if name == "equal damage" else colour(index)
            if label := _group_label(group):
                line(fig, group["dose"], group[variable], label, shade, band=interval(group, variable), col=col)
        if "works" in controls:
            failing = controls[variable].where(~controls["works"] & (controls["group_size"] > 0)).to_series().dropna()
            if len(failing):
                cross: dict[str, Any] = {"mode": "markers", "marker": {"symbol": "x-thin", "size": 12, "line_width": 2}}
                doses = failing.index.get_level_values("dose")
                line(fig, doses, failing, "not clearly better than uniform", "black", col=col, **cross)
        fig.update_yaxes(title=axis, title_standoff=4, col=col)
    fig.update_xaxes(dtick=0.5).update_xaxes(title="dose (0 = off, 1 = unchanged)")
    legend = {"orientation": "h", "y": -0.22, "yanchor": "top"}
    return fig.update_layout(title_subtitle_text=_dose_subtitle(controls), legend=legend, margin_t=110)


def _group_label(group: xr.Dataset) -> str:
    """Empty for a group with no heads."""
    sizes = group["dosed_heads"].where(group["dose"] != 1) if "dosed_heads" in group else group["group_size"]
    least, most = float(sizes.min()), float(sizes.max())
    count = f"{most:.0f}" if least == most else f"{least:.0f} to {most:.0f}"
    return f"{text(group['group'].item())} ({count} {'head' if most == 1 else 'heads'})" if most > 0 else ""


def _dose_subtitle(controls: xr.Dataset) -> str:
    if "dose_verdict" not in controls:
        return "Untested: no control for equal damage, and no check that the model still works"
    at = "" if controls["verdict_dose"].isnull() else f" at dose {float(controls['verdict_dose']):g}"
    prompts = controls["dose_width_change"].prompts
    return f"{prompts} prompts; bands are 95% intervals. Verdict{at}: {text(controls['dose_verdict'].item())}"


def impulse(controls: xr.Dataset) -> go.Figure:
    """The response of the density to one sample, at each n, as it is and with the dispersive heads turned down."""
    require_result(controls, "the result of kernel_controls", "impulse")
    panels: tuple[str, ...]
    if "impulse_dose" in controls:
        dosed = float(controls["impulse_dose"][-1])
        panels = ("model", "no dose to show" if np.isnan(dosed) else f"dispersive heads at dose {dosed:g}")
        subtitle = f"{controls['impulse'].prompts} prompts of uniform samples; bands are 95% intervals"
        # The farthest offsets seldom occur, and their noise would set the scale.
        shown = max(float(controls["impulse_reach"].max()), SHOWN_SHARE * float(controls["distance"].max()))
        controls = controls.sel(distance=slice(-shown, shown))
    else:
        panels = tuple(map(text, controls["run"].values))
        subtitle = "Untested: measured in a way that understates wide kernels"
    fig = figure("The kernel with no fit: the response to one sample", panels, height=450, shared_yaxes=True)
    for col, run in enumerate(controls["run"].values, start=1):
        for n, shade in zip(controls["n"].values, shades(controls.sizes["n"]), strict=True):
            one = controls.sel(run=run, n=n)
            line(fig, one["distance"], one["impulse"], f"n = {n}", shade, band=interval(one, "impulse"), col=col)
    fig.update_xaxes(title="offset from the sample (bins)").update_yaxes(title="n times the rise in probability", col=1)
    return fig.update_layout(title_subtitle_text=subtitle, margin_t=110)


def activity(
    measured: xr.Dataset,
    fit: xr.Dataset,
    layer: int | str | tuple[int, int],
    head: int | None = None,
    *,
    measure: str = "attention_entropy",
    role: str | None = None,
    against: str = "bandwidth",
) -> go.Figure:
    """One head's activity against the fitted kernel, a point per prompt. Only a trend within one n counts.

    The head is given as `"10.2"`, `(10, 2)` or `10, 2`.
    The default `role` is the last token before the next number, which is the comma in the default format.
    """
    require_result(measured, "the result of head_activity", "activity")
    layer, head = head_of(layer, head)
    role = str(measured["role"].values[-1]) if role is None else role
    one, fit = pick(measured, layer=layer, head=head, measure=measure, role=role), as_fit(fit)
    if not np.array_equal(one["samples"], fit["samples"]):
        raise InputError("the activity and the fit come from different samples")
    one_of("against", against, ("bandwidth", "width", "kernel_shape"))
    units = Units(name="") if against == "kernel_shape" else Units.of(fit)
    fig = figure(f"Head {layer}.{head} at the {text(role).replace('_', ' ')}: activity against the fitted kernel")
    for n, shade in zip(one["n"].values, shades(one.sizes["n"]), strict=True):
        fitted = pick(fit, n=n)[against] * units.step
        line(
            fig, one["activity"].sel(n=n), fitted, f"n = {n}", shade, mode="markers", marker={"size": 7, "color": shade}
        )
    label = f"fitted {against.replace('_', ' ')}" + (f" ({units.name})" if units.name else "")
    return fig.update_layout(
        xaxis_title=text(measure).replace("_", " "), yaxis={"title": label} | log_axis(fit[against] * units.step)
    )
