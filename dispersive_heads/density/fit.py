"""Fit the bespoke KDE (the paper's Eq. 7-9) to every density of a result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dispersive_heads.density.accounts import kernel_account
from dispersive_heads.density.distances import hellinger
from dispersive_heads.density.kernel import bespoke_kernel, kernel_width
from dispersive_heads.density.samples import as_trajectory
from dispersive_heads.density.solver import REFINED_AT_ONCE, Account, solve
from dispersive_heads.torch_state import standard_torch

# A parameter is identified if rounding leaves it less slack than this. Bandwidth and shape are fitted as logarithms.
MAX_SLACK = 0.1
ON_BOUND = 1e-4
COUNTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Solution:
    result: xr.Dataset
    """The trajectory with the fitted `pdf`, its `residual` and `on_bound`."""
    parameters: Float[np.ndarray, "... prompt n parameter"]
    identified: Bool[np.ndarray, "... prompt n parameter"]


def _summaries(
    run: xr.Dataset, account: Account, lengths: Int[np.ndarray, "n"], device: str | torch.device | None = None
) -> Iterator[tuple[Int[np.ndarray, "prompt"], Float[Tensor, "context ..."]]]:
    """A few prompts at a time, with what the account needs of each of them at each length."""
    if not len(lengths):
        return
    at_once = max(1, COUNTS_AT_ONCE // (len(lengths) * run.sizes["bin"]))
    for first in range(0, run.sizes["prompt"], at_once):
        chunk = np.arange(first, min(first + at_once, run.sizes["prompt"]))
        yield chunk, torch.tensor(account.summarise(run["samples"].values[chunk], lengths), device=device).flatten(0, 1)


@standard_torch()
def fit_account(run: xr.Dataset, account: Account, device: str | torch.device | None = None) -> Solution:
    """`run` comes from `as_trajectory`. With no samples seen there is nothing to fit: NaN, and a uniform density."""
    pdf = run["pdf"]
    bins = pdf.shape[-1]
    targets = pdf.values.reshape(-1, *pdf.shape[-3:])
    missing = np.isnan(targets[..., 0])
    fitted, parameters = np.full(targets.shape, 1 / bins), np.full((*missing.shape, len(account.axes)), np.nan)
    slack = parameters.copy()
    cases, seen = np.flatnonzero(~missing.all((1, 2))), np.flatnonzero(run["n"].values > 0)
    for chunk, summaries in _summaries(run, account, run["n"].values[seen], device):
        where = np.ix_(cases, chunk, seen)
        by_context = einops.rearrange(targets[where], "case prompt n bin -> (prompt n) case bin")
        solved = solve(account, summaries, torch.tensor(by_context, device=device).nan_to_num_(1 / bins))
        for store, values in zip((parameters, slack, fitted), solved, strict=True):
            store[where] = einops.rearrange(values, "(prompt n) case x -> case prompt n x", n=len(seen)).cpu().numpy()
    fitted[missing] = parameters[missing] = slack[missing] = np.nan
    fitted, parameters = fitted.reshape(pdf.shape), parameters.reshape(*pdf.shape[:-1], -1)

    lower, upper = (bound.numpy() for bound in account.bounds(account.axes[0]))
    on_bound = ((parameters < lower + ON_BOUND) | (parameters > upper - ON_BOUND)).any(-1)
    result = run.assign(
        pdf=pdf.variable.copy(data=fitted),
        residual=(pdf.dims[:-1], np.where(run["n"].values > 0, hellinger(pdf.values, fitted), np.nan)),
        on_bound=(pdf.dims[:-1], on_bound),
    )
    # Where one parameter is on a bound, the others make up for it, and so depend on where we put that bound.
    return Solution(result, parameters, (slack.reshape(parameters.shape) < MAX_SLACK) & ~on_bound[..., None])


@standard_torch()
def at_parameters(
    run: xr.Dataset,
    account: Account,
    parameters: Float[np.ndarray, "prompt n parameter"],
    function: Callable[[Tensor, Tensor], Tensor],
) -> Float[np.ndarray, "prompt n ..."]:
    """`function(summary, parameters)` for every prompt and length, a few at a time."""
    found: list[Tensor] = []
    at_once = max(1, REFINED_AT_ONCE // run.sizes["bin"])
    for chunk, summaries in _summaries(run, account, run["n"].values):
        points = torch.from_numpy(parameters[chunk]).flatten(0, 1)
        found += map(function, summaries.split(at_once), points.split(at_once))
    return torch.cat(found).unflatten(0, parameters.shape[:2]).numpy()


@standard_torch()
def with_kernel(solution: Solution) -> xr.Dataset:
    """Name the first two parameters, which every kernel account shares."""
    log_bandwidth, log_shape = torch.from_numpy(solution.parameters[..., :2]).unbind(-1)
    dims = solution.result["residual"].dims
    kernel = bespoke_kernel(log_bandwidth, log_shape, solution.result.sizes["bin"])
    return solution.result.assign(
        bandwidth=(dims, log_bandwidth.exp().numpy()),
        kernel_shape=(dims, log_shape.exp().numpy()),
        width=(dims, kernel_width(kernel).numpy()),
        bandwidth_identified=(dims, solution.identified[..., 0]),
        shape_identified=(dims, solution.identified[..., 1]),
    )


@standard_torch()
def fit_kernel(run: xr.Dataset, *, device: str | torch.device | None = None) -> xr.Dataset:
    """The bandwidth and shape whose KDE of the n samples seen is nearest, in Hellinger distance, to each density.

    At small n or small shape very different bandwidths fit equally well. Compare `width`, the kernel's mean absolute
    offset, which stays finite. The fit describes a density only as far as its `residual` is small.

    Args:
        run: Any result with `pdf` and `samples`, a whole sweep included. Its dimensions are kept.
        device: Where to compute. The default is the CPU.

    Returns:
        `bandwidth`, `kernel_shape`, `width`, `residual` and `on_bound` `[..., prompt, n]`, and the fitted `pdf`, so the
        fit is itself a trajectory. `bandwidth_identified` and `shape_identified` are False at n = 0, on a bound, and
        where a value 10% away fits as well to within rounding: such a value says nothing about the density.
        `observed_pdf` is what was fitted; `schedule` needs it for its null.

    Raises:
        InputError: If `run` holds no densities, or they no longer match its samples.
    """
    run = as_trajectory(run)
    solution = fit_account(run, kernel_account(run.sizes["bin"]), device)
    return with_kernel(solution).assign(observed_pdf=run["pdf"].variable)
