"""How the fitted kernel changes with n, beside a null whose kernel does not change at all."""

from itertools import pairwise

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from dispersive_heads.density.distances import cross_entropy, hellinger
from dispersive_heads.density.estimators import kde
from dispersive_heads.density.fit import fit_kernel
from dispersive_heads.density.formula.evaluation import formula_pdf
from dispersive_heads.density.formula.search import Problem, best_fit, refit
from dispersive_heads.density.formula.terms import NULL
from dispersive_heads.density.kernel import log_width
from dispersive_heads.density.samples import as_trajectory, bin_counts, next_sample, truth_by_length
from dispersive_heads.density.uncertainty import PARAMETERS, as_fit
from dispersive_heads.errors import InputError, whole_number
from dispersive_heads.stats.intervals import known_mean, mean_interval, with_interval
from dispersive_heads.stats.simultaneous import surely_above_zero

Variables = dict[str, tuple]
Ranges = list[tuple[int, int]]

# A range of n spans this factor: one doubling gives too noisy a slope, and many hide a bend.
RANGE_FACTOR = 4
# A quarter of the classical power. The null is never exact, so a smaller lead over it is not called narrowing.
LEAST_NARROWING = 0.05
# One power describes a curve if its ranges' exponents are no further apart than this.
SAME_POWER = 0.15
# In nats.
LEAST_EXCESS_LOSS = 0.01


def schedule(fit: xr.Dataset, *, first: int = 4) -> xr.Dataset:
    """The fitted kernel at each n, averaged over prompts, and whether it narrows.

    A fitted width also falls when a fixed kernel is mixed with a few uniform pseudo-counts, which the samples outweigh
    as n grows. That null is therefore fitted to the same densities and put through `fit_kernel` too. The model
    `beats_null` in a range of n if its width falls there, and faster than the null's. Its kernel `narrows` there if,
    besides, the null's own kernel narrows once it is free to and may add a Gaussian.

    An exponent is a slope against n on log axes. Each prompt gives one, in which every doubling of n counts the same,
    and intervals are across prompts, which must be independent. Verdicts hold for all ranges together.

    Args:
        fit: From `fit_kernel`. One that has no `observed_pdf` gets no null: `tested` is False.
        first: The least n that counts in exponents, verdicts and the null's fit.

    Returns:
        By `[n]`, the geometric means of `bandwidth`, `width` and `kernel_shape`, and the share `on_bound`. From `first`
        on, the mean `residual`, `bandwidth_exponent` and `width_exponent`; quote these only if `single_power`, and set
        only the bandwidth's against the classical -1/5. By `[range]`, from `range_first` to `range_last`,
        `range_bandwidth_exponent` and `range_width_exponent`. The null has the same with the prefix `null_`.

        Also by `[range]`: `exponent_gap`, the width's exponent less the null's, and those two verdicts;
        `excess_loss`, the cross-entropy less that of Silverman's KDE, and the verdict `worse_than_silverman`. The loss
        is to the truth or else the next sample. That KDE gets one uniform pseudo-count, as its tails are empty.

    Raises:
        InputError: If `fit` is no fit of one trajectory, or has no length above 0.
    """
    fit = as_fit(fit).sortby("n")
    fit = fit.isel(n=fit["n"].values > 0)
    if not fit.sizes["n"]:
        raise InputError("there is no fitted kernel at n = 0; the fit needs a longer length")
    lengths = fit["n"].values
    ranges = _ranges(lengths[lengths >= min(whole_number("first", first), lengths[-1])])
    variables: Variables = {"on_bound": ("n", fit["on_bound"].values.mean(0))} | _curves(fit, ranges)
    variables |= with_interval(
        "residual", (), mean_interval(fit["residual"].values[:, lengths >= ranges[0][0]].mean(1))
    )
    exponents = known_mean(_exponents(fit, "bandwidth", ranges))
    variables["single_power"] = (), np.ptp(exponents) <= SAME_POWER
    variables["tested"] = (), "observed_pdf" in fit and fit.sizes["prompt"] > 1 and ranges[0][0] < ranges[0][1]
    variables["narrows"] = "range", np.zeros(len(ranges), bool)
    if "observed_pdf" in fit:
        run = as_trajectory(fit.assign(pdf=fit["observed_pdf"]), "the fit")
        variables |= _against_null(run, fit, ranges) | _against_silverman(run, ranges)
    starts, ends = np.transpose(ranges)
    labels = [f"{start} to {end}" for start, end in ranges]
    coordinates = {"n": lengths, "range": labels, "range_first": ("range", starts), "range_last": ("range", ends)}
    return xr.Dataset(variables, coordinates, fit.attrs | {"prompts": fit.sizes["prompt"], "bins": fit.sizes["bin"]})


def _ranges(lengths: Int[np.ndarray, "n"]) -> Ranges:
    """Neighbouring ranges share an end. A last one shorter than a doubling joins the one before."""
    ends = [int(lengths[0])]
    for length in lengths[1:-1].tolist():
        if RANGE_FACTOR * ends[-1] <= length <= lengths[-1] / 2:
            ends.append(length)
    return list(pairwise([*ends, int(lengths[-1])]))


def _curves(fit: xr.Dataset, ranges: Ranges, prefix: str = "") -> Variables:
    variables: Variables = {}
    for name in (*PARAMETERS, "width"):
        logs = log_width(fit[name].values)
        variables |= with_interval(prefix + name, ("n",), mean_interval(logs.T).map(np.exp))
    for name in ("bandwidth", "width"):
        overall, by_range = _exponents(fit, name, [(ranges[0][0], ranges[-1][1])])[0], _exponents(fit, name, ranges)
        variables |= with_interval(f"{prefix}{name}_exponent", (), mean_interval(overall))
        variables |= with_interval(f"{prefix}range_{name}_exponent", ("range",), mean_interval(by_range))
    return variables


def _exponents(fit: xr.Dataset, name: str, ranges: Ranges) -> Float[np.ndarray, "range prompt"]:
    """A bandwidth on a bound is left out. The width is finite there, and stays in."""
    lengths, logs = fit["n"].values, log_width(fit[name].values)
    known = ~fit["on_bound"].values | (name == "width")
    slopes = np.full((len(ranges), len(logs)), np.nan)
    for index, prompt in np.ndindex(slopes.shape):
        used = known[prompt] & (lengths >= ranges[index][0]) & (lengths <= ranges[index][1])
        if used.sum() > 1:
            x = np.log(lengths[used])
            slopes[index, prompt] = np.polyfit(x, logs[prompt, used], 1, w=np.sqrt(np.gradient(x)))[0]
    return slopes


def _against_null(run: xr.Dataset, fit: xr.Dataset, ranges: Ranges) -> Variables:
    counted = run["n"].values >= ranges[0][0]
    problem = Problem.of(run.isel(n=counted))
    numbers = best_fit(problem, NULL)
    pdf = formula_pdf(numbers, bin_counts(run["samples"].values, run["n"].values, run.sizes["bin"]))
    null = fit_kernel(run.assign(pdf=run["pdf"].copy(data=pdf)))
    exponent = _exponents(fit, "width", ranges)
    gap = exponent - _exponents(null, "width", ranges)
    falls, faster = (surely_above_zero(-each, least=LEAST_NARROWING) for each in (exponent, gap))
    narrows = beats_null = falls & faster
    if beats_null.any():
        # A fixed kernel plus one Gaussian also beats the null in places, merely because the null fits it badly.
        freed = refit(problem, [*NULL, "gaussian", "narrowing"], numbers)
        narrows = beats_null & (freed["width_power_of_n"] <= -LEAST_NARROWING)
    return (
        _curves(null, ranges, "null_")
        | with_interval("null_residual", (), mean_interval(hellinger(run["pdf"].values, pdf)[:, counted].mean(1)))
        | with_interval("exponent_gap", ("range",), mean_interval(gap))
        | {"beats_null": ("range", beats_null), "narrows": ("range", narrows)}
    )


def _against_silverman(run: xr.Dataset, ranges: Ranges) -> Variables:
    lengths, bins = run["n"].values, run.sizes["bin"]
    seen = lengths[:, None]
    silverman = (seen * kde(run, "silverman", lengths=lengths)["pdf"].values + 1 / bins) / (seen + 1)
    target = truth_by_length(run) if "truth" in run else next_sample(run["samples"].values, lengths, bins)
    excess = cross_entropy(target, run["pdf"].values) - cross_entropy(target, silverman)
    by_range = np.array([known_mean(excess[:, (lengths >= start) & (lengths <= end)]) for start, end in ranges])
    with np.errstate(invalid="ignore"):  # a density with empty bins has an infinite loss, and no interval
        worse = surely_above_zero(by_range, least=LEAST_EXCESS_LOSS) | np.isinf(by_range).any(1)
        estimate = mean_interval(by_range)
    return with_interval("excess_loss", ("range",), estimate) | {"worse_than_silverman": ("range", worse)}
