"""How good each density of a trajectory is, and where it lies."""

from collections.abc import Callable

import numpy as np
import xarray as xr
from jaxtyping import Float
from scipy import stats

from dispersive_heads.density import distances, guides
from dispersive_heads.density.samples import as_trajectory, truth_by_length
from dispersive_heads.errors import whole_number
from dispersive_heads.stats.intervals import Estimate, mean_interval


def score(run: xr.Dataset, *, seed: int = 0) -> xr.Dataset:
    """How good each density of a trajectory is, for every `[prompt, n]`.

    Args:
        run: A trajectory.
        seed: For the randomisation of `pit` within the next sample's bin.

    Returns:
        The `log_likelihood` of the next sample, and `pit`, its randomised probability integral transform. Both are NaN
        at the length that has no next sample. `pit` is uniform if the densities are calibrated, and `calibration_p`
        tests that (Kolmogorov-Smirnov).

        With a truth, there are also `cross_entropy`, which is the loss of a sweep; `kl`, which is that less the truth's
        own entropy; `hellinger`; `squared_error`; and the Hellinger `geodesic_distance` and `gaussian_distance` to the
        two guide curves of `inpca`. A truth that changes with n is taken at each n.

    Raises:
        InputError: If `run` is no trajectory, or has dimensions beyond prompt and n.
    """
    run = as_trajectory(run, "the trajectory")
    pdf, samples, lengths = run["pdf"].values, run["samples"].values, run["n"].values
    following = samples[:, np.minimum(lengths, samples.shape[1] - 1), None]
    has_next = np.where(lengths < samples.shape[1], 1, np.nan)
    mass, through = (np.take_along_axis(each, following, -1)[..., 0] * has_next for each in (pdf, pdf.cumsum(-1)))
    pit = through - mass * np.random.default_rng(whole_number("seed", seed, least=0)).random(mass.shape)
    with np.errstate(divide="ignore"):
        scores = {"log_likelihood": np.log(mass), "pit": pit.clip(0, 1)}
    if "truth" in run:
        truth = truth_by_length(run)
        scores |= {
            "hellinger": distances.hellinger(truth, pdf),
            "cross_entropy": distances.cross_entropy(truth, pdf),
            "kl": distances.kl_divergence(truth, pdf),
            "squared_error": distances.squared_error(truth, pdf),
            "geodesic_distance": _to_guide(guides.distance_to_geodesic, pdf, truth),
            "gaussian_distance": _to_guide(guides.distance_to_gaussians, pdf, truth),
        }
    known = pit[~np.isnan(pit)]
    variables = {name: (("prompt", "n"), values) for name, values in scores.items()}
    result = xr.Dataset(variables, {"prompt": run["prompt"], "n": lengths}, run.attrs)
    return result.assign(calibration_p=stats.kstest(known, "uniform").pvalue if len(known) else np.nan)


def mean_score(measure: Float[np.ndarray, "n prompt"]) -> Estimate:
    """Across prompts. A length at which any prompt's score is infinite has no mean."""
    return mean_interval(np.where(np.isinf(measure).any(1, keepdims=True), np.nan, measure))


def _to_guide(
    distance: Callable[[guides.Densities, guides.Truth], np.ndarray],
    pdf: Float[np.ndarray, "prompt n bin"],
    truth: Float[np.ndarray, "prompt n bin"],
) -> Float[np.ndarray, "prompt n"]:
    """A guide is costly to lay out, so the densities that share a truth are measured together."""
    sharing: dict[bytes, list[tuple[int, ...]]] = {}
    for where in np.ndindex(pdf.shape[:2]):
        sharing.setdefault(truth[where].tobytes(), []).append(where)
    found = np.empty(pdf.shape[:2])
    for places in sharing.values():
        rows = tuple(np.transpose(places))
        found[rows] = distance(pdf[rows], truth[places[0]])
    return found
