"""Rival accounts of a trajectory. A falling bandwidth proves no kernel: exact counts plus a Gaussian give one."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
import xarray as xr

from dispersive_heads.density import accounts as families
from dispersive_heads.density.distances import hellinger
from dispersive_heads.density.fit import at_parameters, fit_account
from dispersive_heads.density.rival_verdicts import with_verdicts
from dispersive_heads.density.samples import as_trajectory
from dispersive_heads.density.solver import Account
from dispersive_heads.errors import one_of
from dispersive_heads.stats.intervals import known_mean, mean_interval, with_interval
from dispersive_heads.torch_state import standard_torch

ACCOUNTS: dict[str, Callable[[int], Account]] = {
    "kernel": families.kernel_account,
    "counts_and_gaussian": families.counts_and_gaussian_account,
    "digit_counts": families.digit_counts_account,
    "kernel_with_temperature": families.temperature_account,
    "kernel_with_floor": families.floor_account,
    "kernel_with_recency": families.recency_account,
}


@standard_torch()
def compare_accounts(
    run: xr.Dataset, accounts: Iterable[str] = tuple(ACCOUNTS), *, device: str | torch.device | None = None
) -> xr.Dataset:
    """`residual[account, prompt, n]` and the fitted `pdf`, all by the same solver and the same Hellinger loss.

    An account with more `parameters` fits better for that reason alone. `carried_residual` removes that edge: it scores
    each length with the parameters fitted at the length before. `advantage[account]` is the kernel's mean residual
    less the account's, with its interval across prompts; `carried_advantage` is the same for the carried residual.
    By that, `beats_kernel` and `loses_to_kernel` say which accounts are clearly better and clearly worse.

    `fitted[account, parameter, prompt, n]` holds the parameters by name, and NaN for those that an account lacks.

    Args:
        run: A trajectory.
        accounts: Names from `ACCOUNTS`. The kernel is always among them.
        device: Where to compute. The default is the CPU.

    Raises:
        InputError: If `run` is no trajectory, or an account is unknown.
    """
    run = as_trajectory(run, "the trajectory").sortby("n")
    asked = [accounts] if isinstance(accounts, str) else accounts
    names = list(dict.fromkeys(["kernel", *(one_of("an account", name, ACCOUNTS) for name in asked)]))
    fits, carried, named = [], [], []
    for name in names:
        account = ACCOUNTS[name](run.sizes["bin"])
        solution = fit_account(run, account, device)
        previous = np.roll(solution.parameters, 1, axis=1)
        previous[:, 0] = np.nan
        pdf = at_parameters(run, account, previous, account.density)
        fits.append(solution.result[["pdf", "residual", "on_bound"]])
        carried.append(hellinger(run["pdf"].values, pdf))
        named.append(account.named(torch.from_numpy(solution.parameters)))
    result = run.drop_vars("pdf").assign(xr.concat(fits, xr.Variable("account", names), data_vars="all").data_vars)
    labels = list(dict.fromkeys(label for each in named for label in each))
    lacking = np.full(run["pdf"].shape[:2], np.nan)
    fitted = [[each[label].numpy() if label in each else lacking for label in labels] for each in named]
    result = result.assign_coords(parameter=labels).assign(
        carried_residual=(("account", "prompt", "n"), np.array(carried)),
        parameters=("account", [len(each) for each in named]),
        fitted=(("account", "parameter", "prompt", "n"), np.array(fitted)),
    )
    for prefix in ("", "carried_"):
        residual = known_mean(result[f"{prefix}residual"].values)
        result = result.assign(with_interval(f"{prefix}advantage", ("account",), mean_interval(residual[0] - residual)))
    return with_verdicts(result)
