"""Do the dispersive heads set the kernel? Four experiments, each with the control that it needs."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dispersive_heads.errors import InputError, require_result, whole_number
from dispersive_heads.format import Format
from dispersive_heads.heads.ablate.attribution import leading
from dispersive_heads.heads.ablate.trial import Trial, counting_runs
from dispersive_heads.heads.verify.dose import dose_response
from dispersive_heads.heads.verify.impulse import impulse_response
from dispersive_heads.heads.verify.single_heads import single_heads
from dispersive_heads.heads.verify.verdict import DISPERSIVE
from dispersive_heads.lens import open_probe, read_trajectory, require_same_model
from dispersive_heads.provenance import recorded
from dispersive_heads.task import Task, chosen_format

MOST_HEADS = 24
# About how often each prompt is run for the doses, their control and the impulse response.
USUAL_RUNS = 45


def kernel_controls(
    model: Any,
    found: xr.Dataset,
    *,
    prompts: int = 16,
    digits: int | None = None,
    format: Format | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Interventions on the heads that `find_heads` returned, on prompts of its task that did not choose them.

    A fitted width describes a density only while the model still does the task, so the verdict is taken at the
    strongest dose at which the model is clearly better than the uniform density.

    Args:
        model: The model that was searched.
        found: The result of `find_heads`.
        prompts: How many prompts judge the doses and the single heads. The impulse response takes four times as many.
        digits: If given, it must be the search's.
        format: How the numbers are written; by default as in the search.
        seed: Draws the prompts, the donors and the random sets.
        memory_gb: The most working memory to plan for.
        progress: Show a bar for long work.

    Returns:
        - `dose_width[group, dose]`: the fitted width as a group of heads is scaled about its mean output.
          `dose_tempered_width` is refitted with a free temperature, and `width_beyond_temperature` takes from it what
          the same fit gives for the clean density with flatter or sharper logits.
        - `sets_width`: whether the dispersive heads change that, and by more than other heads that do equal damage.
          `dose_verdict` says how, or why not; it is taken at `verdict_dose`, where the model `works`.
        - `impulse[run, n, distance]`: the model's kernel with no fit, as it is and at that dose, with its mass and
          width.
        - `location_share` and `spread_share[layer, head]`: patch one head from a donor with a shifted centre, or with
          a wider spread. How much of the donor's centre, or spread, does the prediction take on?
        - `total_effect`, `direct_effect` and `indirect_effect[layer, head]`: the loss from ablating one head, split
          into the part that goes straight to the logits and the part through later layers. `*_width_effect`: for
          width. Single heads are `tried` only if they are in the circuit; the others are NaN.

    Raises:
        InputError: If `found` is from another model, or does not hold the task of its search.
    """
    require_result(found, "the result of find_heads", "kind", "circuit", "attribution")
    whole_number("prompts", prompts, least=2)
    task, other_prompts = (replace(each, format=chosen_format(format, found)) for each in _tasks(found, prompts, seed))
    if digits is not None and digits != task.digits:
        raise InputError(f"these heads were found on numbers of {task.digits} digits, not {digits}")
    kind, circuit, attribution = (
        found[name].transpose("layer", "head").values for name in ("kind", "circuit", "attribution")
    )
    dispersive, tried = kind == "dispersive", leading(np.where(circuit, np.nan_to_num(attribution), np.nan), MOST_HEADS)
    with open_probe(model, task, memory_gb=memory_gb) as probe:
        require_same_model(found, probe)
        with counting_runs("controls", len(task.values) * (USUAL_RUNS + 3 * int(tried.sum())), progress) as done:
            trial, other = Trial.begin(probe, done), probe.for_task(other_prompts)
            groups = {
                DISPERSIVE: dispersive,
                "dispersive in circuit": dispersive & circuit,
                "induction": kind == "induction",
                "random": trial.layer_matched(dispersive),
                "rest of circuit": circuit & ~dispersive,
            }
            matching = Trial(other, trial.gate, read_trajectory(other), done)
            doses = dose_response(trial, matching, groups, np.nan_to_num(attribution))
            parts = [doses, impulse_response(trial, dispersive, float(doses["verdict_dose"]))]
            if tried.any():
                parts.append(single_heads(trial, tried))
    result = xr.merge(parts, join="exact", compat="equals").assign_coords(layer=found["layer"], head=found["head"])
    return recorded(result, probe.provenance, prompts=len(task.values)).assign_attrs(seed=seed)


def _tasks(found: xr.Dataset, prompts: int, seed: int) -> tuple[Task, Task]:
    """One to judge on, and one to match the damage on. Of a user's own prompts, the second takes the other half."""
    swapped = found.assign(selected=~found["selected"]) if "selected" in found else found
    return Task.following(found, "controls", prompts, seed), Task.following(swapped, "equal damage", prompts, seed)
