"""What each head does on each prompt, as numbers to set against the kernel fitted to that prompt."""

from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.density.samples import Lengths, Samples, bin_counts, check_size
from dispersive_heads.errors import InputError
from dispersive_heads.format import Format
from dispersive_heads.heads.describe.layers import LayerView, paths_or_reason, watch_layers
from dispersive_heads.lens import DirectPaths, OutputNorms, Probe, decompose, open_probe
from dispersive_heads.progress import progress_bar
from dispersive_heads.provenance import recorded
from dispersive_heads.task import Task

MEASURES = ("attention_entropy", "attention_width", "number_mass", "output_norm", "direct_effect")


def head_activity(
    model: Any,
    samples: Samples,
    *,
    lengths: Lengths | None = None,
    digits: int | None = None,
    format: Format | None = None,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """What each head does at each token of the n-th sample, and at the separator after it.

    These describe a run. That one of them follows the fitted kernel shows no cause; see `correlate`. The arguments are
    those of `extract`, but the lengths are by default 4, 8, 16 and 32.

    Returns:
        `activity[layer, head, role, measure, prompt, n]`, with these measures:

        - `attention_entropy`: over all tokens, in nats.
        - `attention_width`: the standard deviation of the samples' values, weighted by the attention to them.
        - `number_mass`: the attention to the samples before this one.
        - `output_norm`: the length of what the head adds to the residual stream.
        - `direct_effect`: the logit that it gives the next token of the samples seen, over the mean of all valid
          tokens. NaN at a token that is followed by a separator, and everywhere if the model has no direct paths; the
          attribute `writes_undefined` then says why.

        A layer with no softmax attention has NaN.

    Raises:
        InputError: As `extract`, or at length 0.
    """
    task = Task.given(samples, lengths=lengths, digits=digits, format=format).at_usual_lengths()
    with open_probe(model, task, memory_gb=memory_gb) as opened:
        chosen, adapter, roles = opened.tree.lengths, opened.adapter, list(opened.tree.spelling.query_tokens)
        if chosen.min() == 0:
            raise InputError("activity is measured at a sample's tokens, so length 0 has none")
        shape = adapter.layers, adapter.heads, len(roles), len(MEASURES), len(opened.values), len(chosen)
        check_size("the activity", *shape)
        probe = opened.on(opened.values[:, : chosen.max()], [])
        activity, meter = torch.full(shape, torch.nan, device=adapter.device), _Meter(probe, chosen)

        def work(prompts: slice) -> None:
            def see(view: LayerView) -> None:
                for index, token in enumerate(probe.tree.spelling.query_tokens.values()):
                    for name, values in meter.measures(view, token, prompts).items():
                        activity[view.layer, :, index, MEASURES.index(name), prompts] = values.transpose(0, 1)

            watch_layers(probe, meter.paths, prompts, see)
            bar.update(prompts.stop - prompts.start)

        with progress_bar("activity", len(probe.values), "prompt", progress) as bar:
            probe.for_batches(work, patterns=True)
    dims = ("layer", "head", "role", "measure", "prompt", "n")
    result = opened.samples.assign(activity=(dims, activity.cpu().double().numpy()))
    result = result.assign_coords(
        layer=np.arange(adapter.layers), head=np.arange(adapter.heads), role=roles, measure=list(MEASURES)
    )
    return recorded(result, opened.provenance).assign_attrs(meter.undefined)


class _Meter:
    def __init__(self, probe: Probe, lengths: Int[np.ndarray, "n"]) -> None:
        tree, self._tree, self._device = probe.tree, probe.tree, probe.adapter.device
        self.paths, self.undefined = paths_or_reason(probe)
        self._norms, on_device = OutputNorms(probe.adapter, self.paths), partial(torch.tensor, device=self._device)
        self._rows = {token: on_device(tree.token_rows(token)[lengths - 1]) for token in range(tree.spelling.period)}
        self._earlier = on_device(np.arange(tree.samples) < lengths[:, None] - 1)
        self._values = on_device(probe.values).float()
        seen_share = torch.tensor(bin_counts(probe.values, lengths, probe.task.bins) / lengths[:, None]).float()
        choices = torch.nn.functional.one_hot(torch.tensor(tree.trie.choice)).float()
        self._favoured = torch.einsum("pnb,btc->ptnc", seen_share - 1 / probe.task.bins, choices).to(self._device)
        """For each token of a number, how much more often than by chance the samples seen have each choice."""

    def measures(self, view: LayerView, token: int, prompts: slice) -> dict[str, Float[Tensor, "batch head n"]]:
        tree, rows = self._tree, self._rows[token].to(view.z.device)
        pattern, z = view.pattern[:, :, rows].to(self._device), view.z[:, rows]
        on_samples = tree.by_sample(pattern).sum(-1) * self._earlier
        values = self._values[prompts, None, None]
        found = {
            "attention_entropy": torch.special.entr(pattern).sum(-1),
            "attention_width": _weighted_sd(values, on_samples),
            "number_mass": on_samples.sum(-1),
            "output_norm": self._norms.of_z(view.layer, z),
        }
        predicted = (token + 1) % tree.spelling.period
        if self.paths is not None and view.factor is not None and predicted < tree.spelling.depth:
            logits = self.paths.of_values(view.layer, z) * view.factor[:, rows, None]
            found["direct_effect"] = torch.einsum(
                "bnhc,bnc->bhn", logits, self._favoured[prompts, predicted].to(logits)
            )
        return found


def _weighted_sd(values: Float[Tensor, "... sample"], weights: Float[Tensor, "... sample"]) -> Float[Tensor, "..."]:
    share = weights / weights.sum(-1, keepdim=True)
    return (share * (values - (share * values).sum(-1, keepdim=True)) ** 2).sum(-1).sqrt()


def direct_effects(
    model: Any,
    samples: Samples,
    *,
    lengths: Lengths | None = None,
    digits: int | None = None,
    format: Format | None = None,
    memory_gb: float | None = None,
) -> xr.Dataset:
    """What each head adds straight to the logit of each number token, with every norm's scale held as in the run.

    What a head does through later layers is counted as theirs. The arguments are those of `extract`, but the lengths
    are by default 4, 8, 16 and 32.

    Returns:
        `direct[layer, head, prompt, n, prefix, next]`, where `prefix` is the part of the next number already written.
        Summed over the heads, and with the `rest` (embeddings, MLPs and biases), it equals `logit`. A layer with no
        softmax attention has NaN, and is part of the rest.

    Raises:
        InputError: As `extract`, or if the terms do not add up to the model's own activations, which each run checks.
    """
    task = Task.given(samples, lengths=lengths, digits=digits, format=format).at_usual_lengths()
    with open_probe(model, task, memory_gb=memory_gb) as probe:
        trie, adapter, paths = probe.tree.trie, probe.adapter, DirectPaths(probe)
        shape = adapter.layers, adapter.heads, len(probe.values), len(probe.tree.lengths), *trie.valid.shape
        check_size("the direct effects", *shape)
        direct, logit = np.empty(shape), np.empty(shape[2:])

        def work(prompts: slice) -> None:
            terms = decompose(probe, paths, prompts)
            direct[:, :, prompts], logit[prompts] = terms.heads.cpu(), terms.logits.cpu()

        probe.for_batches(work)
    rest = logit - direct.sum((0, 1))
    direct[~np.isin(np.arange(adapter.layers), adapter.attention_layers)] = np.nan
    decode, dims = adapter.decode, ("prompt", "n", "prefix", "next")
    result = probe.samples.assign(
        direct=(("layer", "head", *dims), direct), logit=(dims, logit), rest=(dims, rest)
    ).assign_coords(
        layer=np.arange(adapter.layers),
        head=np.arange(adapter.heads),
        prefix=[decode(list(tokens)) for tokens in trie.prefixes],
        next=[decode([token]) for token in trie.vocabulary.tolist()],
    )
    return recorded(result, probe.provenance)
