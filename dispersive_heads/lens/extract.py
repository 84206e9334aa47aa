"""Hierarchy-PDF: the model's density for the next number, at every context length, from one pass."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike

from dispersive_heads.density.samples import Lengths, Samples, check_size
from dispersive_heads.errors import InputError, whole_number
from dispersive_heads.format import Format
from dispersive_heads.lens.gate import Gate
from dispersive_heads.lens.interventions import Intervention, gate_for, settings_of, with_donors
from dispersive_heads.lens.kept import kept_for, run_key
from dispersive_heads.lens.orders import over_orders, probes_by_order
from dispersive_heads.lens.probe import Probe, open_probe
from dispersive_heads.progress import inner_bar, progress_bar
from dispersive_heads.provenance import recorded
from dispersive_heads.task import Task, chosen_format

MAX_ORDERS = 10_000

Densities = tuple[Float[np.ndarray, "prompt n bin"], Float[np.ndarray, "prompt n"]]
"""The pdf and the format mass."""


def extract(
    model: Any,
    samples: Samples,
    *,
    lengths: Lengths | None = None,
    ablate: Intervention | None = None,
    orders: int = 1,
    truth: ArrayLike | None = None,
    digits: int | None = None,
    format: Format | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """What the model predicts for the next number after the first n samples.

    Each token's softmax is renormalised over the tokens that can continue a number. The density describes the model
    only as far as `format_mass`, the share of the full softmax that this keeps, is high.

    Args:
        model: A `HookedTransformer` or `TransformerBridge`. Hooks on it see and change the run; `token_table` says
            what each row of their activations is.
        samples: From a target or `read_samples`, or whole numbers as `[sample]` or `[prompt, sample]`.
        lengths: The n at which to predict; by default every one.
        ablate: An `Ablation`, a `SinkEdit` or the result of `fit_programs`, to act during the run.
        orders: Average over this many orders of the first n samples: the one given, and others drawn by `seed`. Each
            length and order is then a run with a tree of its own, so give a few `lengths`.
        truth: The density that the samples came from, if they do not carry it.
        digits: 1, 2 or 3, if the samples do not say.
        format: How the numbers are written. By default that of `samples` if it is an earlier result, else `49,07,52`.
        memory_gb: The most working memory to plan for; by default half of what is free.
        progress: Show a bar for long work.

    Returns:
        `pdf[prompt, n, bin]` and `format_mass[prompt, n]`, with the samples, and any `donors` of the ablation.
        Over several orders, also `order_distance`, the mean Hellinger distance of one order's density from their mean,
        and `order_error`, how far that mean is likely to be from the mean over all orders.

    Raises:
        InputError: If the samples are not bins, the tokenizer cannot spell the format, the prompt or the result is too
            large, or a hook sits where the model would never call it.
    """
    task = Task.given(
        samples, lengths=lengths, truth=truth, digits=digits, format=chosen_format(format, samples, ablate), seed=seed
    )
    if whole_number("orders", orders) > MAX_ORDERS:
        raise InputError(f"{orders:,} orders are over the limit of {MAX_ORDERS:,}")
    with open_probe(model, task, memory_gb=memory_gb) as probe:
        gate = gate_for(probe, ablate)
        if orders == 1:
            result = read_trajectory(probe, gate, progress=progress)
        else:
            result = read_over_orders(probe, orders, ablate, progress=progress)
        return recorded(with_donors(result, gate), probe.provenance, ablate=settings_of(ablate))


def read_over_orders(
    probe: Probe, orders: int, ablate: Intervention | None = None, *, progress: bool = False
) -> xr.Dataset:
    if "truth" in probe.task.samples and "n" in probe.task.samples["truth"].dims:
        raise InputError("this truth changes with n, so the samples' order matters and cannot be averaged out")
    check_size("the densities", len(probe.values), max(orders, len(probe.tree.lengths)), probe.task.bins)

    def runs_at(n: int) -> list[xr.Dataset]:
        gate, runs = gate_for(probe.on(probe.values, [n]), ablate), []
        for one in probes_by_order(probe, n, orders):
            runs.append(read_trajectory(one, gate and gate.on(one)))
            bar.update(n + 1)
        return runs

    with progress_bar("orders", orders * int((probe.tree.lengths + 1).sum()), "sample", progress) as bar:
        return over_orders(probe, orders, runs_at)


def read_trajectory(probe: Probe, gate: Gate | None = None, *, progress: bool = False) -> xr.Dataset:
    """A clean run that was made before, on the same state of the model, is not made again."""
    check_size("the densities", len(probe.values), len(probe.tree.lengths), probe.task.bins)
    pdf, format_mass = _run(probe, gate, progress) if gate else _clean_run(probe, progress)
    return probe.samples.assign(pdf=(("prompt", "n", "bin"), pdf), format_mass=(("prompt", "n"), format_mass))


def _clean_run(probe: Probe, progress: bool) -> Densities:
    if (kept := kept_for(probe)) is None:
        return _run(probe, None, progress)
    key = run_key(probe)
    earlier_pdf, earlier_mass = kept.get((key, "pdf")), kept.get((key, "format_mass"))
    if earlier_pdf is not None and earlier_mass is not None:
        return earlier_pdf.numpy(), earlier_mass.numpy()
    pdf, format_mass = _run(probe, None, progress)
    kept.put((key, "pdf"), torch.from_numpy(pdf))
    kept.put((key, "format_mass"), torch.from_numpy(format_mass))
    return pdf, format_mass


def _run(probe: Probe, gate: Gate | None, progress: bool) -> Densities:
    shape = len(probe.values), len(probe.tree.lengths), probe.task.bins
    pdf, format_mass = np.empty(shape), np.empty(shape[:2])

    def run(prompts: slice) -> None:
        readout = probe.path.run(probe.start(prompts), [] if gate is None else gate.taps(prompts))
        pdf[prompts], format_mass[prompts] = readout.as_arrays()
        bar.update(prompts.stop - prompts.start)

    bar = progress_bar("extract", len(pdf), "prompt", True) if progress else inner_bar("prompts", len(pdf), "prompt")
    with bar:
        probe.for_batches(run)
    require_finite(pdf, probe)
    return pdf, format_mass


def require_finite(pdf: Float[np.ndarray, "... bin"], probe: Probe) -> None:
    if np.isnan(pdf).any():
        raise InputError(f"the model's logits are not finite in {probe.provenance['dtype']}; check its hooks and dtype")
