"""Fit the formula, and judge it and each of its terms on prompts that the fit did not see."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from dispersive_heads.density.distances import hellinger
from dispersive_heads.density.fit import fit_kernel
from dispersive_heads.density.formula.evaluation import formula_pdf
from dispersive_heads.density.formula.search import (
    BOUNDS,
    MAX_LENGTHS,
    Curvature,
    Numbers,
    Problem,
    best_fit,
    curvature_at,
    refit,
)
from dispersive_heads.density.formula.terms import BLIND, TERMS, Parameter, chosen_terms, equation, parameters_of
from dispersive_heads.density.kernel import log_width
from dispersive_heads.density.samples import as_trajectory, log_spaced
from dispersive_heads.errors import InputError
from dispersive_heads.progress import progress_bar
from dispersive_heads.stats.intervals import Estimate, jackknife_interval, mean_interval, ratio_interval, with_interval
from dispersive_heads.stats.simultaneous import surely_above_zero

Variables = dict[str, tuple]

FOLDS = 8
# A term earns its place only if dropping it adds at least this much Hellinger distance.
LEAST_EARNED = 5e-4
# The account holds only if reading the samples removes at least this share of the distance to the densities.
LEAST_EXPLAINED = 0.25
# A number is free, and has no interval, unless the densities hold it this many times as firmly as the search's pull.
LEAST_FIRMNESS = 4


def fit_formula(run: xr.Dataset, terms: str | Iterable[str] = "all", *, progress: bool = True) -> xr.Dataset:
    """One closed form for all of a trajectory's densities, of at most 32 numbers shared by all prompts and lengths.

    The formula ignores the order of the samples, so fit it to densities averaged over orders where you can. Prompts
    must be independent, and should come from varied targets, such as `targets.assorted()`: on one target the digits'
    biases learn that target. It holds for lengths like those that were fitted. At most 24 of them are read.

    Args:
        run: A trajectory.
        terms: `"all"`; `"core"`, the five numbers of a fixed kernel with a pseudo-count; or a list of names, such as
            `["core", "narrowing"]`. A number's value depends on which other terms are there, so to compare
            `kernel_width` and `pseudo_count` between runs, use `"core"`.
        progress: Show a bar while the terms are tested.

    Returns:
        `value[parameter]`, with its `meaning` and its jackknife interval, from the fits `left_out[fold, parameter]`
        without each fold of the prompts. The attribute `equation` prints it; `estimators.formula` evaluates it.

        With two prompts or more it is `tested`, each prompt by the fit that left it out. `distance` is its mean
        Hellinger distance, `kde_distance` that of `fit_kernel`, and `distance_ratio` the first over the second.
        `explained` is the share that it removes of `blind_distance`, that of digit biases alone, and `follows_account`
        is the verdict on that. `earned[term]` is the distance added by dropping a term and fitting the rest again, and
        `earns[term]` is that verdict, for all terms together. The kernel `narrows` if the narrowing term earns its
        place and its power is below zero. `width[n]` and `formula_width[n]` are from `fit_kernel` on each.

    Raises:
        InputError: If `run` is no trajectory or has no length above 0, or a term is unknown.
    """
    run = as_trajectory(run, "the trajectory")
    if not len(lengths := run["n"].values[run["n"].values > 0]):
        raise InputError("there is nothing to fit at n = 0; the formula needs a longer length")
    run = run.sel(n=log_spaced(lengths, MAX_LENGTHS))
    prompts, bins = run.sizes["prompt"], run.sizes["bin"]
    problem, names = Problem.of(run), chosen_terms(terms, bins)
    numbers, parameters = best_fit(problem, names), parameters_of(names)

    values, unknown = np.array([*numbers.values()]), np.full(len(numbers), np.nan)
    variables = with_interval("value", ("parameter",), Estimate(values, unknown, unknown, "none", prompts))
    variables |= {"meaning": ("parameter", [each.meaning for each in parameters]), "tested": ((), prompts > 1)}
    variables |= {"follows_account": ((), False), "narrows": ((), False)}
    if prompts > 1:
        variables |= _evidence(run, problem, names, numbers, progress)
    coordinates = {"parameter": [*numbers], "term": names, "n": run["n"].values}
    attrs = run.attrs | {"equation": equation(numbers, bins), "prompts": prompts, "bins": bins}
    return xr.Dataset(variables, coordinates, attrs)


@dataclass(frozen=True)
class _Folds:
    problem: Problem
    held_out: Bool[np.ndarray, "fold prompt"]

    def refitted(self, terms: Sequence[str], near: Numbers, curvature: Curvature) -> list[Numbers]:
        return [refit(self.problem.of_prompts(~fold), terms, near, curvature) for fold in self.held_out]

    def pdf(self, fits: list[Numbers]) -> Float[np.ndarray, "prompt n bin"]:
        """Each prompt's densities, from the fit that left it out."""
        pdf = np.empty_like(self.problem.pdf)
        for fold, numbers in zip(self.held_out, fits, strict=True):
            pdf[fold] = formula_pdf(numbers, self.problem.counts[fold])
        return pdf

    def distance(self, terms: Sequence[str], near: Numbers) -> Float[np.ndarray, "prompt"]:
        """On held-out prompts, with other terms than those that `near` was fitted with."""
        fits: list[Numbers] = [{}] * len(self.held_out)
        if terms:
            numbers = refit(self.problem, terms, near)
            fits = self.refitted(terms, numbers, curvature_at(self.problem, terms, numbers))
        return hellinger(self.problem.pdf, self.pdf(fits)).mean(1)


def _evidence(run: xr.Dataset, problem: Problem, terms: list[str], numbers: Numbers, progress: bool) -> Variables:
    prompts = run.sizes["prompt"]
    count = min(FOLDS, prompts)
    folds = _Folds(problem, np.arange(prompts) % count == np.arange(count)[:, None])
    curvature = curvature_at(problem, terms, numbers)
    fits = folds.refitted(terms, numbers, curvature)
    left_out, pdf = np.array([[*fit.values()] for fit in fits]), folds.pdf(fits)
    value = _value(parameters_of(terms), np.array([*numbers.values()]), left_out, curvature, problem)

    distance = hellinger(problem.pdf, pdf).mean(1)
    blind = folds.distance(chosen_terms(BLIND, run.sizes["bin"]), {})
    explained = ratio_interval(blind - distance, blind)
    follows = bool(explained.value >= LEAST_EXPLAINED and explained.low > 0)

    earned = np.empty((len(terms), prompts))
    with progress_bar("formula", len(terms), "term", progress) as bar:
        for index, term in enumerate(terms):
            earned[index] = folds.distance([each for each in terms if each != term], numbers) - distance
            bar.update()
    earns = surely_above_zero(earned, least=LEAST_EARNED)
    narrows = False
    if follows and "narrowing" in terms:
        narrows = earns[terms.index("narrowing")] and value.high[[*numbers].index(TERMS["narrowing"][0].name)] < 0

    kde, of_formula = fit_kernel(run), fit_kernel(run.assign(pdf=run["pdf"].copy(data=pdf)))
    kde_distance = kde["residual"].values.mean(1)
    variables = with_interval("value", ("parameter",), value) | with_interval(
        "earned", ("term",), mean_interval(earned)
    )
    for name, estimate in {
        "distance": mean_interval(distance),
        "kde_distance": mean_interval(kde_distance),
        "distance_ratio": ratio_interval(distance, kde_distance),
        "blind_distance": mean_interval(blind),
        "explained": explained,
    }.items():
        variables |= with_interval(name, (), estimate)
    for name, fit in {"width": kde, "formula_width": of_formula}.items():
        variables |= with_interval(name, ("n",), mean_interval(log_width(fit["width"].values).T).map(np.exp))
    verdicts = {"earns": ("term", earns), "follows_account": ((), follows), "narrows": ((), narrows)}
    return variables | verdicts | {"left_out": (("fold", "parameter"), left_out)}


def _value(
    parameters: list[Parameter],
    values: Float[np.ndarray, "parameter"],
    left_out: Float[np.ndarray, "fold parameter"],
    curvature: Curvature,
    problem: Problem,
) -> Estimate:
    """The jackknife interval, on the scale on which each number was fitted."""
    positive = np.array([each.positive for each in parameters])
    value, others = (np.log(each, out=each.copy(), where=positive) for each in (values, left_out))
    estimate = jackknife_interval(value, others, len(problem.pdf))
    # A number that the densities leave free sits at its start in every fold, which the jackknife takes for certainty.
    free = 1 / np.linalg.inv(curvature).diagonal() < LEAST_FIRMNESS * 2 * problem.pull
    # So does one on a bound.
    free |= [value in BOUNDS.get(each.name, ()) for each, value in zip(parameters, values, strict=True)]
    estimate = replace(estimate, low=np.where(free, -np.inf, estimate.low), high=np.where(free, np.inf, estimate.high))
    with np.errstate(over="ignore"):
        return estimate.map(lambda each: np.where(positive, np.exp(each), each))
