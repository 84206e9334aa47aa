"""Open each of a gate's sites on its own, and measure what changes: the work behind sweeps and path patches."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from dispersive_heads.density.samples import check_size
from dispersive_heads.heads.ablate.attribution import gate_gradients, leading
from dispersive_heads.heads.ablate.effects import (
    Metric,
    compare,
    evaluate,
    noise_floor,
    on_grid,
    summarise,
    with_estimates,
)
from dispersive_heads.heads.ablate.leaders import with_verdicts
from dispersive_heads.heads.ablate.loss import Loss
from dispersive_heads.heads.ablate.parts import ablate_each
from dispersive_heads.io.folder import Folder, claim
from dispersive_heads.io.ranks import Ranks, launched_ranks
from dispersive_heads.lens import (
    Gate,
    Probe,
    precise,
    read_trajectory,
    rounding_noise,
    same_model_tolerance,
    with_donors,
)
from dispersive_heads.progress import progress_bar
from dispersive_heads.stats.intervals import known_mean


@dataclass(frozen=True)
class Job:
    """Where work is saved as it finishes, and the settings under which it may be resumed."""

    folder: str | os.PathLike
    settings: dict[str, Any]


def effects_of_each(
    probe: Probe,
    gate: Gate,
    asked: Bool[np.ndarray, "*grid"],
    metrics: dict[str, Metric],
    *,
    labels: dict[str, ArrayLike] | None = None,
    screened: int = 0,
    job: Job | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """The gate's sites, in order of layer, are those `asked` for on a grid, labelled as in `on_grid`."""
    check_size("the sweep's densities", asked.size, len(probe.values), len(probe.tree.lengths), probe.task.bins)
    ranks = Ranks() if job is None else launched_ranks()
    shown = progress and ranks.index == 0
    loss, clean = Loss.of(probe.samples), read_trajectory(probe, gate.background, progress=shown)
    for name, function in metrics.items():
        evaluate(name, function, clean)  # a metric that fails does so before the long work
    jittered = rounding_noise(probe, gate.background)

    with _workspace(job, probe, ranks, with_donors(clean, gate), same_model_tolerance(clean, jittered)) as store:
        ablated, gradients = asked, np.full((*asked.shape, len(probe.values)), np.nan)
        if screened:
            gradients[asked] = _gradients(probe, gate, loss, store, ranks, shown)
            # By root mean square: a site whose gradients cancel across prompts still has a second-order effect.
            ablated = leading(known_mean(gradients**2), screened)
        cells = ablate_each(probe, gate, clean, ablated[asked], store, ranks, progress)

    device = probe.adapter.device if precise(probe.adapter.device) == torch.float64 else torch.device("cpu")
    result = on_grid(summarise(compare(cells, clean, metrics, device)), ablated, labels)
    result["exact"] = result["broken"].copy(data=ablated)
    result["noise_floor"] = "measure", noise_floor(jittered, clean, metrics, device)
    if screened:
        result = with_estimates(result, gradients)
    return with_donors(with_verdicts(result), gate)


@contextmanager
def _workspace(
    job: Job | None, probe: Probe, ranks: Ranks, inputs: xr.Dataset, tolerance: float
) -> Iterator[Folder | None]:
    if job is None:
        yield None
        return
    settings = job.settings | {"dtype": probe.provenance["dtype"], "format": asdict(probe.task.format)}
    with ExitStack() as stack:
        if ranks.index == 0:
            inputs = inputs.assign_attrs(probe.provenance)
            stack.enter_context(claim(job.folder, settings, inputs, tolerance, ("parts", "sweep.*")))
        ranks.wait()
        yield Folder(Path(job.folder).expanduser() / "parts")


def _gradients(
    probe: Probe, gate: Gate, loss: Loss, store: Folder | None, ranks: Ranks, progress: bool
) -> Float[np.ndarray, "site prompt"]:
    def computed() -> Float[np.ndarray, "site prompt"]:
        with progress_bar("screen", len(probe.values), "prompt", progress) as bar:
            return gate_gradients(probe, gate, loss, done=bar.update)

    if store is None:
        return computed()
    # One rank decides, so that rounding cannot give two ranks different sites.
    if ranks.index == 0 and not store.has("estimate"):
        store.put("estimate", xr.Dataset({"estimate": (("site", "prompt"), computed())}))
    ranks.wait()
    return store.get("estimate")["estimate"].values
