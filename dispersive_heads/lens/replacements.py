"""What a gate puts in a site's place: zero, or what the site outputs on donor prompts."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dispersive_heads.density.samples import as_samples
from dispersive_heads.errors import InputError
from dispersive_heads.lens.ablation import Ablation
from dispersive_heads.lens.donors import ByHook, DonorSamples, donor_activations
from dispersive_heads.lens.engine.taps import AtRows
from dispersive_heads.lens.probe import Probe
from dispersive_heads.stats.streams import stream

MEAN_DONORS = 32


class Replacement(Protocol):
    donors: DonorSamples | None

    def on(self, probe: Probe) -> "Replacement":
        """For other prompts on the same tree."""

    def at(self, hook: str, prompts: slice) -> AtRows:
        """May run the model, so it is called before any gate is attached."""


def replacement_for(probe: Probe, ablation: Ablation, hooks: Iterable[str]) -> Replacement:
    if ablation.method == "zero":
        return Zero()
    donors, mean = _donors(probe, ablation), ablation.method == "mean"
    if len(probe.tree.lengths) > 1 and probe.adapter.depends_on_length(int(probe.tree.position.max()) + 1):
        return FromDonorsByLength(probe, donors, list(hooks), mean=mean)
    return FromDonors(probe, donors, hooks, mean=mean)


class Zero:
    donors: DonorSamples | None = None

    def on(self, probe: Probe) -> "Zero":
        return self

    def at(self, hook: str, prompts: slice) -> AtRows:
        return lambda rows: torch.zeros(())


class FromDonors:
    """Runs the donors when first needed. Their mean serves any prompts on the same tree."""

    def __init__(self, probe: Probe, donors: DonorSamples, hooks: Iterable[str], *, mean: bool) -> None:
        self.donors: DonorSamples | None = donors
        self._probe, self._samples, self._hooks, self._mean = probe, donors, list(dict.fromkeys(hooks)), mean
        self._position = torch.as_tensor(probe.tree.position)
        self._held: ByHook = {}
        self._held_for: slice | None = None

    def on(self, probe: Probe) -> "FromDonors":
        return self

    def at(self, hook: str, prompts: slice) -> AtRows:
        by_position = self.by_position(hook, prompts)
        return lambda rows: by_position[:, self._position.to(rows.device)[rows]]

    def by_position(self, hook: str, prompts: slice) -> Float[Tensor, "#prompt position ..."]:
        if hook not in self._hooks:
            raise LookupError(f"the donors were not run for {hook!r}, so there is nothing to put in its place")
        # Resampling holds one batch's donors at a time, so that memory does not grow with the prompts.
        needed = slice(0, len(self._samples)) if self._mean else prompts
        if self._held_for != needed:
            self._held, self._held_for = {}, None
            with torch.no_grad():
                self._held = donor_activations(self._probe, self._samples[needed], self._hooks, self._mean)
            self._held_for = needed
        return self._held[hook]


class FromDonorsByLength:
    """For a model whose activations depend on how long the whole prompt is, as they do under LongRoPE.

    Such a model runs one ordinary prompt at a time, and each prompt gets donors that were run at its own length.
    """

    def __init__(self, probe: Probe, donors: DonorSamples, hooks: list[str], *, mean: bool) -> None:
        self.donors: DonorSamples | None = donors
        self._each = [FromDonors(probe.on(probe.values, [n]), donors, hooks, mean=mean) for n in probe.tree.lengths]

    def on(self, probe: Probe) -> "FromDonorsByLength":
        return self

    def at(self, hook: str, prompts: slice) -> AtRows:
        by_tokens = {run.shape[1]: run for run in (each.by_position(hook, prompts) for each in self._each)}
        # The rows of an ordinary prompt are its positions, in order.
        return lambda rows: by_tokens[len(rows)]


def _donors(probe: Probe, ablation: Ablation) -> DonorSamples:
    prompts, bins = len(probe.values), probe.task.bins
    # The branches stand where the next number would, so a donor needs that number too.
    needed = probe.tree.samples + (probe.tree.size > probe.tree.trunk)
    if ablation.donors is None:
        return _uniform_donors(ablation, prompts, needed, bins)
    try:
        donors = as_samples(ablation.donors, digits=probe.task.digits)["samples"].values
    except InputError as error:
        raise InputError(f"in the donors, {error}") from None
    if donors.shape[1] < needed:
        raise InputError(f"each donor needs {needed} samples for length {probe.tree.samples}, not {donors.shape[1]}")
    if ablation.method == "resample":
        if 1 < len(donors) < prompts:
            raise InputError(f"resampling {prompts} prompts needs one donor, or one for each, not {len(donors)}")
        donors = donors[np.arange(prompts) % len(donors)]
    return donors[:, :needed]


def _uniform_donors(ablation: Ablation, prompts: int, samples: int, bins: int) -> DonorSamples:
    """More prompts or longer ones keep the earlier draws, so a density does not depend on what else was asked for."""
    rng = stream(ablation.seed, "donors")
    if ablation.method == "resample":
        return np.array([(child.random(samples) * bins).astype(int) for child in rng.spawn(prompts)])
    # One donor per slice of the domain at each position, which makes the mean far less noisy.
    order, within = rng.random((samples, 2, MEAN_DONORS)).transpose(1, 2, 0)
    return ((order.argsort(0) + within) * bins / MEAN_DONORS).astype(int)
