"""What makes the fitted kernel narrow with n?

A few samples, and the same samples shown several times, have one histogram. Whatever width they differ in is due to n,
or to the ties that repeats add. Fresh samples of the longer length tell those two apart.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from dispersive_heads.density.fit import fit_kernel
from dispersive_heads.density.kernel import log_width
from dispersive_heads.errors import whole_number
from dispersive_heads.format import Format
from dispersive_heads.heads.ablate.attribution import gate_gradients, leading
from dispersive_heads.heads.ablate.loss import Loss
from dispersive_heads.heads.ablate.trial import layer_matched
from dispersive_heads.heads.explain.carriers import gated
from dispersive_heads.heads.verify.sensitivity import log_fit_and_gradient
from dispersive_heads.lens import (
    AtReaders,
    Gate,
    Probe,
    SinkEdit,
    SinkGate,
    Sites,
    head_sites,
    layer_sites,
    open_probe,
    read_over_orders,
    read_trajectory,
    reordered,
)
from dispersive_heads.progress import progress_bar
from dispersive_heads.provenance import recorded
from dispersive_heads.stats.intervals import mean_interval, ratio_interval, with_interval
from dispersive_heads.task import Task, default_target

DIRECTIONS = ("narrowing the few", "widening the repeated")
# In log width. Prompts that agree exactly make any trifle significant.
LEAST_CHANGE = 0.05
SHORT_LIST = 2
QUARTER_POINTS = (0.25, 0.75)


@dataclass(frozen=True)
class _Pair:
    """One order of the few samples, and one of their repeats."""

    few: AtReaders
    repeated: AtReaders

    @classmethod
    def of(cls, probe: Probe, few: int, order: int, sites: Sites) -> "_Pair":
        seed, values, length = probe.task.seed, probe.values[:, :few], probe.tree.samples
        # Even in the first order the repeats are shuffled: a list said over and over would simply be continued.
        repeats = reordered(np.tile(values, length // few), order + 1, seed)
        return cls(
            AtReaders(probe.on(reordered(values, order, seed), [few]), sites), AtReaders(probe.on(repeats), sites)
        )

    def ends(self) -> list[tuple[AtReaders, AtReaders, float]]:
        """For each direction: the start, the goal, and the shift that gives the start's sinks the goal's share."""
        shift = float(np.log(self.repeated.probe.tree.samples / self.few.probe.tree.samples))
        return [(self.few, self.repeated, -shift), (self.repeated, self.few, shift)]


def trace_narrowing(
    model: Any,
    *,
    few: int = 6,
    repeats: int = 6,
    count: int = 20,
    prompts: int = 16,
    orders: int = 4,
    digits: int = 2,
    format: Format | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """The sinks, and the heads and MLPs, that carry the fall in width from a few samples to their repeats.

    Heads and MLPs are patched from the other prompt, at the tokens that predict. Such a patch shows where the change
    passes, not where it arises. Sinks have their scores shifted by the log of `repeats`, which is what they would need
    to keep their share of the attention.

    Args:
        few, repeats: How many samples, from the default task, and how many times they are shown.
        count: How many sites to choose, and how many sinks.
        prompts: To judge them. Half as many others choose them.
        orders: To average every density over.
        model, digits, format, seed, memory_gb, progress: As in `find_heads`.

    Returns:
        `width[shown]` for the few, the repeated and fresh samples; `narrows`, if the repeated are clearly narrower than
        the few; and the chosen `head_carrier`, `mlp_carrier` and `sink_carrier`. `carried[intervention, direction]`
        is the share of the change in log width, and `random_carried` that of random sets. `carries[intervention]` says
        that the chosen ones clearly carry more in both directions. Without a BOS, "sinks" is left out.

    Raises:
        InputError: As `extract`, or if the format has no separator token.
    """
    length = whole_number("few", few) * whole_number("repeats", repeats, least=2)
    choosing, count = max(2, whole_number("prompts", prompts, least=2) // 2), whole_number("count", count)
    task = Task.drawn(
        default_target(digits), "narrowing", choosing + prompts, lengths=[length], format=format, seed=seed
    )
    with (
        open_probe(model, task, memory_gb=memory_gb) as probe,
        progress_bar("narrowing", orders + 2, "step", progress) as bar,
    ):
        heads = head_sites(probe.adapter.layers, probe.adapter.heads)
        sites = np.concatenate([heads.ravel(), layer_sites("mlp", len(heads))])
        interventions = ["patching", "sinks"] if len(probe.tree.sinks) else ["patching"]
        pair = _Pair.of(probe.part(slice(choosing)), few, 0, sites)
        chosen = {intervention: _choose(pair, intervention, count) for intervention in interventions}
        bar.update()

        judging, ends, moved = probe.part(slice(choosing, None)), [], []
        for order in range(whole_number("orders", orders)):
            pair = _Pair.of(judging, few, order, sites)
            ends.append([pair.few.pdf, pair.repeated.pdf])
            moved.append([_intervene(pair, intervention, chosen[intervention]) for intervention in interventions])
            bar.update()
        fresh = read_over_orders(judging, orders) if orders > 1 else read_trajectory(judging)

    def fitted(pdf: Float[np.ndarray, "... prompt 1 bin"], n: int) -> Float[np.ndarray, "... prompt"]:
        run = judging.task.samples.drop_vars("truth").assign_coords(n=[n])
        fit = fit_kernel(run.assign(pdf=(("case", "prompt", "n", "bin"), pdf.reshape(-1, *pdf.shape[-3:]))))
        return log_width(fit["width"].values).reshape(pdf.shape[:-2])

    # The repeats have the histogram of the few, so the few serve to fit both.
    widths, after = fitted(np.mean(ends, 0), few), fitted(np.mean(moved, 0), few)
    fall = widths[0] - widths[1]
    own, random = np.stack([widths[0] - after[:, 0], after[:, 1] - widths[1]], axis=1).transpose(2, 0, 1, 3)
    narrows = bool(mean_interval(fall).low > 0 and fall.mean() >= LEAST_CHANGE)
    shown = np.vstack([widths, fitted(fresh["pdf"].values, length)])

    grid, dims = ("layer", "head"), ("intervention", "direction")
    patched = chosen["patching"]
    result = xr.Dataset(
        with_interval("width", ("shown",), mean_interval(shown).map(np.exp))
        | with_interval("carried", dims, ratio_interval(own, fall))
        | with_interval("random_carried", dims, ratio_interval(random, fall))
        | {
            "narrows": ((), narrows),
            "carries": ("intervention", narrows & (mean_interval(own - random).low > 0).all(1)),
            "head_carrier": (grid, patched[: heads.size].reshape(heads.shape)),
            "mlp_carrier": ("layer", patched[heads.size :]),
            "sink_carrier": (grid, chosen.get("sinks", np.zeros(heads.size, dtype=bool)).reshape(heads.shape)),
        },
        {"shown": ["few", "repeated", "fresh"], "intervention": interventions, "direction": list(DIRECTIONS)}
        | {"layer": np.arange(len(heads)), "head": np.arange(heads.shape[1])},
    )
    return recorded(result, probe.provenance).assign_attrs(few=few, repeats=repeats, orders=orders)


def _gate(intervention: str, start: AtReaders, goal: AtReaders, shift: float) -> tuple[Gate, float]:
    """With the strength at which a site has gone the whole way."""
    if intervention == "patching":
        return goal.gate_in(start.probe), 1.0
    every_head = np.ndindex(start.probe.adapter.layers, start.probe.adapter.heads)
    return SinkGate.of(start.probe, SinkEdit(list(every_head), shift)), shift


def _choose(pair: _Pair, intervention: str, count: int) -> Bool[np.ndarray, "site"]:
    """By the integrated gradient of the log width, in both directions.

    Among hundreds of sites that move together, credit goes to many that merely pass the change on. So a short list is
    made first, and is ranked again while only its own sites move.
    """
    chosen = np.array(True)
    for size in (SHORT_LIST * count, count):
        scores = []
        for start, goal, shift in pair.ends():
            gate, strength = _gate(intervention, start, goal, shift)
            for point in QUARTER_POINTS:
                slopes = _log_width_slopes(start, gate, np.broadcast_to(point * strength * chosen, gate.sites.shape))
                scores.append(np.sign(shift) * strength * slopes)
        chosen = leading(np.where(chosen, np.sum(scores, 0), np.nan), size)
    return chosen


def _log_width_slopes(start: AtReaders, gate: Gate, strengths: Float[np.ndarray, "site"]) -> Float[np.ndarray, "site"]:
    run = start.probe.samples.assign(pdf=(("prompt", "n", "bin"), gated(start, gate, [strengths])[0]))
    _, in_log_density = log_fit_and_gradient(run, "width")
    # The loss of a target is minus its product with the log density.
    as_loss = Loss("log width", -np.nan_to_num(in_log_density))
    return gate_gradients(start.probe, gate, as_loss, [strengths]).mean(-1)


def _intervene(
    pair: _Pair, intervention: str, chosen: Bool[np.ndarray, "site"]
) -> Float[np.ndarray, "direction 2 prompt 1 bin"]:
    """On the chosen sites, and on random ones."""
    found = []
    for start, goal, shift in pair.ends():
        gate, strength = _gate(intervention, start, goal, shift)
        random = layer_matched(gate.sites, chosen, len(start.pdf), start.probe.task.seed)
        found.append(gated(start, gate, [strength * chosen, strength * random]))
    return np.array(found)
