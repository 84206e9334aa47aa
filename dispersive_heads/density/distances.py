"""Distances between binned densities. Each takes arrays that broadcast, with the bins last."""

import numpy as np
from jaxtyping import Float
from scipy import special

Density = Float[np.ndarray, "... bin"]
PerDensity = Float[np.ndarray, "..."]


def hellinger(p: Density, q: Density) -> PerDensity:
    """In [0, 1]; the paper's Eq. 2, with its factor of one half."""
    # Differences keep their precision for close densities, where 1 - sum(sqrt(pq)) cancels.
    return np.sqrt(np.square(np.sqrt(p) - np.sqrt(q)).sum(-1) / 2)


def cross_entropy(truth: Density, estimate: Density) -> PerDensity:
    """In nats."""
    return -special.xlogy(truth, estimate).sum(-1)


def kl_divergence(truth: Density, estimate: Density) -> PerDensity:
    """In nats; infinite where the estimate has an empty bin that the truth does not."""
    return special.rel_entr(truth, estimate).sum(-1)


def squared_error(p: Density, q: Density) -> PerDensity:
    """Integrated over a domain measured in bins."""
    return np.square(p - q).sum(-1)
