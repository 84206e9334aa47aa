"""Intervals for a mean across prompts."""

import numpy as np
from jaxtyping import Float
from scipy import stats

CONFIDENCE = 0.95
Summary = Float[np.ndarray, "..."]


def known_mean(values: Float[np.ndarray, "... item"]) -> Summary:
    """The mean over the last axis of what is not NaN; NaN, and no warning, where nothing is."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, -1) / (~np.isnan(values)).sum(-1)


def mean_interval(values: Float[np.ndarray, "... prompt"]) -> tuple[Summary, Summary, Summary]:
    """The mean and its Student t interval, which covers better than a bootstrap on few prompts. NaN for one prompt."""
    mean, count = known_mean(values), (~np.isnan(values)).sum(-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        error = np.sqrt(known_mean((values - mean[..., None]) ** 2) / (count - 1))
    half_width = error * stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)
    return mean, mean - half_width, mean + half_width


def ratio_interval(
    numerator: Float[np.ndarray, "... prompt"], denominator: Float[np.ndarray, "prompt"], seed: int
) -> tuple[Summary, Summary, Summary]:
    """A ratio of two means, and its percentile bootstrap interval over the prompts."""
    ratio = numerator.mean(-1) / denominator.mean()
    if len(denominator) < 2:
        return ratio, ratio * np.nan, ratio * np.nan
    interval = stats.bootstrap(
        (numerator, np.broadcast_to(denominator, numerator.shape)),
        lambda above, below, axis: above.mean(axis) / below.mean(axis),
        paired=True,
        axis=-1,
        method="percentile",
        n_resamples=2000,
        batch=200,
        confidence_level=CONFIDENCE,
        rng=seed,
    ).confidence_interval
    return ratio, interval.low, interval.high


def with_interval(name: str, dims: tuple[str, ...], summary: tuple[Summary, Summary, Summary]) -> dict[str, tuple]:
    """The variables `name`, `name_low` and `name_high` of a Dataset."""
    return {name + suffix: (dims, part) for suffix, part in zip(("", "_low", "_high"), summary, strict=True)}
