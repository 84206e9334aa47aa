"""Judge a set of heads on any prompts."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from dispersive_heads.density.samples import Lengths, Samples
from dispersive_heads.errors import InputError
from dispersive_heads.format import Format
from dispersive_heads.heads.ablate.faithfulness import judge, judging_runs
from dispersive_heads.heads.ablate.overlap import without_selection_prompts
from dispersive_heads.heads.ablate.selection import does_task
from dispersive_heads.heads.ablate.trial import Trial, counting_runs
from dispersive_heads.lens import Ablation, Heads, Probe, Sites, head_sites, layer_sites, open_probe
from dispersive_heads.provenance import recorded
from dispersive_heads.task import Task, chosen_format


def candidates(probe: Probe, mlps: bool) -> Sites:
    """The sites that a circuit is chosen from, as a list. Whatever is not among them stays on."""
    adapter = probe.adapter
    heads = head_sites(adapter.layers, adapter.heads)[adapter.attention_layers].ravel()
    return np.concatenate([heads, layer_sites("mlp", adapter.layers)]) if mlps else heads


def evaluate_circuit(
    model: Any,
    heads: Heads,
    samples: Samples,
    *,
    mlps: Iterable[int] | None = None,
    resample: bool = True,
    lengths: Lengths | None = None,
    truth: ArrayLike | None = None,
    digits: int | None = None,
    format: Format | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """How much of what attention contributes to these prompts is due to these heads.

    The shares are fair only on prompts that played no part in choosing the heads. Given the `circuit` of a search,
    prompts that selected it are recognised and left out, with a warning; for any other heads that is your care.

    Args:
        heads: As in `Ablation`.
        mlps: The layers whose MLPs belong to the set. If given, the other MLPs are ablated along with the other heads,
            and the gain includes theirs. By default every MLP stays on.
        resample: Also judge the set under resample ablation, which on 16 prompts nearly doubles the time.
        lengths: By default 4, 8, 16 and 32, as far as the samples go.
        format: By default that of the search that `heads` came from, if any.
        seed: Draws the donors and the random sets.
        model, samples, truth, digits, memory_gb, progress: As in `extract`.

    Returns:
        Under mean ablation, the `gain`, and the share of it that is `kept` with only these heads and `lost` without
        them; the `kl` divergence from the model with every head ablated, and the share of it that these heads remove,
        `kl_removed`; and the fitted `width[run, length]` of the whole model, of the heads alone and without them, with
        the second over the first as `width_ratio` and `width_ratio_by_n`. The variables that begin `random_` are for
        layer-matched random sets, on up to 32 prompts, and those that begin `resampled_` are under resample ablation,
        on up to 16. The shares mean little unless the model `does_task` on these `prompts`.

    Raises:
        InputError: As `extract`; if there is nothing to score; or if every prompt selected the circuit.
    """
    format = chosen_format(format, samples, heads)
    task = Task.given(samples, lengths=lengths, truth=truth, digits=digits, format=format, seed=seed)
    task = without_selection_prompts(task.at_usual_lengths(scored=True), heads)
    with open_probe(model, task, memory_gb=memory_gb) as probe:
        asked = Ablation(heads, mlps=() if mlps is None else mlps)
        members, sites = asked.sites(probe.adapter.layers, probe.adapter.heads), candidates(probe, mlps is not None)
        if absent := [site for site in members if site not in sites]:
            raise InputError(f"layer {absent[0].layer} has no attention heads")
        with counting_runs("circuit", judging_runs(len(probe.values), resample), progress) as done:
            trial = Trial.begin(probe, done, sites)
            result = judge(trial, np.array([site in members for site in sites]), resample)
            result = result.assign(does_task=does_task(trial), prompts=len(task.values))
    settings = {"heads": sorted(asked.settings["heads"]), "mlps": None if mlps is None else asked.mlps, "seed": seed}
    return recorded(result.assign_attrs(task.samples.attrs), probe.provenance, **settings)
