"""Parametric accounts of a predicted density, in the form that the solver takes."""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.density.kernel import bespoke_kernel, neighbour_counts
from dispersive_heads.density.solver import Account


def log_axis(low: float, high: float, points: int) -> Float[Tensor, "point"]:
    return torch.linspace(math.log(low), math.log(high), points, dtype=torch.float64)


def seen_counts(
    samples: Int[Tensor, "context sample"], lengths: Int[Tensor, "context"], bins: int
) -> Float[Tensor, "context bin"]:
    seen = torch.arange(samples.shape[1], device=samples.device) < lengths[:, None]
    return samples.new_zeros(len(samples), bins, dtype=torch.float64).scatter_add_(1, samples, seen.double())


def kernel_account(bins: int) -> Account:
    """The bespoke KDE, with parameters log bandwidth and log shape."""
    return Account(
        axes=(log_axis(0.1, 10 * bins, 41), log_axis(0.1, 10, 13)),
        summarise=lambda samples, lengths: neighbour_counts(seen_counts(samples, lengths, bins)),
        weights=lambda neighbours, at: bespoke_kernel(at[..., 0], at[..., 1], bins) @ neighbours,
    )
