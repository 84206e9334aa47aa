"""A sweep's verdicts: which effects are clear, and which sites lead."""

import numpy as np
import xarray as xr
from scipy import stats

from dispersive_heads.heads.ablate.loss import loss_measure
from dispersive_heads.stats.intervals import p_from_interval
from dispersive_heads.stats.significance import FALSE_DISCOVERY_RATE, q_values

# A distance is never below zero, and among hundreds of heads tiny effects have intervals that exclude zero by chance.
LEAST_SHARE_OF_LARGEST = 0.05


def with_verdicts(effects: xr.Dataset, least_share: float = LEAST_SHARE_OF_LARGEST) -> xr.Dataset:
    """Add `clear[..., measure]`, and `rank`: from 1, among the sites that clearly raise the loss, and else NaN.

    Among hundreds of sites some are clear by chance. `confirmed` marks the ranked ones that false-discovery control
    over all the ablated sites leaves.
    """
    site_dims = effects["broken"].dims
    effect = effects["effect"].where(effects["exact"] & ~effects["broken"])
    excludes_zero = (effects["effect_low"] > 0) | (effects["effect_high"] < 0)
    least = np.maximum(least_share * abs(effect).fillna(0).max(site_dims), effects["noise_floor"].fillna(0))
    clear = excludes_zero & (abs(effect) > least)
    raises_loss = effect.where(clear & (effect > 0)).sel(measure=loss_measure(effects), drop=True)
    rank = stats.rankdata(-raises_loss.values.ravel(), "ordinal", nan_policy="omit").astype(float)
    loss, high = (each.sel(measure=loss_measure(effects)).values for each in (effect, effects["effect_high"]))
    q, rank = q_values(p_from_interval(loss, high, effects.sizes["prompt"])), rank.reshape(raises_loss.shape)
    confirmed = ~np.isnan(rank) & (q <= FALSE_DISCOVERY_RATE)
    return effects.assign(clear=clear, rank=(raises_loss.dims, rank), confirmed=(raises_loss.dims, confirmed))
