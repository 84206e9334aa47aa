"""Select the circuit: the fewest sites found that meet what is asked of them.

1. Attribute the gain to the sites, by the integrated gradient along their gates.
2. From there, learn a mask: scores whose leaders work well together.
3. Find by exact ablation how many leaders are needed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from dispersive_heads.heads.ablate.attribution import differentiate, leading, ranks
from dispersive_heads.heads.ablate.mask import PROMPTS_PER_STEP, Requirement, Scores, learn_mask, steps_for
from dispersive_heads.heads.ablate.trial import SiteSet, Trial
from dispersive_heads.stats.intervals import mean_interval, ratio_interval
from dispersive_heads.stats.streams import stream

REQUIREMENTS = {
    "truth": (Requirement(alone=False, share=0.9), Requirement(alone=True, share=0.9)),
    "model": (Requirement(alone=True, share=0.85),),
}
LEAST_GAIN = 0.05
ATTRIBUTION_RUNS = (20, 40)
# A share differs between two draws of prompts, and a set looks better on those that chose it. Each share must
# therefore be passed by this many half-widths of its interval, up to the largest margin.
MARGIN_IN_HALF_WIDTHS = 1.25
LARGEST_MARGIN = 0.05
PROMPTS_PER_LOOK = 16


@dataclass(frozen=True)
class Selection:
    attribution: Scores
    """In nats."""
    circuit: SiteSet
    rank: Int[np.ndarray, "site"]
    """From 0: the circuit's sites by their attribution, then the others by what they would add to it."""


def does_task(trial: Trial) -> bool:
    """Whether attention makes the prediction clearly better, and better than ignorance."""
    gain, low, _ = mean_interval(trial.gain)
    return bool(low > 0 and gain >= LEAST_GAIN and trial.clean_loss.mean() < np.log(trial.probe.task.bins))


def select(trial: Trial) -> Selection:
    """The trial's sites are a list."""
    requirements, attribution = REQUIREMENTS[trial.match], _attribution(trial)
    scores, guess = learn_mask(trial, attribution, requirements, LARGEST_MARGIN / 2)

    def passes(size: int) -> bool:
        return all(_meets(trial, leading(scores, size), each) for each in requirements)

    circuit = leading(scores, _smallest(passes, guess, scores.size))
    return Selection(attribution, circuit, ranks(-np.where(circuit, ranks(attribution), scores.size + ranks(scores))))


def expected_runs(prompts: int, match: str) -> int:
    """About how many prompts `select` runs, for a progress bar."""
    sizes_tried = 3
    exact = sizes_tried * len(REQUIREMENTS[match]) * prompts
    return _attribution_runs(prompts) + PROMPTS_PER_STEP * steps_for(prompts) + exact


def _attribution_runs(prompts: int) -> int:
    return int(np.clip(prompts, *ATTRIBUTION_RUNS))


def _attribution(trial: Trial) -> Scores:
    """Each run takes one point of the path on which all gates move together, so many prompts cost no more than few."""
    runs = _attribution_runs(trial.prompts)
    points = (stream(trial.probe.task.seed, "attribution").permutation(runs) + 0.5) / runs
    some = trial.part(np.arange(runs) % trial.prompts)
    strengths = np.multiply.outer(points, np.ones(trial.shape))
    return differentiate(some.probe, some.gate, some.loss, strengths, some.done)[1].mean(0)


def _meets(trial: Trial, sites: SiteSet, requirement: Requirement) -> bool:
    """Tries a few prompts at a time, and stops as soon as their interval settles it."""
    reached: Float[np.ndarray, "prompt"] = np.empty(0)
    while True:
        some = trial.part(slice(len(reached), len(reached) + PROMPTS_PER_LOOK))
        reached = np.append(reached, (some.kept if requirement.alone else some.lost)([sites]))
        share, low, high = ratio_interval(reached, trial.gain[: len(reached)])
        # The margin is the one that all the prompts would give.
        half_width = (high - low) / 2 * np.sqrt(len(reached) / trial.prompts)
        needed = requirement.share + np.fmin(LARGEST_MARGIN, MARGIN_IN_HALF_WIDTHS * half_width)
        if len(reached) == trial.prompts or not low <= needed <= high:
            return bool(share >= needed)


def _smallest(passes: Callable[[int], bool], guess: int, most: int) -> int:
    """The least size that passes, searching outwards from a guess. `most` is taken to pass."""
    failing, passing, step, size = 0, most, max(1, guess // 16), min(guess, most - 1)
    while passing - failing > 1:
        if passes(size):
            passing, size = size, size - step
        else:
            failing, size = size, size + step
        step *= 2
        if not failing < size < passing:
            size = (failing + passing) // 2
    return passing
