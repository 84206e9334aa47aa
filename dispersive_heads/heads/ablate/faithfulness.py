"""How well a set of sites stands for the whole model, by several measures, on prompts that did not choose it."""

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from dispersive_heads.density.fit import fit_kernel
from dispersive_heads.density.kernel import log_width
from dispersive_heads.heads.ablate.trial import SiteSet, Trial
from dispersive_heads.stats.intervals import ENDS, known_mean, mean_interval, ratio_interval, with_interval

# The controls take only the first prompts, since each needs several runs of every prompt.
RANDOM_PROMPTS = 32
RESAMPLED_PROMPTS = 16
CURVE_PROMPTS = 16
# As shares of all the sites, so that areas under the curves can be compared between models.
CURVE_SIZES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
# Each share, and what it is a share of.
SHARES = {"kept": "gain", "lost": "gain", "kl_removed": "kl"}
RUNS = ["model", "circuit alone", "without circuit"]

Densities = Float[np.ndarray, "cell prompt n bin"]


def judge(trial: Trial, circuit: SiteSet, resample: bool = True) -> xr.Dataset:
    """Under mean ablation, beside random sets; and under resample ablation."""
    result = _measures(trial, circuit)
    if resample:
        resampled = _measures(trial.part(slice(RESAMPLED_PROMPTS)).resampling(), circuit)
        names = [name + end for name in ("gain", *SHARES, "width_ratio") for end in ENDS]
        result = result.assign({f"resampled_{name}": resampled[name] for name in names})

    few = trial.part(slice(RANDOM_PROMPTS))
    random = few.layer_matched(circuit)
    nats = _in_nats(few, few.pdfs([~random]), few.pdfs([random]))
    for name, whole in SHARES.items():
        result = result.assign(with_interval(f"random_{name}", (), ratio_interval(nats[name][0], nats[whole])))
    return result


def judging_runs(prompts: int, resample: bool = True) -> int:
    """How many prompts `judge` runs, for a progress bar."""
    return 2 * prompts + 3 * resample * min(prompts, RESAMPLED_PROMPTS) + 2 * min(prompts, RANDOM_PROMPTS)


def _in_nats(trial: Trial, alone: Densities, without: Densities) -> dict[str, Float[np.ndarray, "*cell prompt"]]:
    truth, model = trial.matching("truth"), trial.matching("model")
    return {
        "gain": truth.gain,
        "kept": truth.gain - truth.cost(alone),
        "lost": truth.cost(without),
        "kl": model.gain,
        "kl_removed": model.gain - model.cost(alone),
    }


def _measures(trial: Trial, circuit: SiteSet) -> xr.Dataset:
    pdf = trial.pdfs([~circuit, circuit])
    nats = _in_nats(trial, *pdf)
    widths = fit_kernel(trial.as_result("run", np.stack([trial.clean["pdf"].values, *pdf])))["width"].values
    log_ratio = log_width(widths[1]) - log_width(widths[0])
    by_prompt = {"loss": trial.matching("truth").clean_loss, **nats, "log_width_ratio": known_mean(log_ratio)}

    result: dict[str, tuple] = {}
    for name, whole in SHARES.items():
        result |= with_interval(whole, (), mean_interval(nats[whole]))
        result |= with_interval(name, (), ratio_interval(nats[name], nats[whole]))
    result |= with_interval("width", ("run", "length"), mean_interval(widths.transpose(0, 2, 1)))
    result |= with_interval("width_ratio", (), mean_interval(by_prompt["log_width_ratio"]).map(np.exp))
    result |= with_interval("width_ratio_by_n", ("length",), mean_interval(log_ratio.T).map(np.exp))
    result["width_error"] = (), known_mean(abs(widths[1] / widths[0] - 1).ravel())
    result["loss"] = (), by_prompt["loss"].mean()
    result["by_prompt"] = ("quantity", "judged"), np.array([*by_prompt.values()])
    labels = {"run": RUNS, "length": trial.probe.tree.lengths, "quantity": [*by_prompt], "judged": range(trial.prompts)}
    return xr.Dataset(result, labels)


def curve_sizes(sites: int) -> Int[np.ndarray, "size"]:
    return np.unique(np.ceil(sites * np.array(CURVE_SIZES)).astype(int))


def size_curves(trial: Trial, rank: Int[np.ndarray, "*grid"]) -> xr.Dataset:
    """Each share against the number of leading sites, and the curve's mean height over the log of that number."""
    trial, sizes = trial.part(slice(CURVE_PROMPTS)), curve_sizes(rank.size)
    sets = [rank < size for size in sizes[:-1]]
    # All the sites are the whole model, and none is the blind one.
    alone = np.concatenate([trial.pdfs([~each for each in sets]), trial.clean["pdf"].values[None]])
    without = np.concatenate([trial.pdfs(sets), trial.blind[None]])
    nats, log_sizes = _in_nats(trial, alone, without), np.log(sizes)
    result: dict[str, tuple] = {}
    for name, whole in SHARES.items():
        mean_height = np.trapezoid(nats[name], log_sizes, axis=0) / np.ptp(log_sizes)
        result |= with_interval(f"{name}_by_size", ("size",), ratio_interval(nats[name], nats[whole]))
        result |= with_interval(f"{name}_area", (), ratio_interval(mean_height, nats[whole]))
    return xr.Dataset(result, {"size": sizes})


def curve_runs(prompts: int, sites: int) -> int:
    return 2 * (len(curve_sizes(sites)) - 1) * min(prompts, CURVE_PROMPTS)
