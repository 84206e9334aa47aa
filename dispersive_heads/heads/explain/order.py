"""Which heads carry the part of the density that depends on the samples' order?"""

from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from dispersive_heads.density.distances import hellinger
from dispersive_heads.errors import whole_number
from dispersive_heads.format import Format
from dispersive_heads.heads.ablate.attribution import leading
from dispersive_heads.heads.ablate.trial import layer_matched
from dispersive_heads.heads.explain.carriers import attributions, gated, progress_towards
from dispersive_heads.lens import AtReaders, Probe, Sites, head_sites, open_probe, reordered
from dispersive_heads.progress import progress_bar
from dispersive_heads.provenance import recorded
from dispersive_heads.stats.intervals import mean_interval, with_interval
from dispersive_heads.task import Task, default_target

# A Hellinger distance below this is rounding.
LEAST_DISTANCE = 1e-3


def trace_order(
    model: Any,
    *,
    length: int = 16,
    count: int = 10,
    prompts: int = 16,
    digits: int = 2,
    format: Format | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Patch heads from another order of the same samples, at the tokens that predict the next number.

    That finds the heads that bring the order to the prediction, and not those that work it out at earlier tokens.

    Args:
        length: How many samples each prompt has. They come from the default task.
        count: How many heads to choose.
        prompts: To choose the heads, and as many again to judge them.
        model, digits, format, seed, memory_gb, progress: As in `find_heads`.

    Returns:
        The Hellinger `distance` between two orders; each head's `attribution`, as a share of the way from one density
        to the other; the leaders, as `carrier`; and the share of the way that is `carried` by patching them on new
        prompts, beside `random_carried` for layer-matched random sets. `carries` says that theirs is clearly more.

    Raises:
        InputError: As `extract`, or if the format has no separator token.
    """
    half = whole_number("prompts", prompts, least=2)
    lengths = [whole_number("length", length, least=2)]
    task = Task.drawn(default_target(digits), "order", 2 * half, lengths=lengths, format=format, seed=seed)
    with open_probe(model, task, memory_gb=memory_gb) as probe, progress_bar("order", 4, "step", progress) as bar:
        sites = head_sites(probe.adapter.layers, probe.adapter.heads)
        start, goal = _two_orders(probe.part(slice(half)), sites)
        bar.update()
        attribution = (attributions(start, goal) / _whole_way(start, goal)).mean(-1)
        chosen = leading(attribution, whole_number("count", count))
        bar.update()

        start, goal = _two_orders(probe.part(slice(half, None)), sites)
        bar.update()
        patched = gated(start, goal.gate_in(start.probe), [chosen, layer_matched(sites, chosen, half, seed)])
        bar.update()
    own, random = progress_towards(patched, start, goal) / _whole_way(start, goal)
    distance = mean_interval(hellinger(start.pdf, goal.pdf)[:, 0])
    result = xr.Dataset(
        with_interval("distance", (), distance)
        | with_interval("carried", (), mean_interval(own))
        | with_interval("random_carried", (), mean_interval(random))
        | {"attribution": (("layer", "head"), attribution), "carrier": (("layer", "head"), chosen)}
        | {"carries": ((), distance.value > LEAST_DISTANCE and mean_interval(own - random).low > 0)},
        {"layer": np.arange(len(sites)), "head": np.arange(sites.shape[1])},
    )
    return recorded(result, probe.provenance).assign_attrs(length=length)


def _whole_way(start: AtReaders, goal: AtReaders) -> Float[np.ndarray, "prompt"]:
    """Each prompt's own, since a few prompts that hold a pattern would otherwise outweigh the rest."""
    return np.maximum(progress_towards(goal.pdf, start, goal), LEAST_DISTANCE**2)


def _two_orders(probe: Probe, sites: Sites) -> tuple[AtReaders, AtReaders]:
    given = probe.values[:, : probe.tree.samples]
    return AtReaders(probe, sites), AtReaders(probe.on(reordered(given, 1, probe.task.seed)), sites)
