"""Which rival accounts fit a trajectory clearly better, or worse, than the kernel."""

import xarray as xr

from dispersive_heads.stats.intervals import known_mean
from dispersive_heads.stats.simultaneous import surely_above_zero

# A Hellinger distance. An account that contains the kernel is never worse, so a trifle would otherwise count.
LEAST_ADVANTAGE = 0.002


def with_verdicts(compared: xr.Dataset) -> xr.Dataset:
    """Add `beats_kernel[account]` and `loses_to_kernel[account]` to a result of `compare_accounts`.

    They go by the carried residual, which gives an account no credit for having more parameters.
    """
    residual = known_mean(compared["carried_residual"].transpose("account", "prompt", "n").values)
    advantage = residual[compared["account"].values == "kernel"] - residual
    return compared.assign(
        beats_kernel=("account", surely_above_zero(advantage, least=LEAST_ADVANTAGE)),
        loses_to_kernel=("account", surely_above_zero(-advantage, least=LEAST_ADVANTAGE)),
    )
