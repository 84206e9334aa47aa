"""Learn which sites belong in a circuit, and about how many it needs.

A site's worth depends on which others are in the set. So each step runs a few prompts with only the present leaders,
or without them, and moves every site's score towards the gradient along its gate there. Sites near the cut get gates
part of the way open, at random. The mean gradient over such a gate is the whole effect of adding that site.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from dispersive_heads.heads.ablate.attribution import differentiate, ranks
from dispersive_heads.heads.ablate.reach import PricedReach
from dispersive_heads.heads.ablate.trial import Trial
from dispersive_heads.stats.streams import stream

PROMPTS_PER_STEP = 4
PASSES = 2
LEAST_STEPS = 8
# How far from the cut a site's gate can be part open, as a share of the set's size: at the first step and the last.
BLUR = (0.6, 0.15)
# The attribution counts for as much as this many prompts, and each prompt leaves this share of the weight before it.
PRIOR_PROMPTS = 12
MEMORY = 0.97
# The set starts at the size whose attributions add up to this share of them all.
STARTING_SHARE = 0.9
# The change in the log of the size for a shortfall of the whole gain, at the first step and the last; and the most.
SIZE_RATE = (1.5, 0.5)
LARGEST_SIZE_STEP = 0.2
# Likewise for the log of a requirement's weight. None is ever forgotten.
WEIGHT_RATE = 4.0
LEAST_WEIGHT = 0.03

Scores = Float[np.ndarray, "site"]


@dataclass(frozen=True)
class Requirement:
    alone: bool
    """True if the set must keep the share on its own, and False if the share must be lost without it."""
    share: float


def learn_mask(
    trial: Trial, attribution: Scores, requirements: Sequence[Requirement], margin: float
) -> tuple[Scores, int]:
    """Scores whose leaders make a good circuit, and how many of them should meet the requirements with this margin."""
    rng, steps = stream(trial.probe.task.seed, "mask"), steps_for(trial.prompts)
    serves = np.arange(PROMPTS_PER_STEP) % len(requirements)  # which requirement each prompt of a step is run for
    alone = np.array([each.alone for each in requirements])[serves]
    aim = np.array([each.share + margin for each in requirements])
    each_mean = np.eye(len(requirements))[serves].T * len(requirements) / PROMPTS_PER_STEP

    scores, evidence = np.tile(attribution, (len(requirements), 1)), float(PRIOR_PROMPTS)
    weights = np.full(len(requirements), 1 / len(requirements))
    size = float((np.cumsum(-np.sort(-attribution)) >= STARTING_SHARE * attribution.sum()).argmax() + 1)
    prices = np.zeros(len(trial.probe.tree.lengths))
    batches = np.resize([rng.permutation(trial.prompts) for _ in range(steps)], (steps, PROMPTS_PER_STEP))
    schedule = zip(batches, np.geomspace(*BLUR, steps), np.geomspace(*SIZE_RATE, steps), strict=True)
    for batch, blur, size_rate in schedule:
        some = trial.part(batch)
        inside = size - ranks(weights @ scores) - 0.5
        sharp, soft = (inside + 0.5).clip(0, 1), _part_open(inside / max(1, blur * size), rng)
        loss = PricedReach.against(some.clean, prices) if trial.match == "model" else some.loss
        strengths = np.where(alone[:, None], 1 - soft, soft)
        pdf, gradient = differentiate(some.probe, some.gate, loss, strengths, some.done)
        cost = some.cost(pdf[None])[0]
        missing = np.where(alone, cost, some.gain - cost)
        if isinstance(loss, PricedReach):
            prices = loss.prices_after(pdf)
        else:  # the gradient is that of the cost, so it says what the set would do with no gate part open
            missing -= (gradient * (sharp - soft)).sum(-1)

        new = PROMPTS_PER_STEP / len(requirements)
        evidence = evidence * MEMORY**new + new
        scores += new / evidence * (each_mean @ gradient - scores)
        shortfall = aim - (1 - each_mean @ missing / trial.gain.mean())
        size *= np.exp(np.clip(size_rate * weights @ shortfall, -LARGEST_SIZE_STEP, LARGEST_SIZE_STEP))
        size = float(np.clip(size, 1, len(attribution)))
        weights = weights * np.exp(WEIGHT_RATE * shortfall.clip(-1, 1))
        weights = np.maximum(weights / weights.sum(), LEAST_WEIGHT)
        weights /= weights.sum()
    return weights @ scores, round(size)


def steps_for(prompts: int) -> int:
    return max(LEAST_STEPS, PASSES * prompts // PROMPTS_PER_STEP)


def _part_open(depth: Float[np.ndarray, "site"], rng: np.random.Generator) -> Float[np.ndarray, "prompt site"]:
    """Each site's membership: 1 at a depth of 2 inside the set, 0 as far outside, and uniform at the cut."""
    draws = rng.random((PROMPTS_PER_STEP // 2, len(depth)))
    # Mirrored draws cancel the part of the gradient that is linear in the gate.
    return (depth / 2 + np.concatenate([draws, 1 - draws])).clip(0, 1)
