"""The logit lens for densities: what the model would predict if it ended after each layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from dispersive_heads.density.distances import cross_entropy, hellinger
from dispersive_heads.density.fit import fit_kernel
from dispersive_heads.density.kernel import log_width
from dispersive_heads.density.samples import Lengths, Samples, check_size, next_sample, truth_by_length
from dispersive_heads.format import Format
from dispersive_heads.lens import hook_names
from dispersive_heads.lens.extract import require_finite
from dispersive_heads.lens.gate import Gate
from dispersive_heads.lens.interventions import Intervention, gate_for, settings_of, with_donors
from dispersive_heads.lens.probe import Probe, open_probe
from dispersive_heads.lens.prompt.readout import Readout
from dispersive_heads.progress import progress_bar
from dispersive_heads.provenance import recorded
from dispersive_heads.stats.intervals import Estimate, known_mean, mean_interval, with_interval
from dispersive_heads.task import Task, chosen_format

# A layer's width has settled if its interval lies within this factor of the last layer's, either way.
SETTLED_FACTOR = 1.5
# In nats. Prompts that agree exactly make any trifle significant.
LEAST_ADVANTAGE = 0.01


def layer_lens(
    model: Any,
    samples: Samples,
    *,
    lengths: Lengths | None = None,
    ablate: Intervention | None = None,
    truth: ArrayLike | None = None,
    digits: int | None = None,
    format: Format | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """The density after every layer, read off the residual stream by the model's own final norm and unembedding.

    This shows where the prediction appears in the directions that the unembedding reads. An earlier layer may hold it
    in other directions, and its logits may have another scale, which the fitted width takes for a wider or narrower
    kernel. So the lens describes; `sweep` and `patch_paths` show cause.

    Args:
        lengths: The n at which to predict; by default every one.
        model, samples, ablate, truth, digits, format, seed, memory_gb, progress: As in `extract`.

    Returns:
        A trajectory with `pdf[layer, prompt, n, bin]` and `format_mass`, whose last layer is what `extract` gives.
        With intervals across prompts: each layer's `mean_loss`; `mismatched_loss`, the same densities scored against
        another prompt's truth or samples, and the `advantage` of the first over the second; the Hellinger
        `distance_to_last`; the fitted `mean_width[layer, n]`, a geometric mean; and its `width_ratio` to the last
        layer's. Three verdicts mark the layers from which on something clearly holds: `informed`, an advantage, which
        needs prompts that differ in their truth; `formed`, a loss below a uniform guess's; and `width_settled`, that
        and a width within 1.5 times the last layer's.

    Raises:
        InputError: As `extract`.
    """
    format = chosen_format(format, samples, ablate)
    task = Task.given(samples, lengths=lengths, truth=truth, digits=digits, format=format, seed=seed)
    with open_probe(model, task, memory_gb=memory_gb) as probe:
        gate = gate_for(probe, ablate)
        depth = _read_layers(probe, gate, progress)
    return recorded(with_donors(_with_summaries(depth), gate), probe.provenance, ablate=settings_of(ablate))


def _read_layers(probe: Probe, gate: Gate | None, progress: bool) -> xr.Dataset:
    shape = probe.adapter.layers, len(probe.values), len(probe.tree.lengths), probe.task.bins
    check_size("the densities", *shape)
    pdf, format_mass = np.empty(shape), np.empty(shape[:-1])

    def run(prompts: slice) -> None:
        for layer, readout in enumerate(_after_each_layer(probe, gate, prompts)):
            pdf[layer, prompts], format_mass[layer, prompts] = readout.as_arrays()
        bar.update(prompts.stop - prompts.start)

    with progress_bar("layers", len(probe.values), "prompt", progress) as bar:
        probe.for_batches(run)
    require_finite(pdf, probe)
    dims = ("layer", "prompt", "n", "bin")
    depth = probe.samples.assign(pdf=(dims, pdf), format_mass=(dims[:-1], format_mass))
    return depth.assign_coords(layer=np.arange(len(pdf)))


def _after_each_layer(probe: Probe, gate: Gate | None, prompts: slice) -> Iterator[Readout]:
    start, layers = probe.start(prompts), probe.adapter.layers
    held: list[Tensor] = []
    for layer in range(layers):
        start = probe.path.advance(start, layer + 1, gate.taps(prompts, layers=range(layer, layer + 1)) if gate else [])
        if start.entering is not None:
            yield probe.path.run(replace(start.repeated(1), layer=layers))
            continue
        # The plain path cannot skip layers, so it runs them and then overwrites what they made.
        hold = hook_names.residual_after(layer), lambda stream, rows: held.append(stream.clone())
        overwrite = hook_names.residual_after(layers - 1), lambda stream, rows: held.pop().to(stream)
        yield probe.path.run(start, [*(gate.taps(prompts) if gate else []), hold, overwrite])


def _with_summaries(depth: xr.Dataset) -> xr.Dataset:
    pdf, bins = depth["pdf"].values, depth.sizes["bin"]
    if "truth" in depth:
        target = truth_by_length(depth)
    else:
        target = next_sample(depth["samples"].values, depth["n"].values, bins)
    by_prompt = known_mean(cross_entropy(target, pdf))
    loss, (mismatched, advantage) = mean_interval(by_prompt), _against_partners(pdf, target, by_prompt)
    log_widths = log_width(fit_kernel(depth)["width"].values)
    width_ratio = mean_interval(known_mean(log_widths - log_widths[-1])).map(np.exp)

    summaries = with_interval("mean_width", ("layer", "n"), mean_interval(log_widths.transpose(0, 2, 1)).map(np.exp))
    by_layer = {"mean_loss": loss, "mismatched_loss": mismatched, "advantage": advantage, "width_ratio": width_ratio}
    by_layer["distance_to_last"] = mean_interval(hellinger(pdf, pdf[-1]).mean(-1))
    for name, estimate in by_layer.items():
        summaries |= with_interval(name, ("layer",), estimate)

    formed = loss.high < np.log(bins) - LEAST_ADVANTAGE
    near_last = (width_ratio.low > 1 / SETTLED_FACTOR) & (width_ratio.high < SETTLED_FACTOR)
    verdicts = {"informed": advantage.low > LEAST_ADVANTAGE, "formed": formed, "width_settled": formed & near_last}
    summaries |= {name: ("layer", _from_here_on(holds)) for name, holds in verdicts.items()}
    return depth.assign(summaries).assign(uniform_loss=np.log(bins), settled_factor=SETTLED_FACTOR)


def _against_partners(
    pdf: Float[np.ndarray, "layer prompt n bin"],
    target: Float[np.ndarray, "prompt n bin"],
    own_loss: Float[np.ndarray, "layer prompt"],
) -> tuple[Estimate, Estimate]:
    """The loss when the prompts swap targets in pairs, and its excess over their own. Pairs are independent."""
    paired = np.arange(len(target) // 2 * 2)
    swapped = known_mean(cross_entropy(target[paired ^ 1], pdf[:, paired]))
    loss, excess = (
        replace(mean_interval((each[:, ::2] + each[:, 1::2]) / 2), prompts=len(paired))
        for each in (swapped, swapped - own_loss[:, paired])
    )
    return loss, excess


def _from_here_on(holds: Bool[np.ndarray, "layer"]) -> Bool[np.ndarray, "layer"]:
    return np.logical_and.accumulate(holds[::-1])[::-1]
