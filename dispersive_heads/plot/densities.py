"""Figures of trajectories: the fitted kernel, scores and rival accounts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
import xarray as xr
from scipy import stats

from dispersive_heads.density import uncertainty
from dispersive_heads.density.kernel import bespoke_kernel
from dispersive_heads.density.samples import log_spaced, with_dimension
from dispersive_heads.density.schedule import schedule as compute_schedule
from dispersive_heads.density.scores import mean_score
from dispersive_heads.errors import InputError, require_result
from dispersive_heads.plot.style import (
    GREY,
    N_TITLE,
    Units,
    colour,
    figure,
    interval,
    line,
    log_axis,
    named,
    pick,
    shades,
    text,
)
from dispersive_heads.torch_state import standard_torch

SCORE_TITLES = {
    "hellinger": "Hellinger distance to the truth",
    "cross_entropy": "cross-entropy to the truth (nats)",
    "kl": "KL divergence from the truth (nats)",
    "squared_error": "integrated squared error",
    "log_likelihood": "log-likelihood of the next sample (nats)",
    "geodesic_distance": "Hellinger distance to the geodesic",
    "gaussian_distance": "Hellinger distance to the Gaussians",
}


def _along_n(result: xr.Dataset) -> xr.Dataset:
    """With both dimensions, whatever was selected, in order of n and without n = 0, which a log axis cannot show."""
    if "n" not in result.coords:
        raise InputError("this result has lost its lengths n; pass it whole, or choose lengths with .sel")
    result = with_dimension(with_dimension(result, "prompt"), "n").sortby("n").sel(n=slice(1, None))
    if not result.sizes["n"]:
        raise InputError("there is nothing to plot at n = 0; this figure needs a longer length")
    return result


def _as_schedule(result: Any) -> xr.Dataset:
    if not isinstance(result, xr.Dataset) or "range_width_exponent" not in result:
        return compute_schedule(result)
    if "n" not in result.dims or "range" not in result.dims:
        raise InputError("this schedule has been cut down; pass it whole")
    return result.sortby("n")


def schedule(fits: Mapping[str, xr.Dataset] | xr.Dataset) -> go.Figure:
    """Bandwidth, width and shape against n, with 95% bands across prompts.

    Dotted lines are the null, a fixed kernel with a pseudo-count. The width is drawn thick where the kernel narrows.

    Args:
        fits: A result of `schedule` or of `fit_kernel`, or several by name.

    Raises:
        InputError: If a result is neither, has been averaged, or has no length above 0.
    """
    schedules = {name: _as_schedule(each) for name, each in named(fits, "fit").items()}
    leading = next(iter(schedules.values()))
    units = Units.of(leading)
    panels = {"bandwidth": f"bandwidth ({units.name})", "width": f"width ({units.name})", "kernel_shape": "shape"}
    fig = figure("The fitted kernel as the context grows", tuple(panels.values()))
    for col, variable in enumerate(panels, start=1):
        step, drawn = 1 if variable == "kernel_shape" else units.step, []
        for index, (name, each) in enumerate(schedules.items()):
            n, values, shade = each["n"].values, each[variable].values * step, colour(index)
            line(fig, n, values, name, shade, band=tuple(step * edge for edge in interval(each, variable)), col=col)
            drawn.append(values)
            if f"null_{variable}" in each:
                drawn.append(each[f"null_{variable}"].values * step)
                null_shade = "black" if len(schedules) == 1 else shade
                line(fig, n, drawn[-1], "null: a fixed kernel", null_shade, col=col, line_dash="dot", mode="lines")
            for part in np.flatnonzero(each["narrows"].values & (variable == "width")):
                inside = (n >= each["range_first"].values[part]) & (n <= each["range_last"].values[part])
                line(fig, n[inside], values[inside], "narrows", shade, col=col, line_width=6, opacity=0.5, mode="lines")
        if variable == "bandwidth":
            n = leading["n"].values
            drawn.append(drawn[0][-1] * (n / n[-1]) ** -0.2)
            line(fig, n, drawn[-1], "slope of n<sup>-1/5</sup>", GREY, col=col, line_dash="dash", mode="lines")
        shown = np.concatenate(drawn)
        limits = np.log10([np.nanmin(shown) / 1.8, np.nanmax(shown) * 1.8])
        fig.update_yaxes(log_axis(10**limits), range=limits, col=col)
    fig.update_layout(legend={"orientation": "h", "y": -0.3})
    return fig.update_xaxes(log_axis(leading["n"], narrow=True), title=N_TITLE, tickangle=0)


@standard_torch()
def kernel(fit: xr.Dataset, *, prompt: Any = None) -> go.Figure:
    """One prompt's fitted kernel at several n."""
    fit = _along_n(uncertainty.as_fit(fit))
    one, units = pick(fit, prompt=fit["prompt"].values[0].item() if prompt is None else prompt), Units.of(fit)
    known = one["n"].values
    lengths, reach = log_spaced(known[known >= min(4, known.max())], 6), fit.sizes["bin"] // 4 + 1
    fig = figure("The fitted kernel")
    for n, shade in zip(lengths, shades(len(lengths)), strict=True):
        log_bandwidth, log_shape = (torch.tensor(float(one[name].sel(n=n))).log() for name in uncertainty.PARAMETERS)
        half = bespoke_kernel(log_bandwidth, log_shape, fit.sizes["bin"]).numpy()
        offsets = np.arange(-reach, reach + 1)
        line(fig, offsets * units.step, half[abs(offsets)] / (2 * half.sum() - half[0]), f"n = {n}", shade)
    return fig.update_layout(xaxis_title=f"offset from a sample ({units.name})", yaxis_title="probability of the bin")


def scores(scored: Mapping[str, xr.Dataset] | xr.Dataset, measure: str | None = None) -> go.Figure:
    """One of `score`'s measures against n, for one trajectory or several by name, with 95% bands across prompts."""
    results = {
        name: require_result(each, "the result of score", "pit") for name, each in named(scored, "score").items()
    }
    available = [name for name in SCORE_TITLES if all(name in each for each in results.values())]
    measure = available[0] if measure is None else measure
    if measure not in available:
        raise InputError(f"measure {measure!r} is not in these scores; there are {', '.join(available)}")
    fig, anything = figure("Scores along the trajectory"), False
    for index, (name, each) in enumerate(results.items()):
        values = _along_n(each)[measure].transpose("n", "prompt")
        mean, *band = mean_score(values.values)
        anything |= not np.isnan(mean).all()
        line(fig, values["n"], mean, name, colour(index), band=tuple(band))
    if not anything:
        raise InputError(f"{measure} is not finite at any length; choose another measure")
    yaxis = {"title": SCORE_TITLES[measure], "rangemode": "normal" if measure == "log_likelihood" else "nonnegative"}
    return fig.update_layout(xaxis={"title": N_TITLE} | log_axis(values["n"]), yaxis=yaxis)


def calibration(scored: Mapping[str, xr.Dataset] | xr.Dataset) -> go.Figure:
    """Histograms of the probability integral transform. A hump means too wide a density; a bowl, too narrow."""
    fig, edges, fewest = figure("Calibration"), np.linspace(0, 1, 11), np.inf
    for index, (name, each) in enumerate(named(scored, "prediction").items()):
        if not {"prompt", "n"} <= set(require_result(each, "the result of score", "pit").coords):
            raise InputError(
                "these scores have been averaged, and a mean of transforms is not uniform; pass them whole"
            )
        pit = np.ravel(each["pit"].values)
        if not (count := int((~np.isnan(pit)).sum())):
            raise InputError("no length of this trajectory has a next sample to calibrate on")
        line(fig, edges[1:] - 0.05, np.histogram(pit[~np.isnan(pit)], edges)[0] / count * 10, name, colour(index))
        fewest = min(fewest, count)
    band = tuple(np.full(2, edge / fewest * 10) for edge in stats.binom.interval(0.95, fewest, 0.1))
    line(fig, [0, 1], [1, 1], "calibrated, with 95% band", GREY, band=band, mode="lines", line_dash="dash")
    return fig.update_layout(
        xaxis_title="predicted probability below the next sample", yaxis={"title": "density", "rangemode": "tozero"}
    )


def accounts(compared: xr.Dataset, *, carried: bool = False) -> go.Figure:
    """Each account's residual against n, averaged over the prompts.

    Args:
        compared: From `compare_accounts`.
        carried: Draw `carried_residual`, which gives an account no credit for having more parameters.

    Raises:
        InputError: If it is no such result, or has been averaged over its accounts or lengths.
    """
    shown = "carried_residual" if carried else "residual"
    require_result(compared, "the result of compare_accounts", "residual", "carried_residual", "parameters")
    if "account" not in compared.coords:
        raise InputError("this result has been averaged over its accounts; pass it whole")
    residual = with_dimension(_along_n(compared[[shown]]), "account")[shown].mean("prompt")
    residual, counts = residual.transpose("account", "n"), np.ravel(compared["parameters"])
    fig = figure("Rival accounts of the same densities")
    for index, name in enumerate(residual["account"].values):
        label = f"{text(name).replace('_', ' ')} ({int(counts[index])} parameters)"
        line(fig, residual["n"], residual[index], label, colour(index), line_width=3 if name == "kernel" else 1.5)
    return fig.update_layout(
        xaxis={"title": N_TITLE} | log_axis(residual["n"]),
        yaxis={"title": "residual (Hellinger distance)", "rangemode": "tozero"},
    )
