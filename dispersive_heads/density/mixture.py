"""Expectation-maximisation for many one-dimensional Gaussian mixtures at once, on bin counts."""

import numpy as np
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from dispersive_heads.density.targets import binned

STARTS = 6
MAX_STEPS = 500
# In nats per sample.
CONVERGED = 1e-7
BIN_VARIANCE = 1 / 12


def fit_mixtures(counts: Float[np.ndarray, "row bin"], components: int, seed: int) -> Float[np.ndarray, "row bin"]:
    """Each row's best mixture, binned and renormalised over the domain."""
    bins = counts.shape[-1]
    # Every row starts its means at the same quantiles, so its fit does not depend on the other rows.
    levels = torch.tensor(np.random.default_rng(seed).random((STARTS, components)))
    levels[0] = (torch.arange(components) + 0.5) / components
    parts = []
    for rows in torch.tensor(counts).split(max(1, 2**21 // (bins * STARTS * components))):
        weight, mean, variance = (each.numpy()[..., None] for each in _best_mixture(rows, levels).unbind(-1))
        parts.append((weight * binned(stats.norm(mean, np.sqrt(variance)), bins)).sum(1))
    mixed = np.concatenate(parts)
    return mixed / mixed.sum(-1, keepdims=True)


def _best_mixture(
    counts: Float[Tensor, "row bin"], levels: Float[Tensor, "start component"]
) -> Float[Tensor, "row component 3"]:
    """Weight, mean and variance."""
    occupied = counts.any(0)
    x, share = torch.arange(counts.shape[-1]).double()[occupied] + 0.5, counts[:, occupied] / counts.sum(-1, True)
    powers = torch.stack([torch.ones_like(x), x, x**2 + BIN_VARIANCE])

    mean = x[(share.cumsum(-1)[:, None, None] < levels[..., None]).sum(-1).clamp(max=len(x) - 1)]
    overall = share @ powers[2] - (share @ x) ** 2
    variance = (overall / levels.shape[1] ** 2).clamp(min=BIN_VARIANCE)[:, None, None].expand_as(mean)
    mixtures = torch.stack([torch.full_like(mean, 1 / levels.shape[1]), mean, variance], -1).flatten(0, 1)
    share = share.repeat_interleave(len(levels), dim=0)

    likelihood = torch.full((len(mixtures),), -torch.inf, dtype=x.dtype)
    active = torch.arange(len(mixtures))
    for _ in range(MAX_STEPS):
        weight, mean, variance = mixtures[active].unbind(-1)
        constant = weight.log() - (variance.log() + mean**2 / variance) / 2
        log_joint = torch.stack([constant, mean / variance, -0.5 / variance], -1) @ powers
        peak = log_joint.amax(1, keepdim=True)
        joint = (log_joint - peak).clamp_(min=-200).exp_()
        total, seen = joint.sum(1, keepdim=True), share[active, None]
        weight, first, second = ((joint * (seen / total)) @ powers.T).unbind(-1)
        mean = first / weight
        mixtures[active] = torch.stack([weight, mean, (second / weight - mean**2).clamp(min=BIN_VARIANCE)], -1)

        reached = (seen * (peak + total.log())).sum((1, 2))
        improving = reached - likelihood[active] > CONVERGED
        likelihood[active] = reached
        active = active[improving]
        if not len(active):
            break
    best = likelihood.view(len(counts), -1).argmax(1)
    return mixtures.unflatten(0, (len(counts), -1))[torch.arange(len(counts)), best]
