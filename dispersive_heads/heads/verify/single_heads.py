"""Try heads one at a time: does a head carry the centre or the spread, and does it act straight on the logits?"""

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float

from dispersive_heads.density.fit import fit_kernel
from dispersive_heads.heads.ablate.effects import on_grid
from dispersive_heads.heads.ablate.trial import SiteSet, Trial
from dispersive_heads.lens import Ablation, DirectPaths, Gate, NoShares, decompose, log_density, read_trajectory
from dispersive_heads.stats.intervals import known_mean, mean_interval, ratio_interval, with_interval

SHIFT_SHARE = 0.15
SPREAD_FACTOR = 2.5


def single_heads(trial: Trial, tried: SiteSet) -> xr.Dataset:
    """The shares and the effects of each head that is `tried`, by layer and head."""
    singles = np.arange(tried.size).reshape(tried.shape) == np.flatnonzero(tried)[:, None, None]
    per_head = _location_or_spread(trial, singles) | _direct_or_indirect(trial, singles)
    return on_grid(xr.Dataset(per_head), tried).assign(tried=(("layer", "head"), tried))


def _widths(trial: Trial, pdf: Float[np.ndarray, "cell prompt n bin"]) -> Float[np.ndarray, "cell prompt"]:
    return known_mean(fit_kernel(trial.as_result("cell", pdf))["width"].values)


def _centre_and_spread(pdf: Float[np.ndarray, "... n bin"]) -> Float[np.ndarray, "2 ..."]:
    """The median, and the log of the mean distance from it, which heavy tails sway less than mean and sd."""
    below = pdf.cumsum(-1)
    median = ((0.5 - (below - pdf)) / np.maximum(pdf, 1e-300)).clip(0, 1).sum(-1)
    distance = (pdf * abs(np.arange(pdf.shape[-1]) + 0.5 - median[..., None])).sum(-1)
    return np.stack([median, np.log(distance + 0.25)]).mean(-1)


def _location_or_spread(trial: Trial, singles: Bool[np.ndarray, "cell layer head"]) -> dict[str, tuple]:
    values, bins = trial.samples["samples"].values, trial.samples.sizes["bin"]
    centre = values.mean(1, keepdims=True)
    inwards = np.where(centre < bins / 2, 1, -1)
    donors = {
        "location_share": values + inwards * max(1, round(SHIFT_SHARE * bins)),
        "spread_share": np.rint(centre + SPREAD_FACTOR * (values - centre)).astype(int),
    }
    clean = _centre_and_spread(trial.clean["pdf"].values)
    variables: dict[str, tuple] = {}
    for index, (name, donor) in enumerate(donors.items()):
        donor, sign = donor.clip(0, bins - 1), inwards[:, 0] if name == "location_share" else 1
        gate = Gate.over(trial.probe, trial.sites[singles.any(0)], Ablation((), "resample", donors=donor))
        own = read_trajectory(trial.probe.on(donor))["pdf"].values
        patched, whole = (
            sign * (_centre_and_spread(pdf)[index] - clean[index])
            for pdf in (trial.pdfs([*singles[:, singles.any(0)]], gate), own)
        )
        variables |= with_interval(name, ("cell",), ratio_interval(patched, whole))
    return variables


def _direct_or_indirect(trial: Trial, singles: Bool[np.ndarray, "cell layer head"]) -> dict[str, tuple]:
    total = trial.pdfs([*singles])
    try:
        direct = _with_direct_path_ablated(trial, singles)
    except NoShares:  # the model has no direct path, so only the total is known
        direct = None
    clean_width = _widths(trial, trial.clean["pdf"].values[None])
    variables: dict[str, tuple] = {}
    for name, measure in (("effect", trial.cost), ("width_effect", lambda pdf: _widths(trial, pdf) - clean_width)):
        whole = measure(total)
        straight = np.full_like(whole, np.nan) if direct is None else measure(direct)
        for part, values in (("total", whole), ("direct", straight), ("indirect", whole - straight)):
            variables |= with_interval(f"{part}_{name}", ("cell",), mean_interval(values))
    return variables


def _with_direct_path_ablated(
    trial: Trial, singles: Bool[np.ndarray, "cell layer head"]
) -> Float[np.ndarray, "cell prompt n bin"]:
    probe, (_, layer, head) = trial.probe, np.nonzero(singles)
    paths, readers = DirectPaths(probe), torch.as_tensor(probe.tree.readers.ravel())
    direct = np.empty((len(singles), *trial.clean["pdf"].shape))

    def work(prompts: slice) -> None:
        hooks = {at: trial.sites[at, 0].hook for at in probe.adapter.attention_layers}
        means = {at: trial.gate.replacement.at(hook, prompts) for at, hook in hooks.items()}
        terms = decompose(probe, paths, prompts, lambda at: means[at](readers))
        assert terms.ablated is not None
        logits = terms.logits + terms.ablated[layer, head] - terms.heads[layer, head]
        direct[:, prompts] = log_density(probe.tree.trie, logits).exp().cpu()

    probe.for_batches(work)
    return direct
