"""The search for dispersive induction heads: which heads have a kernel, and which heads the task needs."""

from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Shaped

from dispersive_heads.density.samples import Lengths, Samples
from dispersive_heads.errors import InputError, one_of, whole_number
from dispersive_heads.format import Format
from dispersive_heads.heads.ablate import faithfulness
from dispersive_heads.heads.ablate.circuit import candidates
from dispersive_heads.heads.ablate.loss import Loss
from dispersive_heads.heads.ablate.overlap import remembering
from dispersive_heads.heads.ablate.selection import REQUIREMENTS, does_task, expected_runs, select
from dispersive_heads.heads.ablate.trial import Trial, counting_runs
from dispersive_heads.heads.describe.kernels import HEAD, head_kernels
from dispersive_heads.heads.describe.repeats import classical_scores, jittered_repeat
from dispersive_heads.heads.summary import summary
from dispersive_heads.lens import Probe, Sites, open_probe
from dispersive_heads.provenance import recorded
from dispersive_heads.stats.intervals import mean_interval, with_interval
from dispersive_heads.task import Task, default_target

LEAST_PROMPTS = 4
LEAST_KERNEL_PROMPTS = 24
LEAST_JITTER_PROMPTS = 8
MOST_SEEDS = 100


def find_heads(
    model: Any,
    samples: Samples | None = None,
    *,
    match: str = "truth",
    mlps: bool = False,
    prompts: int = 64,
    seeds: int = 1,
    lengths: Lengths | None = None,
    digits: int | None = None,
    format: Format | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Which heads have a kernel, and which heads the task needs.

    `kind` describes a head's kernel, whether or not the task uses it; `circuit` says that the task does, under mean
    ablation and with every MLP left on. The paper's dispersive induction heads are the heads that are both.

    Args:
        samples: Your own prompts. The first half selects the circuit, and the second half judges it. By default,
            Gaussians of varied centre and spread.
        match: `"truth"` asks for the fewest heads that alone keep 90% of the gain, and whose removal costs 90% of it.
            `"model"` asks for the fewest that alone remove 85% of the KL divergence from the model's own densities.
        mlps: Make the MLPs candidates too. Those outside the circuit are then ablated, and the gain includes theirs.
        prompts: How many default prompts go to each half. Also scales the prompts on which kernels are measured.
        seeds: Select this many times, with the seeds from `seed` on, to learn how often each head is chosen. Only the
            first selection is judged. With your own `samples`, all use the same prompts.
        lengths: By default 4, 8, 16 and 32, as far as the samples go.
        seed: Draws the prompts, the donors and the random sets. No `Target.sample` call gives the same prompts.
        model, digits, format, memory_gb, progress: As in `extract`.

    Returns:
        All that `head_kernels` and `evaluate_circuit` return; `circuit`, `attribution` and `mask_rank[layer, head]`;
        each share against the number of leading heads, such as `kept_by_size`, and the area under that curve, such as
        `kept_area`; the task's `samples`, with those `selected` on; and the attribute `summary`, which states the
        result in words. With `mlps` there is `circuit_mlps[layer]`, and with several `seeds`, `chosen_share[layer,
        head]`. If `does_task` is False, there is no circuit and no ranking.

    Raises:
        InputError: As `head_kernels`; with fewer than 8 prompts in all; or if a gradient is not finite.
    """
    whole_number("prompts", prompts, least=LEAST_PROMPTS)
    one_of("match", match, tuple(REQUIREMENTS))
    if not isinstance(mlps, bool | np.bool_):
        raise InputError(f"mlps says whether MLPs are candidates, so it is True or False, not {mlps!r}")
    if whole_number("seeds", seeds) > MOST_SEEDS:
        raise InputError(f"{seeds:,} seeds are over the limit of {MOST_SEEDS}")

    def task_for(seed: int) -> Task:
        if samples is None:
            target = default_target(2 if digits is None else digits)
            return Task.drawn(target, "search", 2 * prompts, lengths=lengths, format=format, seed=seed)
        return Task.given(samples, lengths=lengths, digits=digits, format=format, seed=seed).at_usual_lengths(
            scored=True
        )

    task = task_for(seed)
    count = len(task.values)
    if (half := count // 2) < LEAST_PROMPTS:
        raise InputError(f"find_heads needs at least {2 * LEAST_PROMPTS} prompts, not {count}")

    with open_probe(model, task, memory_gb=memory_gb) as probe:
        Loss.of(probe.samples)  # refuses a task with nothing to score, before the kernels are measured
        kernels = head_kernels(
            model,
            prompts=max(LEAST_KERNEL_PROMPTS, 3 * prompts // 2),
            digits=task.digits,
            format=task.format,
            seed=seed,
            memory_gb=memory_gb,
            progress=progress,
        )
        again = [probe.for_task(task_for(seed + step).part(slice(half))) for step in range(1, seeds)]
        found = _circuit(probe, half, again, match, bool(mlps), progress)
        scores = [classical_scores(probe), jittered_repeat(probe, max(LEAST_JITTER_PROMPTS, prompts // 2), progress)]

    # `n` is taken by the kernels' bands, and `prompt` and `sample` by the task.
    kernels = kernels.drop_vars(["prompt", "sample"]).rename(
        samples="kernel_samples", prompt="kernel_prompt", sample="kernel_sample"
    )
    asked = task.samples.rename({"n": "truth_length"} if "n" in task.samples.dims else {})
    asked = asked.assign(selected=("prompt", np.arange(count) < half))
    result = xr.merge([kernels, *scores, found, asked], join="exact", compat="equals", combine_attrs="override")
    result.attrs = task.samples.attrs | {"seed": seed, "selection_prompts": half, "judging_prompts": count - half}
    result.attrs |= {name: kernels.attrs[name] for name in ("writes_undefined",) if name in kernels.attrs}
    settings = {"prompts": prompts, "lengths": probe.tree.lengths, "match": match, "mlps": bool(mlps), "seeds": seeds}
    result = recorded(result, probe.provenance, **settings).assign_attrs(match=match)
    return result.assign_attrs(summary=summary(result))


def _circuit(probe: Probe, half: int, again: list[Probe], match: str, mlps: bool, progress: bool) -> xr.Dataset:
    """The first `half` of the prompts selects, and the rest judges. `again` holds those of the further seeds."""
    sites, judged = candidates(probe, mlps), len(probe.values) - half
    runs = (1 + len(again)) * expected_runs(half, match)
    runs += faithfulness.judging_runs(judged) + faithfulness.curve_runs(judged, len(sites))
    with counting_runs("circuit", runs, progress) as done:
        everything = Trial.begin(probe, done, sites)
        selecting, judging = everything.part(slice(half)), everything.part(slice(half, None))
        # With the MLPs ablated any model is lost, so whether it does the task is asked of its heads alone.
        of_heads = Trial.begin(probe, done, candidates(probe, False)).part(slice(half)) if mlps else selecting
        if not does_task(of_heads):
            return _no_circuit(of_heads)
        chosen = select(selecting.matching(match))
        found = faithfulness.judge(judging, chosen.circuit).merge(faithfulness.size_curves(judging, chosen.rank))
        others = [select(Trial.begin(each, done, sites).matching(match)).circuit for each in again]

    per_site = {"circuit": chosen.circuit, "attribution": chosen.attribution, "mask_rank": chosen.rank + 1}
    if others:
        per_site["chosen_share"] = np.mean([chosen.circuit, *others], axis=0)
        found["size_by_seed"] = "selection", np.sum([chosen.circuit, *others], axis=1)
    for name, values in per_site.items():
        found[name], by_mlp = _on_grid(probe, sites, values)
        if mlps:
            found[f"{name}_mlps"] = by_mlp
    found["circuit"] = remembering(found["circuit"], selecting.probe.task)
    return found.assign(does_task=True, uniform_loss=np.log(probe.task.bins))


def _no_circuit(trial: Trial) -> xr.Dataset:
    shape = trial.probe.adapter.layers, trial.probe.adapter.heads
    return xr.Dataset(
        {
            "does_task": False,
            "circuit": (HEAD, np.zeros(shape, dtype=bool)),
            "attribution": (HEAD, np.full(shape, np.nan)),
            "loss": trial.clean_loss.mean(),
            "uniform_loss": np.log(trial.probe.task.bins),
        }
        | with_interval("gain", (), mean_interval(trial.gain))
    )


def _on_grid(probe: Probe, sites: Sites, values: Shaped[np.ndarray, "site"]) -> tuple[xr.Variable, xr.Variable]:
    """By layer and head, and for the MLPs by layer. What was no candidate is NaN, or False."""
    missing = False if values.dtype == bool else np.nan
    heads, mlps = np.full((probe.adapter.layers, probe.adapter.heads), missing), np.full(probe.adapter.layers, missing)
    for site, value in zip(sites, values, strict=True):
        if site.kind == "mlp":
            mlps[site.layer] = value
        else:
            heads[site.layer, site.head] = value
    return xr.Variable(HEAD, heads), xr.Variable("layer", mlps)
