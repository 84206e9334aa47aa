"""The findings in words. Each sentence is computed from a result, and stays true when nothing was found."""

import numpy as np
import xarray as xr

from dispersive_heads.density.uncertainty import schedule


def with_interval(result: xr.Dataset, name: str, style: str = ".2f") -> str:
    value, low, high = (float(result[name + end]) for end in ("", "_low", "_high"))
    return f"{value:{style}}" + ("" if np.isnan(low) else f" (95% interval {low:{style}} to {high:{style}})")


def about_fit(fit: xr.Dataset) -> str:
    widths = schedule(fit)
    first, last = (widths.sel(n=n, method="nearest") for n in (4, widths["n"].max()))
    text = (
        f"The fitted kernel's width is {float(first['width']):.1f} bins at n = {int(first['n'])} and "
        f"{float(last['width']):.1f} at n = {int(last['n'])}, with a median residual of "
        f"{float(fit['residual'].median()):.2f}."
    )
    if np.isnan(widths["width_exponent"]):
        return text
    return f"{text} It goes as n to the power {with_interval(widths, 'width_exponent')}; the classical power is -0.20."


def about_format(run: xr.Dataset) -> str:
    mass = float(run["format_mass"].sel(n=run["n"].max()).mean())
    warning = " That is little: the densities describe a small part of what the model predicts." if mass < 0.5 else ""
    return f"At the longest context the model gives {mass:.0%} of its probability to well-formed numbers.{warning}"


def about_sweep(effects: xr.Dataset) -> str:
    loss = effects.isel(measure=0)
    ranked = loss["effect"].where(effects["exact"] & ~effects["broken"]).to_series().dropna().nlargest(3)
    ranked = ranked[ranked > float(loss["noise_floor"])]
    broken = int(effects["broken"].sum())
    ending = f" Ablating {broken} other head{'s' * (broken > 1)} breaks the output." if broken else ""
    if effects.sizes["prompt"] == 1:
        ending += " This is one prompt, so there are no intervals, and another could rank the heads differently."
    if ranked.empty:
        return f"No single head's ablation raises the loss.{ending}"
    listed = ", ".join(f"{layer}.{head} ({value:+.3f})" for (layer, head), value in ranked.items())
    return f"Ablated one at a time, these heads raise the loss most (layer.head, nats): {listed}.{ending}"


def about_kinds(found: xr.Dataset) -> str:
    dispersive, induction = (found["kind"] == kind for kind in ("dispersive", "induction"))
    by_source = found["dispersive"].groupby("source").any()
    looks, writes = (int(by_source.sel(source=source).sum()) for source in ("looks", "writes"))
    return (
        f"Of {dispersive.size} heads, {int(dispersive.sum())} are dispersive ({looks} in where they look, "
        f"{writes} in what they write) and {int(induction.sum())} match exactly."
    )


def about_narrowing(found: xr.Dataset) -> str:
    kernels = found["dispersive"]
    if not kernels.any():
        return "With no dispersive head, there is no head's kernel that could narrow."
    narrower, wider = (
        int((kernels & clear).sum()) for clear in (found["narrowing_low"] > 0, found["narrowing_high"] < 0)
    )
    first, last = (float(found["width_by_n"].where(kernels).isel(n=at).median()) for at in (0, -1))
    peak = found["profile_by_n"].sel(offset=0).where(kernels)
    growth = float((peak.isel(n=-1) / peak.isel(n=0)).median())
    return (
        f"Of the dispersive heads' {int(kernels.sum())} kernels, {narrower} narrow and {wider} widen between the "
        f"shortest and the longest contexts (95% intervals). Their median width is {first:.2f} digits, then "
        f"{last:.2f}; their median peak changes by a factor of {growth:.1f}."
    )


def about_dose(controls: xr.Dataset) -> str:
    heads, random = (controls.sel(group=group, dose=0) for group in ("dispersive", "random"))
    if not heads["group_size"]:
        return "There are no dispersive heads to scale."
    plain, control = (with_interval(group, "dose_width_change", "+.1f") for group in (heads, random))
    tempered = with_interval(heads, "dose_tempered_width_change", "+.1f")
    return (
        f"Mean-ablating the dispersive heads changes the fitted width, in bins, by {plain}, and by {tempered} once a "
        f"free temperature absorbs plain flattening. As many random heads change it by {control}."
    )


def about_correlation(found: xr.Dataset) -> str:
    independent = found.sel(measure=~found["part_of_fit"])
    return (
        f"{int(independent['significant'].sum())} of {int(independent['p'].count()):,} correlations between head "
        f"activity and the fitted {found.against} survive false-discovery control, leaving aside the direct effect, "
        f"which is part of what was fitted. With {found.prompts} prompts, a search of this size finds correlations "
        f"above about {float(found['detectable_among_all'].max()):.2f}. A correlation does not show cause."
    )
