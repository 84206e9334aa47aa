"""The error raised for bad input, and the checks that many functions share."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr


class InputError(ValueError):
    """Input that cannot give a right answer. The message is one line and names the cause."""


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def finite_number(name: str, value: Any, *, positive: bool = False) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or (positive and value <= 0):
        raise InputError(f"{name} must be a {'positive' if positive else 'finite'} number, not {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def require_result(result: Any, kind: str, *variables: str) -> "xr.Dataset":
    """`result` if it is a Dataset with these variables; `kind` tells the user where to get one."""
    import xarray as xr  # here, because the command line imports this module for --help

    if not isinstance(result, xr.Dataset):
        raise InputError(f"expected {kind}, not a {type(result).__name__}")
    if missing := [name for name in variables if name not in result.variables]:
        raise InputError(f"expected {kind}; this Dataset has no {missing[0]!r}")
    return result


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
