"""Sentences about trajectories and their fits. Each stays true when nothing was found."""

import numpy as np
import xarray as xr

from dispersive_heads.errors import require_result
from dispersive_heads.stats.wording import counted, stated


def about_schedule(widths: xr.Dataset) -> str:
    """What a result of `schedule` shows: the width, its power of n, whether it narrows, and the loss."""
    return f"{about_width(widths)} {about_loss(widths)}".strip()


def about_width(widths: xr.Dataset) -> str:
    require_result(widths, "the result of schedule", "tested", "narrows")
    ranges = _ranges(widths)
    return " ".join(filter(None, [_widths(widths), _powers(widths, ranges), _narrowing(widths, ranges)]))


def _ranges(widths: xr.Dataset) -> list[xr.Dataset]:
    return [widths.isel(range=index) for index in range(widths.sizes["range"])]


def _span(part: xr.Dataset) -> str:
    first, last = int(part["range_first"].min()), int(part["range_last"].max())
    return f"at n = {first}" if first == last else f"from n = {first} to {last}"


def _widths(widths: xr.Dataset) -> str:
    ends = dict.fromkeys([int(widths["range_first"][0]), int(widths["range_last"][-1])])
    prompts = "On one prompt" if widths.attrs["prompts"] == 1 else f"Over {widths.attrs['prompts']} prompts"
    model = " and ".join(f"{stated(widths.sel(n=n), 'width', '.1f')} bins at n = {n}" for n in ends)
    text = (
        f"{prompts}, the fitted kernel's width is {model}; "
        f"the fit misses the densities by a Hellinger distance of {stated(widths, 'residual')}."
    )
    if "null_width" not in widths:
        return text
    null = " and ".join(stated(widths.sel(n=n), "null_width", ".1f") for n in ends)
    return f"{text} The null, a kernel that never changes plus a pseudo-count, gives {null} in the same fit."


def _powers(widths: xr.Dataset, ranges: list[xr.Dataset]) -> str:
    if widths["single_power"]:
        null = widths.get("null_bandwidth_exponent", np.nan)
        beside = "" if np.isnan(null) else f"the null's is {stated(widths, 'null_bandwidth_exponent')}, and "
        return (
            f"The bandwidth goes as n to the power {stated(widths, 'bandwidth_exponent')} {_span(widths)}; "
            f"{beside}the classical power for a bandwidth is -0.20."
        )
    parts = [
        f"{stated(part, 'range_width_exponent')} {_span(part)}"
        + (f", where the null has {stated(part, 'null_range_width_exponent')}" if "null_width" in part else "")
        for part in ranges
        if not np.isnan(part["range_width_exponent"])
    ]
    return f"The width goes as n to the power {'; '.join(parts)}." if parts else ""


def _narrowing(widths: xr.Dataset, ranges: list[xr.Dataset]) -> str:
    if "null_width" not in widths:
        return "Whether the kernel narrows is untested: this fit lacks the densities that a null needs. Fit it again."
    if not widths["tested"]:
        return "Whether the kernel narrows is untested: that takes at least two prompts and two lengths."
    found = [f"{_span(part)}, by {stated(part, 'exponent_gap')}" for part in ranges if part["narrows"]]
    if not found and widths["beats_null"].any():
        spans = " and ".join(_span(part) for part in ranges if part["beats_null"])
        return (
            f"The width falls faster than the null's {spans}, but a fixed kernel with one Gaussian added accounts for "
            "the densities, so this shows no narrowing."
        )
    if not found:
        return "In no range of n does the width clearly fall faster than the null's, so this shows no narrowing."
    elsewhere = "" if len(found) == len(ranges) else " Elsewhere no narrowing is shown."
    return f"The kernel narrows where the width's power differs from the null's: {'; '.join(found)}.{elsewhere}"


def about_loss(widths: xr.Dataset) -> str:
    if "worse_than_silverman" not in widths:
        return ""
    if np.isinf(widths["excess_loss"]).any():
        return "These densities predict worse than Silverman's KDE: they have empty bins, so their loss is infinite."
    ranges = _ranges(widths)
    worse = [f"{_span(part)}, by {stated(part, 'excess_loss')} nats" for part in ranges if part["worse_than_silverman"]]
    return f"These densities predict worse than Silverman's KDE {'; '.join(worse)}." if worse else ""


def about_format(run: xr.Dataset) -> str:
    mass = run["format_mass"].sel(n=run["n"].max()).values
    share = " to ".join(dict.fromkeys(f"{each:.0%}" for each in (mass.min(), mass.max())))
    rest = "" if share == "100%" else " The densities describe only that part of what it predicts."
    return (
        f"At the longest context, over {counted(mass.size, 'prompt')}, the model gives {share} of its probability to "
        f"well-formed numbers.{rest}"
    )
