"""Ablate each site on its own, exactly, and measure what changes.

1. Run the prompts clean, and the donors.
2. For a few prompts at a time, walk up the layers. At each, copy the residual stream once per site, ablate that site
   in its copy, and run only the layers above.
3. Fit the kernel to every cell, and compare it with the clean run of the same prompt.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool
from numpy.typing import ArrayLike

from dispersive_heads.density.samples import Lengths, Samples
from dispersive_heads.errors import InputError, one_of, whole_number
from dispersive_heads.format import Format
from dispersive_heads.heads.ablate.each import Job, effects_of_each
from dispersive_heads.heads.ablate.effects import (
    Metric,
    named_metrics,
)
from dispersive_heads.lens import (
    Ablation,
    Gate,
    Heads,
    Intervention,
    Probe,
    Sites,
    gate_for,
    head_mask,
    head_sites,
    layer_sites,
    open_probe,
    require_attention,
    settings_of,
)
from dispersive_heads.provenance import recorded
from dispersive_heads.task import Task, chosen_format

SCREENED_SITES = 20


def sweep(
    model: Any,
    samples: Samples,
    *,
    over: str = "heads",
    lengths: Lengths | None = None,
    method: str = "mean",
    donors: Samples | None = None,
    roles: Iterable[str] | None = None,
    heads: Heads | None = None,
    ablate: Intervention | None = None,
    screen: bool | int = False,
    metric: Metric | Mapping[str, Metric] | None = None,
    truth: ArrayLike | None = None,
    digits: int | None = None,
    format: Format | None = None,
    seed: int = 0,
    folder: str | os.PathLike | None = None,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """The effect of ablating each head, MLP or attention layer on its own.

    An effect says what the model loses while all else stays in place. Sites that cover for each other can all have
    small effects and still matter together; `find_heads` works with sets.

    Args:
        over: `"heads"`, `"mlps"`, or `"layers"` for all the heads of a layer at once.
        lengths: By default 4, 8, 16 and 32, as far as the samples go.
        method, donors, roles, seed: As in `Ablation`.
        heads: Sweep only these; the others are NaN.
        ablate: An intervention that stays in place throughout, in the clean run too. Donors run without it.
        screen: Estimate every site's change in loss from one gradient, and ablate only this many of the largest (20
            for True). The others have `exact` False and only that estimate.
        metric: A function from a trajectory to one value per prompt, or per prompt and n; or several, by name. Its
            change becomes a further measure.
        folder: Save work here as it finishes, and resume from it. The ranks of a `torchrun` launch share the work.
        model, samples, truth, digits, format, memory_gb, progress: As in `extract`.

    Returns:
        `effect[layer, head, measure]`, with a paired interval across prompts; the `rank` of each site that clearly
        raises the loss; and every cell behind them. Over MLPs or layers there is no `head` dimension.

    Raises:
        InputError: As `extract`; if there is neither a truth nor a next sample to score; if a gradient is not finite;
            or if the folder holds another job.
    """
    format = chosen_format(format, samples, ablate)
    task = Task.given(samples, lengths=lengths, truth=truth, digits=digits, format=format, seed=seed)
    metrics, ablation = named_metrics(metric), Ablation((), method, donors=donors, roles=roles, seed=seed)
    screened = 0 if screen is False else SCREENED_SITES if screen is True else whole_number("screen", screen)
    with open_probe(model, task.at_usual_lengths(scored=True), memory_gb=memory_gb) as probe:
        grid, asked = _sites(probe, over, heads)
        gate = Gate.over(probe, grid[asked], ablation).under(gate_for(probe, ablate))
        settings = {name: ablation.settings[name] for name in ("method", "roles", "seed")}
        settings |= {"over": over, "lengths": probe.tree.lengths.tolist(), "screen": screened}
        settings |= {
            "heads": None if asked.all() else np.argwhere(asked).tolist(),
            "ablate": settings_of(ablate),
        }
        job = None if folder is None else Job(folder, {"command": "sweep"} | settings)
        result = effects_of_each(probe, gate, asked, metrics, screened=screened, job=job, progress=progress)
    return recorded(result, probe.provenance, **settings).assign_attrs(over=over)


def _sites(probe: Probe, over: str, heads: Heads | None) -> tuple[Sites, Bool[np.ndarray, "*grid"]]:
    """All sites of the kind, and which of them were asked for."""
    layers = probe.adapter.layers
    attends = np.isin(np.arange(layers), probe.adapter.attention_layers)
    if one_of("over", over, ("heads", "mlps", "layers")) != "heads":
        if heads is not None:
            raise InputError(f"heads chooses among heads, so it cannot go with over={over!r}")
        if over == "layers":
            return layer_sites("attention", layers), attends
        grid = layer_sites("mlp", layers)
        if not (has_mlp := np.array([site.hook in probe.adapter.hook_points for site in grid])).any():
            raise InputError("this model has no MLPs to sweep")
        return grid, has_mlp
    grid = head_sites(layers, probe.adapter.heads)
    asked = np.broadcast_to(attends[:, None], grid.shape).copy() if heads is None else head_mask(heads, *grid.shape)
    if not asked.any():
        raise InputError("heads is empty")
    require_attention(probe, np.flatnonzero(asked.any(1)))
    return grid, asked
