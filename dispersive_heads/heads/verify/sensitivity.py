"""How a fitted kernel moves with the density that it was fitted to.

At the best fit the overlap `sum(sqrt(fitted * density))` is level in the parameters. It stays level when the density
moves, which says how far the parameters follow: the implicit function theorem. No solver is differentiated.
"""

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from dispersive_heads.density.accounts import kernel_account
from dispersive_heads.density.fit import ON_BOUND, at_parameters, fit_kernel
from dispersive_heads.density.kernel import bespoke_kernel, kernel_width, normalised
from dispersive_heads.density.solver import ROUNDING_LOSS

# In log bandwidth and log shape. Wide enough for second differences in float64.
STEP = 1e-3
_NUDGES = STEP * torch.cartesian_prod(*[torch.arange(-1, 2, dtype=torch.float64, device="cpu")] * 2)
# A kernel narrower than this, in bins, stays within its own bin, and its width says nothing more.
WITHIN_ONE_BIN = 0.01
_IDENTIFIED = {"bandwidth": "bandwidth_identified", "kernel_shape": "shape_identified"}
TARGETS = ("bandwidth", "width", "kernel_shape")


def identified(fit: xr.Dataset, against: str) -> xr.DataArray:
    """A fitted variable, NaN where the density does not pin it down."""
    if against == "width":
        return fit["width"].where(fit["width"] >= WITHIN_ONE_BIN)
    # A fit without these flags says only whether it ended on a bound.
    return fit[against].where(fit[_IDENTIFIED[against]] if _IDENTIFIED[against] in fit else ~fit["on_bound"])


def log_fit_and_gradient(
    run: xr.Dataset, against: str
) -> tuple[Float[np.ndarray, "prompt n"], Float[np.ndarray, "prompt n bin"]]:
    """The log of a fitted variable, and its gradient in the log density. Both are NaN where it is not identified."""
    fit, bins = fit_kernel(run), run.sizes["bin"]
    account, at = kernel_account(bins), np.log(np.stack([fit["bandwidth"], fit["kernel_shape"]], -1))
    nearby_roots = at_parameters(
        fit, account, at, lambda counts, point: normalised(account.weights(counts, point[:, None] + _NUDGES)).sqrt()
    )
    overlap_terms = nearby_roots * np.sqrt(run["pdf"].values)[:, :, None]
    lower, upper = (bound.numpy() for bound in account.bounds(_NUDGES))
    free = (at > lower + ON_BOUND) & (at < upper - ON_BOUND)

    # A root moves by half of itself per unit of log density.
    pull = _first_derivatives(overlap_terms.swapaxes(-1, -2)) / 2
    wanted = _first_derivatives(_log_value(torch.from_numpy(at)[:, :, None] + _NUDGES, against, bins).numpy())
    direction = np.einsum("pnij,pnj->pni", _inverse(-_second_derivatives(overlap_terms.sum(-1)), free), wanted)
    gradient = np.einsum("pnbi,pni->pnb", pull, direction)
    value = np.log(identified(fit, against).values)
    return value, np.where(np.isnan(value)[..., None], np.nan, gradient)


def _log_value(point: Float[Tensor, "... 2"], against: str, bins: int) -> Float[Tensor, "..."]:
    log_bandwidth, log_shape = point.unbind(-1)
    if against == "width":
        return kernel_width(bespoke_kernel(log_bandwidth, log_shape, bins)).clamp(min=WITHIN_ONE_BIN / 2).log()
    return log_bandwidth if against == "bandwidth" else log_shape


def _first_derivatives(nearby: Float[np.ndarray, "... nudge"]) -> Float[np.ndarray, "... 2"]:
    grid = nearby.reshape(*nearby.shape[:-1], 3, 3)
    return np.stack([grid[..., 2, 1] - grid[..., 0, 1], grid[..., 1, 2] - grid[..., 1, 0]], -1) / (2 * STEP)


def _second_derivatives(nearby: Float[np.ndarray, "... nudge"]) -> Float[np.ndarray, "... 2 2"]:
    level, slope, bend = np.array([[0, 1, 0], [-0.5, 0, 0.5], [1, -2, 1]])
    stencils = np.array([[np.kron(bend, level), np.kron(slope, slope)], [np.kron(slope, slope), np.kron(level, bend)]])
    return np.einsum("...k,ijk->...ij", nearby, stencils) / STEP**2


def _inverse(curvature: Float[np.ndarray, "... 2 2"], free: Bool[np.ndarray, "... 2"]) -> Float[np.ndarray, "... 2 2"]:
    """A parameter on a bound stays there, and the fit does not follow a direction in which the overlap is flat."""
    sizes, axes = np.linalg.eigh(curvature * (free[..., None] & free[..., None, :]))
    return np.einsum("...ik,...k,...jk->...ij", axes, 1 / np.where(sizes > ROUNDING_LOSS, sizes, np.inf), axes)
