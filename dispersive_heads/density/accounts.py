"""Parametric accounts of a predicted density, in the form that the solver takes."""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.density.kernel import bespoke_kernel, neighbour_counts, normalised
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


def linear_axis(low: float, high: float, points: int) -> Float[Tensor, "point"]:
    return torch.linspace(low, high, points, dtype=torch.float64)


def _kernel_with(bins: int, axis: Float[Tensor, "point"], reshape: Callable[[Tensor, Tensor], Tensor]) -> Account:
    """The bespoke KDE, then a function of it and of a third parameter."""
    kernel = kernel_account(bins)
    return Account(
        axes=(log_axis(0.1, 10 * bins, 25), log_axis(0.1, 10, 9), axis),
        summarise=kernel.summarise,
        weights=lambda neighbours, at: reshape(normalised(kernel.weights(neighbours, at)), at[..., 2:]),
    )


def floor_account(bins: int) -> Account:
    """Mixed with the uniform density; the third parameter is the logit of that share."""
    return _kernel_with(bins, linear_axis(-12, 6, 10), lambda pdf, logit: pdf + logit.exp() / bins)


def temperature_account(bins: int) -> Account:
    """Raised to the power 1 / T, as flatter logits would do; the third parameter is log T."""
    return _kernel_with(bins, log_axis(1 / 8, 8, 7), lambda pdf, log_t: (pdf / pdf.amax(-1, True)) ** (-log_t).exp())
