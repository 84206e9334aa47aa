"""Whether two ways to work out one layer's activation give the same, up to rounding."""

import torch
from torch import Tensor

ROUNDINGS = 8
LEAST_TOLERANCE = 1e-3


def tolerance(dtype: torch.dtype) -> float:
    """Relative to the activation's length."""
    return max(LEAST_TOLERANCE, ROUNDINGS * torch.finfo(dtype).eps)


def agree(ours: Tensor, models: Tensor) -> bool:
    return bool((ours.float() - models.float()).norm() <= tolerance(models.dtype) * models.float().norm())
