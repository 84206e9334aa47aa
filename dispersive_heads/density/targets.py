"""Densities to draw prompts from. Bin i covers [i, i + 1), so a sample is a continuous draw, floored.

A parameter given as `(low, high)` is drawn afresh, uniformly, for each prompt.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy import stats

from dispersive_heads.density.samples import as_samples, bins_for, check_size
from dispersive_heads.errors import InputError, finite_number, whole_number

Parameter = float | tuple[float, float]
Weights = Float[np.ndarray, "bin"]


@dataclass(frozen=True)
class Target:
    """A density, or a family from which each prompt gets its own."""

    name: str
    weights: Callable[[np.random.Generator], Weights] = field(repr=False)

    def __post_init__(self) -> None:
        self._draw(np.random.default_rng(0))

    def _draw(self, rng: np.random.Generator) -> Weights:
        weights = self.weights(rng)
        if not weights.sum() > 1e-9:
            raise InputError(f"{self.name} has no mass in 0..{len(weights) - 1}")
        return weights / weights.sum()

    @property
    def pdf(self) -> Weights:
        """Bin probabilities, renormalised over the domain."""
        first, second = (self._draw(np.random.default_rng(seed)) for seed in (0, 1))
        if not np.array_equal(first, second):
            raise InputError(f"{self.name} differs from prompt to prompt; read `truth` from its samples")
        return first

    def sample(self, count: int, *, prompts: int = 1, seed: int = 0) -> xr.Dataset:
        """`samples[prompt, sample]` and `truth[prompt, bin]`. Asking for more keeps the earlier ones."""
        check_size("the samples", whole_number("prompts", prompts), whole_number("the sample count", count) + 1000)
        values, truths = [], []
        for rng in np.random.default_rng(whole_number("seed", seed, least=0)).spawn(prompts):
            truths.append(self._draw(rng))
            values.append(rng.choice(len(truths[-1]), size=count, p=truths[-1]))
        return as_samples(values, truths).assign_attrs(target=self.name, seed=seed)


def binned(distribution: Any, bins: int) -> Float[np.ndarray, "... bin"]:
    """The mass that a continuous `scipy.stats` distribution gives each bin."""
    edges = np.arange(bins + 1)
    below, above = distribution.cdf(edges), distribution.sf(edges)
    # The CDF rounds to 1 in the upper tail, where the survival function still has digits.
    return np.where(below[..., 1:] <= 0.5, np.diff(below), -np.diff(above)).clip(0) + 0.0


def _range(name: str, value: Parameter, *, positive: bool = False) -> tuple[float, float]:
    ends = value if isinstance(value, tuple) and len(value) == 2 else (value, value)
    low, high = (finite_number(name, end, positive=positive) for end in ends)
    if low > high:
        raise InputError(f"the range of {name} must be (low, high), not {value}")
    return low, high


def gaussian(mean: Parameter = 50, sd: Parameter = 4.29, *, digits: int = 2) -> Target:
    bins, means, sds = bins_for(digits), _range("mean", mean), _range("sd", sd, positive=True)
    return Target(
        f"gaussian(mean={mean}, sd={sd})",
        lambda rng: binned(stats.norm(rng.uniform(*means), rng.uniform(*sds)), bins),
    )


def uniform(low: Parameter = 39.29, high: Parameter = 60.71, *, digits: int = 2) -> Target:
    """Flat on [low, high): `uniform(40, 60)` gives the numbers 40 to 59."""
    bins, lows, highs = bins_for(digits), _range("low", low), _range("high", high)
    if lows[1] >= highs[0]:
        raise InputError(f"low must be below high, not low={low} and high={high}")

    def weights(rng: np.random.Generator) -> Weights:
        start = rng.uniform(*lows)
        return binned(stats.uniform(start, rng.uniform(*highs) - start), bins)

    return Target(f"uniform(low={low}, high={high})", weights)
