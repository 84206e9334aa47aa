"""Densities to draw prompts from. Bin i covers [i, i + 1), so a sample is a continuous draw, floored.

A parameter given as `(low, high)` is drawn afresh, uniformly, for each prompt.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import stats

from dispersive_heads.density.samples import as_numbers, as_samples, bins_for, check_size, digits_for
from dispersive_heads.errors import InputError, finite_number, whole_number

Parameter = float | tuple[float, float]
Weights = Float[np.ndarray, "bin"]

MAX_PROMPTS = 100_000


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
        if whole_number("prompts", prompts) > MAX_PROMPTS:
            raise InputError(f"{prompts:,} prompts are over the limit of {MAX_PROMPTS:,}")
        check_size("the samples", prompts, whole_number("the sample count", count))
        values, truths = [], []
        for rng in np.random.default_rng(whole_number("seed", seed, least=0)).spawn(prompts):
            truths.append(self._draw(rng))
            values.append(rng.choice(len(truths[-1]), size=count, p=truths[-1]))
        return as_samples(values, truths).assign_attrs(target=self.name, seed=seed)


def binned(distribution: Any, bins: int, *parameters: Any) -> Float[np.ndarray, "... bin"]:
    """The mass that a continuous `scipy.stats` distribution gives each bin. Freezing one takes ten times as long."""
    edges = np.arange(bins + 1)
    below, above = distribution.cdf(edges, *parameters), distribution.sf(edges, *parameters)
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
        lambda rng: binned(stats.norm, bins, rng.uniform(*means), rng.uniform(*sds)),
    )


def uniform(low: Parameter = 39.29, high: Parameter = 60.71, *, digits: int = 2) -> Target:
    """Flat on [low, high): `uniform(40, 60)` gives the numbers 40 to 59."""
    bins, lows, highs = bins_for(digits), _range("low", low), _range("high", high)
    if lows[1] >= highs[0]:
        raise InputError(f"low must be below high, not low={low} and high={high}")

    def weights(rng: np.random.Generator) -> Weights:
        start = rng.uniform(*lows)
        return binned(stats.uniform, bins, start, rng.uniform(*highs) - start)

    return Target(f"uniform(low={low}, high={high})", weights)


def student_t(
    dof: float, centre: float = 50, scale: float = 10, *, support: tuple[int, int] | None = None, digits: int = 2
) -> Target:
    """The paper's Eq. 21, in `(x - centre) / scale`, cut to the bins `support[0]..support[1]` if those are given."""
    shape = finite_number("dof", dof, positive=True), finite_number("centre", centre)
    weights = binned(stats.t(*shape, finite_number("scale", scale, positive=True)), bins_for(digits))
    if support is not None:
        first, last = _range("support", support)
        weights = weights * ((np.arange(len(weights)) >= first) & (np.arange(len(weights)) <= last))
    return Target(f"student_t(dof={dof}, centre={centre}, scale={scale}, support={support})", lambda _: weights)


def skewed(location: Parameter = 40, scale: Parameter = 12, skew: Parameter = 5, *, digits: int = 2) -> Target:
    """A skew-normal density; a positive `skew` gives the long tail on the right."""
    bins, ranges = (
        bins_for(digits),
        (_range("skew", skew), _range("location", location), _range("scale", scale, positive=True)),
    )
    return Target(
        f"skewed(location={location}, scale={scale}, skew={skew})",
        lambda rng: binned(stats.skewnorm, bins, *(rng.uniform(*each) for each in ranges)),
    )


def mixture(components: Sequence[Target], weights: ArrayLike | None = None) -> Target:
    """Any targets, mixed; evenly by default."""
    parts = list(components) if isinstance(components, Sequence) else []
    if not parts or not all(isinstance(part, Target) for part in parts):
        raise InputError("components must be a list of targets, such as [gaussian(30, 3), gaussian(70, 3)]")
    shares = np.ones(len(parts)) if weights is None else _weights("weights", weights)
    if len(shares) != len(parts):
        raise InputError(f"weights has {len(shares)} entries for {len(parts)} components")
    if len(sizes := {len(part._draw(np.random.default_rng(0))) for part in parts}) > 1:
        raise InputError(f"the components' bins differ: {sorted(sizes)}")
    return Target(
        f"mixture([{', '.join(part.name for part in parts)}], weights={shares.round(4).tolist()})",
        lambda rng: shares @ np.array([part._draw(rng) for part in parts]),
    )


def from_scipy(distribution: Any, *, digits: int = 2) -> Target:
    """A frozen `scipy.stats` distribution, continuous or discrete, in units of bins."""
    if not hasattr(distribution, "dist") or not hasattr(distribution, "cdf"):
        raise InputError(f"expected a frozen distribution, such as scipy.stats.gamma(9, scale=4), not {distribution!r}")
    arguments = [*map(str, distribution.args), *(f"{key}={value}" for key, value in distribution.kwds.items())]
    name, bins = f"{distribution.dist.name}({', '.join(arguments)})", bins_for(digits)
    weights = distribution.pmf(np.arange(bins)) if hasattr(distribution, "pmf") else binned(distribution, bins)
    if np.isnan(weights).any():
        raise InputError(f"{name} has invalid parameters")
    return Target(name, lambda _: weights)


def from_weights(weights: ArrayLike) -> Target:
    """Any 10, 100 or 1,000 non-negative bin weights."""
    shares = _weights("weights", weights)
    digits_for(len(shares))
    return Target("from_weights", lambda _: shares)


def _weights(name: str, values: ArrayLike) -> Weights:
    weights = as_numbers(name, values)
    if weights.ndim != 1:
        raise InputError(f"{name} must be one list of numbers, not shape {weights.shape}")
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise InputError(f"{name} must be finite and non-negative, not {weights[bad][0]}")
    if not weights.any():
        raise InputError(f"{name} has no mass: all are zero")
    return weights / weights.sum()


def gaussian_process(correlation_length: float = 0.1, *, seed: int | None = None, digits: int = 2) -> Target:
    """The paper's random densities (A.9): a `process_draw`, less its minimum, under a half sine over bins 12..87.

    The correlation length is a share of the domain. With a `seed` there is one density; without, one per prompt.
    """
    bins, factor = bins_for(digits), _process_factor(correlation_length, bins_for(digits))
    window = np.sin(np.pi * (((np.arange(bins) + 0.5) / bins - 0.12) / 0.76).clip(0, 1)).round(12)

    def weights(rng: np.random.Generator) -> Weights:
        draw = factor @ (rng if seed is None else np.random.default_rng(seed)).normal(size=bins)
        return (draw - draw.min()) * window

    return Target(f"gaussian_process(correlation_length={correlation_length}, seed={seed})", weights)


def _process_factor(correlation_length: float, points: int) -> Float[np.ndarray, "point point"]:
    x = (np.arange(points) + 0.5) / points / finite_number("correlation_length", correlation_length, positive=True)
    return np.linalg.cholesky(np.exp(-((x - x[:, None]) ** 2) / 2) + 1e-10 * np.eye(points))


def process_draw(correlation_length: float, *, seed: int = 0, digits: int = 2) -> Weights:
    """A unit-variance, squared-exponential Gaussian process at the bin centres of [0, 1]."""
    return _process_factor(correlation_length, bins_for(digits)) @ np.random.default_rng(seed).normal(size=10**digits)


def curvature(heights: ArrayLike) -> Float[np.ndarray, "..."]:
    """The mean squared second derivative of a function sampled evenly over [0, 1] (the paper's Eq. 19).

    For a density, pass `pdf * len(pdf)`.
    """
    values = as_numbers("heights", heights)
    return np.square(np.diff(values, 2) * values.shape[-1] ** 2).mean(-1)


def expected_curvature(correlation_length: float) -> float:
    """The mean `curvature` of a `process_draw`, 3 / l^4. The paper's Eq. 20 is not this quantity."""
    return 3 / finite_number("correlation_length", correlation_length, positive=True) ** 4
