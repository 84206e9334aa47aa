"""Run a half-precision model in float32 arithmetic, with no float32 copy of it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

HALVES = (torch.bfloat16, torch.float16)


def widened(dtype: torch.dtype) -> AbstractContextManager:
    """Inside, each operation reads half-precision tensors as float32, and none makes a new one.

    Two sound implementations of a model differ in bfloat16 by as much as a dropped bias would make them. Widened, they
    agree to float32's rounding, and only the weight in use is held twice.
    """
    return _Widening() if dtype in HALVES else nullcontext()


class _Widening(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function.is_view:
            return function(*args, **kwargs or {})
        if function is torch.ops.aten.embedding.default:
            return _widen(function(*args, **kwargs or {}))  # the rows, not the whole table
        written = 1 if function._schema.is_mutable else 0
        return function(*args[:written], *tree_map(_widen, args[written:]), **tree_map(_widen, kwargs or {}))


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value
