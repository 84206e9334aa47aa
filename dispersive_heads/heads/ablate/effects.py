"""From the densities of a sweep's cells to each site's effects."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from dispersive_heads.density.distances import hellinger
from dispersive_heads.density.fit import fit_kernel
from dispersive_heads.density.samples import as_numbers
from dispersive_heads.errors import InputError
from dispersive_heads.heads.ablate.loss import LOSS_NAMES, Loss, loss_measure
from dispersive_heads.stats.intervals import known_mean, mean_interval, with_interval

Metric = Callable[[xr.Dataset], Any]

FIT_VARIABLES = ("bandwidth", "kernel_shape", "width", "residual", "on_bound", "shape_identified")
KERNEL_MEASURES = ("width", "kernel_shape")
# A cell is broken if it mostly stops predicting numbers, or if no kernel describes it any more.
BROKEN_FORMAT_SHARE = 0.5
BROKEN_EXTRA_RESIDUAL = 0.15
BROKEN_SITE_SHARE = 0.25
ELEMENTS_AT_ONCE = 2**22


def named_metrics(metric: Metric | Mapping[str, Metric] | None) -> dict[str, Metric]:
    metrics = {} if metric is None else dict(metric) if isinstance(metric, Mapping) else {"metric": metric}
    for name, function in metrics.items():
        if not isinstance(name, str) or not name:
            raise InputError(f"a metric's name must be text, not {name!r}")
        if not callable(function):
            raise InputError(f"metric must be a function of a trajectory, not {function!r}")
        if name in (*LOSS_NAMES, "hellinger", *KERNEL_MEASURES):
            raise InputError(f"the metric name {name!r} is taken by a built-in measure")
    return metrics


def evaluate(name: str, metric: Metric, run: xr.Dataset) -> Float[np.ndarray, "prompt n"]:
    value, like = metric(run.copy(deep=True)), run["format_mass"]
    if isinstance(value, xr.DataArray) and "prompt" in value.dims and set(value.dims) <= set(like.dims):
        value = value.broadcast_like(like).transpose(*like.dims)
    array = as_numbers(f"the value of {name}", value)
    if array.shape not in (like.shape, like.shape[:1]):
        raise InputError(f"{name} must return one value per prompt, or per prompt and n, not shape {array.shape}")
    return np.broadcast_to(array.reshape(len(like), -1), like.shape)


def compare(cells: xr.Dataset, clean: xr.Dataset, metrics: dict[str, Metric], device: torch.device) -> xr.Dataset:
    """Each cell's fit, and its `change` from the clean run in every measure. Both hold `pdf` and `format_mass`."""
    clean_fit, at_once = fit_kernel(clean, device=device), max(1, ELEMENTS_AT_ONCE // clean["pdf"].size)
    parts = [
        _compare_some(cells.isel(cell=slice(first, first + at_once)), clean, clean_fit, metrics, device)
        for first in range(0, cells.sizes["cell"], at_once)
    ]
    unchanged = {name: clean[name] for name in ("pdf", "format_mass")} | {
        name: clean_fit[name] for name in FIT_VARIABLES
    }
    return cells.assign(xr.concat(parts, "cell").data_vars).assign(
        {f"clean_{name}": each for name, each in unchanged.items()}
    )


def _compare_some(
    cells: xr.Dataset, clean: xr.Dataset, clean_fit: xr.Dataset, metrics: dict[str, Metric], device: torch.device
) -> xr.Dataset:
    fit = fit_kernel(cells, device=device)
    loss, pdf = Loss.of(clean), cells["pdf"].values
    broken = (
        cells["pdf"].isnull().any("bin")
        | (cells["format_mass"] < BROKEN_FORMAT_SHARE * clean["format_mass"])
        | (fit["residual"] > clean_fit["residual"] + BROKEN_EXTRA_RESIDUAL)
    )
    changes = {loss.name: loss(pdf) - loss(clean["pdf"].values), "hellinger": hellinger(pdf, clean["pdf"].values)}
    changes |= {name: (fit[name] - clean_fit[name]).where(~broken).values for name in KERNEL_MEASURES}
    # Where the fit is flat in the shape, rounding alone moves it far.
    changes["kernel_shape"][~(fit["shape_identified"] & clean_fit["shape_identified"]).values] = np.nan
    for name, metric in metrics.items():
        values = [evaluate(name, metric, cells.isel(cell=cell, drop=True)) for cell in range(len(pdf))]
        changes[name] = np.stack(values) - evaluate(name, metric, clean)
    return fit[list(FIT_VARIABLES)].assign(
        broken_cell=broken,
        change=xr.DataArray(np.stack([*changes.values()]), {"measure": [*changes]}, ("measure", *broken.dims)),
    )


def summarise(compared: xr.Dataset) -> xr.Dataset:
    """Average over the lengths, then over the prompts.

    A broken site has no effect to report: its changes measure the wreck, and would top any ranking.
    """
    broken = compared["broken_cell"].mean(("prompt", "n")) > BROKEN_SITE_SHARE
    per_prompt = known_mean(compared["change"].where(~broken).values)
    return compared.assign(with_interval("effect", ("measure", "cell"), mean_interval(per_prompt))).assign(
        broken=broken
    )


def noise_floor(
    jittered: xr.Dataset, clean: xr.Dataset, metrics: dict[str, Metric], device: torch.device
) -> Float[np.ndarray, "measure"]:
    """The mean size of each measure's change in a run that differs by rounding alone."""
    as_cell = jittered.assign({name: jittered[name].expand_dims("cell") for name in ("pdf", "format_mass")})
    change = compare(as_cell, clean, metrics, device)["change"].values
    return known_mean(abs(change).reshape(len(change), -1))


def on_grid(
    cells: xr.Dataset, present: Bool[np.ndarray, "*grid"], labels: dict[str, ArrayLike] | None = None
) -> xr.Dataset:
    """Spread `cell` over the dimensions of `labels`; by default layer and head. Sites left out are NaN, or False."""
    labels = labels or {name: np.arange(size) for name, size in zip(("layer", "head"), present.shape, strict=False)}
    dims, grid = tuple(labels), cells.drop_dims("cell").assign_coords(labels)
    for name, variable in cells.data_vars.items():
        if "cell" in variable.dims:
            ordered = variable.transpose("cell", ...)
            if present.all():
                values = ordered.values.reshape(*present.shape, *ordered.shape[1:])
            else:
                values = np.full((*present.shape, *ordered.shape[1:]), False if variable.dtype == bool else np.nan)
                values[present] = ordered.values
            grid[name] = (*dims, *ordered.dims[1:]), values, variable.attrs
    return grid


def with_estimates(effects: xr.Dataset, gradients: Float[np.ndarray, "*grid prompt"]) -> xr.Dataset:
    """For the sites that a screen passed over, the gradient stands in for the effect on the loss."""
    estimate, site_dims = mean_interval(gradients), effects["exact"].dims
    guessed = ~effects["exact"] & (effects["measure"] == loss_measure(effects))
    for name, values in zip(("effect", "effect_low", "effect_high"), estimate, strict=True):
        effects[name] = effects[name].where(~guessed, xr.DataArray(values, dims=site_dims))
    return effects.assign(estimate=(site_dims, estimate.value))
