"""Every interval across prompts. Each records its kind and the number of prompts behind it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from scipy import stats

CONFIDENCE = 0.95
# A head's effects are skewed across prompts, and a plain t interval covers as little as 91% of them on few prompts.
SKEW_ALLOWANCE = 4
ENDS = ("", "_low", "_high")
"""How the names of an estimate's three variables end."""
Summary = Float[np.ndarray, "..."]


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. Unpacks as `value, low, high`."""

    value: Summary
    low: Summary
    high: Summary
    kind: str
    prompts: int

    def __iter__(self) -> Iterator[Summary]:
        return iter((self.value, self.low, self.high))

    def map(self, increasing: Callable[[Summary], Summary]) -> "Estimate":
        """The same estimate on another scale."""
        return replace(self, value=increasing(self.value), low=increasing(self.low), high=increasing(self.high))


def with_interval(name: str, dims: tuple[str, ...], estimate: Estimate) -> dict[str, tuple]:
    """The variables `name`, `name_low` and `name_high`. The first has the attributes `interval` and `prompts`."""
    return {
        name: (dims, estimate.value, {"interval": estimate.kind, "prompts": estimate.prompts}),
        f"{name}_low": (dims, estimate.low),
        f"{name}_high": (dims, estimate.high),
    }


def known_mean(values: Float[np.ndarray, "... item"]) -> Summary:
    """The mean over the last axis of what is not NaN; NaN, and no warning, where nothing is."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, -1) / (~np.isnan(values)).sum(-1)


def _quantile(count: int | np.ndarray) -> Summary:
    """Student's, at a level that is stricter the fewer the prompts: 97.5% for 4, 96% for 16, 95.3% for 64."""
    tail = (1 - CONFIDENCE) / 2 * count / (count + SKEW_ALLOWANCE)
    return stats.t.isf(tail, count - 1)


def mean_interval(values: Float[np.ndarray, "... prompt"]) -> Estimate:
    """The mean and its t interval, which covers better than a bootstrap on few prompts. NaN for one prompt."""
    mean, count = known_mean(values), (~np.isnan(values)).sum(-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        error = np.sqrt(known_mean((values - mean[..., None]) ** 2) / (count - 1))
    margin = error * _quantile(count)
    return Estimate(mean, mean - margin, mean + margin, "widened Student t", values.shape[-1])


def ratio_interval(
    numerator: Float[np.ndarray, "... prompt"], denominator: Float[np.ndarray, "... prompt"]
) -> Estimate:
    """A ratio of two means, and Fieller's interval: every r at which `numerator - r * denominator` may have mean zero.

    Where the denominator's own interval holds zero, no ratio can be ruled out, and the interval is infinite.
    """
    numerator, denominator = np.broadcast_arrays(numerator, denominator)
    count, above, below = numerator.shape[-1], numerator.mean(-1), denominator.mean(-1)

    with np.errstate(invalid="ignore", divide="ignore"):

        def covariance(first: np.ndarray, second: np.ndarray) -> Summary:
            """Of the two means, in units of the squared t quantile."""
            deviations = (first - first.mean(-1, keepdims=True)) * (second - second.mean(-1, keepdims=True))
            return deviations.mean(-1) / np.float64(count - 1) * _quantile(count) ** 2

        # The ends are the roots of square * r^2 - 2 * cross * r + constant.
        square = below**2 - covariance(denominator, denominator)
        cross = above * below - covariance(numerator, denominator)
        constant = above**2 - covariance(numerator, numerator)
        margin = np.where(square <= 0, np.inf, np.sqrt((cross**2 - square * constant).clip(0)) / square)
        centre = np.where(square <= 0, 0, cross / square)
        return Estimate(above / below, centre - margin, centre + margin, "Fieller", count)


def jackknife_interval(value: Summary, left_out: Float[np.ndarray, "fold ..."], prompts: int) -> Estimate:
    """For a statistic that is no mean. `left_out` holds its value without each fold of the prompts in turn."""
    folds = len(left_out)
    margin = _quantile(folds) * np.sqrt((folds - 1) * left_out.var(0))
    return Estimate(value, value - margin, value + margin, "jackknife", prompts)


def p_from_interval(value: Summary, high: Summary, count: int) -> Summary:
    """The two-sided p-value against zero that goes with a t or jackknife interval over `count` prompts or folds."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return 2 * stats.t.sf(abs(value) / (high - value) * _quantile(count), count - 1)
