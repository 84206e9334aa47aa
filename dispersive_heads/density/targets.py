"""Densities to draw prompts from. Bin i covers [i, i + 1), so a sample is a continuous draw, floored.

A parameter given as `(low, high)` is drawn afresh, uniformly, for each prompt.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import stats

from dispersive_heads.density.arrays import as_numbers, bins_for, digits_for
from dispersive_heads.density.sampling import ChangingTarget, Process, Target, Weights, shared_bins
from dispersive_heads.errors import InputError, finite_number, whole_number

Parameter = float | tuple[float, float]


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
    """A normal density, cut to the domain. A parameter given as `(low, high)` is drawn afresh for each prompt."""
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
    if changing := [part.name for part in parts if isinstance(part, ChangingTarget)]:
        raise InputError(f"{changing[0]} changes with n, so it cannot be mixed")
    shared_bins(parts)
    return Target(
        f"mixture([{', '.join(part.name for part in parts)}], weights={shares.round(4).tolist()})",
        lambda rng: shares @ np.array([part._draw(rng) for part in parts]),
    )


def assorted(*, digits: int = 2) -> Target:
    """Each prompt is of one of four families, with equal chances, so that what is fitted to them suits no one shape.

    In a domain of 100 bins they are Gaussians centred in 15..85 with sd 1.5 to 12; Gaussians in 25..75 with sd 2 to 8;
    uniforms of half-width 4 to 30, anywhere in the domain; and two modes, in 10..45 and 55..90, with sd 2 to 6.
    """
    bins = bins_for(digits)
    unit = bins / 100

    def bell(centre: tuple[float, float], sd: tuple[float, float]) -> Target:
        return gaussian((centre[0] * unit, centre[1] * unit), (sd[0] * unit, sd[1] * unit), digits=digits)

    def flat(rng: np.random.Generator) -> Weights:
        length = 2 * rng.uniform(4, 30) * unit
        return binned(stats.uniform, bins, rng.uniform(0, bins - length), length)

    two_modes = mixture([bell((10, 45), (2, 6)), bell((55, 90), (2, 6))])
    families = [bell((15, 85), (1.5, 12)), bell((25, 75), (2, 8)), Target("flat", flat), two_modes]
    return Target("assorted()", lambda rng: families[rng.integers(len(families))]._draw(rng))


def switch(before: Target, after: Target, at: int) -> Target:
    """The first `at` samples come from `before` and the rest from `after`, so the truth is `after` from n = `at` on.

    Raises:
        InputError: If either is no target, their bins differ, or `at` is below 1.
    """
    if not isinstance(before, Target) or not isinstance(after, Target):
        raise InputError("switch takes two targets and a length, such as switch(gaussian(30, 3), gaussian(70, 3), 20)")
    shared_bins([before, after])
    at = whole_number("at", at)

    def process(rng: np.random.Generator) -> Process:
        first, second = before._process(rng), after._process(rng)
        return lambda seen: first(seen) if len(seen) < at else second(seen)

    return ChangingTarget(f"switch({before.name}, {after.name}, at={at})", before.weights, process)


def markov(transitions: ArrayLike, start: ArrayLike | None = None) -> Target:
    """A Markov chain over the bins: the truth at n is the row of `transitions` for the last sample seen.

    Args:
        transitions: `[bin, bin]` non-negative weights, from the row's bin to the column's. Rows are normalised.
        start: Weights of the first sample. The default is uniform.

    Raises:
        InputError: If `transitions` is not square with 10, 100 or 1,000 rows, or a row has no mass.
    """
    matrix = as_numbers("transitions", transitions)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"transitions must have shape [bin, bin], not {matrix.shape}")
    digits_for(len(matrix))
    rows = [_weights(f"row {index} of transitions", row) for index, row in enumerate(matrix)]
    first = _weights("start", np.ones(len(rows)) if start is None else start)
    if len(first) != len(rows):
        raise InputError(f"start has {len(first)} entries for {len(rows)} bins")
    return ChangingTarget("markov", lambda _: first, lambda _: lambda seen: rows[seen[-1]] if seen else first)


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
