"""Checks on the bare arrays that users pass: numbers, bins, probabilities and sizes."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from dispersive_heads.density.memory import free_host_bytes
from dispersive_heads.errors import InputError

BINS_FOR_DIGITS = {1: 10, 2: 100, 3: 1000}
MAX_RESULT_BYTES = 16 * 2**30


def bins_for(digits: int) -> int:
    if digits not in BINS_FOR_DIGITS:
        raise InputError(f"digits must be 1, 2 or 3, not {digits!r}")
    return BINS_FOR_DIGITS[digits]


def digits_for(bins: int) -> int:
    if bins not in BINS_FOR_DIGITS.values():
        raise InputError(f"a density needs 10, 100 or 1000 bins, not {bins}")
    return len(str(bins - 1))


def check_size(what: str, *shape: int) -> None:
    """Refuse, before any work, a float64 result that is too large to hold."""
    size = 8 * np.prod(shape, dtype=float)
    if size > MAX_RESULT_BYTES:
        cause = f"over the limit of {MAX_RESULT_BYTES // 2**30} GiB"
    elif size > 2**28 and size > (free := free_host_bytes()) / 2:
        cause = f"over half of the {free / 2**30:.1f} GiB that are free"
    else:
        return
    raise InputError(f"{what} would take {size / 2**30:,.1f} GiB, {cause}; ask for fewer prompts or lengths at a time")


def as_numbers(name: str, values: Any) -> Float[np.ndarray, "..."]:
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries")
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} must be numbers in rows of equal length") from None
    if array.dtype.kind not in "iuf":
        for item in array.ravel().tolist():
            if type(item) not in (int, float):
                raise InputError(f"{name} must be numbers, not {item!r}")
    return array.astype(float)


def as_probabilities(name: str, values: Any) -> Float[np.ndarray, "... bin"]:
    """Rows of bin probabilities. Rounding in their sums is removed; anything larger is an error."""
    array = as_numbers(name, values)
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{name} is empty")
    digits_for(array.shape[-1])
    if (bad := ~np.isfinite(array) | (array < 0)).any():
        raise InputError(f"{name} must be finite and non-negative, not {array[bad][0]}")
    total = array.sum(-1, keepdims=True)
    if (off := abs(total - 1) > 1e-2).any():
        raise InputError(f"{name} must sum to 1 over its bins, not {total[off][0]:.6g}")
    return array / total


def as_bin_numbers(samples: ArrayLike, bins: int) -> Int[np.ndarray, "prompt sample"]:
    values = as_numbers("samples", samples)
    if values.ndim not in (1, 2):
        raise InputError(f"samples must have shape [sample] or [prompt, sample], not {values.shape}")
    if values.size == 0:
        raise InputError("samples is empty")
    values = np.atleast_2d(values)
    for bad, cause in (
        (np.isnan(values), "not a number"),
        ((values < 0) | (values >= bins), f"outside 0..{bins - 1}"),
        (values != np.floor(values), "not a whole number"),
    ):
        if bad.any():
            prompt, sample = np.argwhere(bad)[0]
            raise InputError(f"sample {sample} of prompt {prompt} is {values[prompt, sample]:.15g}: {cause}")
    return values.astype(np.int64)
