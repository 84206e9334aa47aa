"""Estimates in words."""

import numpy as np
import xarray as xr

from dispersive_heads.stats.intervals import ENDS


def stated(result: xr.Dataset, name: str, style: str = ".2f") -> str:
    """A scalar variable with its interval, such as "0.98 (95% interval 0.94 to 1.02)"."""
    value, low, high = (float(result[name + end]) for end in ENDS)
    style = style.replace(".", "z.")  # a value that rounds to zero has no minus sign
    if np.isnan(value):
        return "an undetermined amount"
    if np.isnan(low):
        return f"{value:{style}} (no interval)"
    if np.isinf(low) and np.isinf(high):
        return f"{value:{style}} (95% interval unbounded)"
    return f"{value:{style}} (95% interval {low:{style}} to {high:{style}})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
