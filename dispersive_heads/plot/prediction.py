"""The figure of the densities that one or several trajectories predict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from dispersive_heads.density.samples import as_trajectory, log_spaced
from dispersive_heads.density.uncertainty import as_fit
from dispersive_heads.errors import InputError
from dispersive_heads.plot.style import GREY, Units, colour, figure, line, named, pick

SLIDER_STEPS = 40
SAMPLES_NAME = "samples seen"
# Faint, so that a repeated sample is darker.
_RUG: dict[str, Any] = {
    "mode": "markers",
    "marker": {"symbol": "line-ns-open", "size": 12, "color": "#222", "opacity": 0.35},
}


def density(
    run: xr.Dataset | Mapping[str, xr.Dataset],
    fit: xr.Dataset | None = None,
    *,
    prompt: Any = None,
    n: int | None = None,
) -> go.Figure:
    """One prompt's density beside the truth and the samples seen, with a slider over n. The axes stay fixed.

    Args:
        run: A trajectory, or several of the same samples by name. Several are overlaid at the lengths that they share.
        fit: The result of `fit_kernel`, to draw as well.
        prompt: By default the first.
        n: The one length to draw, with no slider.

    Raises:
        InputError: If the trajectories or the fit differ in their samples, bins or units, or share no length.
    """
    runs = {name: as_trajectory(each, "the trajectory") for name, each in named(run, "prediction").items()}
    leading = next(iter(runs.values()))
    prompt = leading["prompt"].values[0].item() if prompt is None else prompt
    runs = {name: pick(each, prompt=prompt) for name, each in runs.items()}
    one, units = pick(leading, prompt=prompt), Units.of(leading)
    lengths = _shared_lengths(runs)
    lengths = log_spaced(lengths, SLIDER_STEPS) if n is None else np.ravel(pick(one.sel(n=lengths), n=n)["n"])

    curves = {name: each["pdf"].sel(n=lengths).values for name, each in runs.items()}
    if fit is not None:
        fitted = pick(as_trajectory(as_fit(fit), "the fit"), prompt=prompt)
        if not np.array_equal(fitted["samples"], one["samples"]) or not np.isin(lengths, fitted["n"]).all():
            raise InputError("the fit is not of this trajectory: its samples or lengths differ")
        curves["fitted KDE"] = np.where(lengths[:, None] > 0, fitted["pdf"].sel(n=lengths).values, np.nan)
    truth = one["truth"].broadcast_like(one["pdf"]).sel(n=lengths).values if "truth" in one else None
    top = 1.05 * max(np.nan_to_num(each).max() for each in [*curves.values(), 0 if truth is None else truth])
    x, rug_height = units.at(one["bin"]), -0.04 * top
    seen = [units.at(one["samples"].values[:length]) for length in lengths]

    fig = figure("The density of the next number", height=480 if len(lengths) > 1 else 420)
    for index, (name, values) in enumerate(curves.items()):
        line(fig, x, values[-1], name, colour(index), line_shape="hvh" if name in runs else "linear")
    line(fig, seen[-1], np.full(len(seen[-1]), rug_height), SAMPLES_NAME, "#222", **_RUG)
    if truth is not None:
        line(fig, x, truth[-1], "truth", GREY, line_dash="dash")

    def step(at: int) -> dict:
        points = [(x, values[at]) for values in curves.values()] + [(seen[at], np.full(len(seen[at]), rug_height))]
        points += [(x, truth[at])] if truth is not None and "n" in one["truth"].dims else []
        data = {"x": [xs.tolist() for xs, _ in points], "y": [ys.round(5).tolist() for _, ys in points]}
        layout = {"title.subtitle.text": f"after n = {lengths[at]}"}
        return {"label": str(lengths[at]), "method": "update", "args": [data, layout, list(range(len(points)))]}

    if len(lengths) > 1:
        slider = {"steps": [*map(step, range(len(lengths)))], "active": len(lengths) - 1, "pad": {"t": 45}}
        fig.update_layout(sliders=[slider | {"currentvalue": {"prefix": "samples seen, n = "}}])
    return fig.update_layout(
        title_subtitle_text=f"after n = {lengths[-1]}",
        xaxis_title=units.title,
        yaxis={"title": "probability of the bin", "range": [2 * rug_height, top]},
    )


def _shared_lengths(runs: dict[str, xr.Dataset]) -> np.ndarray:
    (first, one), *others = runs.items()
    lengths = np.sort(one["n"].values)
    for name, other in others:
        if not len(lengths := np.intersect1d(lengths, other["n"].values)):
            raise InputError(f"{name} shares no length n with the trajectories before it")
        seen = slice(lengths[-1])
        if not np.array_equal(one["samples"][seen], other["samples"][seen]) or one.sizes["bin"] != other.sizes["bin"]:
            raise InputError(f"{first} and {name} have different samples or bins, so their densities do not compare")
        ranges = [each.attrs["value_range"] for each in (one, other) if "value_range" in each.attrs]
        if len(ranges) == 2 and not np.array_equal(*ranges):
            raise InputError(f"{first} and {name} were binned over different ranges")
    return lengths
