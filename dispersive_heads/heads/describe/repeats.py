"""The classical head scores on repeated random tokens, and the same idea with numbers that repeat only roughly."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.lens import Probe, Start, Tap, hook_names
from dispersive_heads.progress import progress_bar
from dispersive_heads.stats.intervals import mean_interval, with_interval
from dispersive_heads.stats.streams import stream

REPEATED_TOKENS = 30
REPEATED_PROMPTS = 8
JITTERS = (0, 1, 2, 4, 8)
JITTER_PAIRS = 5
NEAR = 2


class _Patterns:
    """Taps that reduce each layer's attention pattern."""

    def __init__(self, probe: Probe, reduce: Callable[[Tensor], Tensor]) -> None:
        self._layers, self._found = probe.adapter.layers, {}  # type: ignore[var-annotated]

        def tap(layer: int) -> Tap:
            return hook_names.pattern(layer), lambda value, _: self._found.update({layer: reduce(value.float())})

        self.taps = [tap(layer) for layer in probe.adapter.attention_layers]

    def by_layer(self) -> Float[Tensor, "layer ..."]:
        """After a run. NaN in a layer that has no heads."""
        missing = torch.full(next(iter(self._found.values())).shape, torch.nan)
        return torch.stack([self._found.get(layer, missing).cpu() for layer in range(self._layers)])


def classical_scores(probe: Probe) -> xr.Dataset:
    """On a random sequence said twice, the second half's mean attention to the token before, to the earlier copy of
    itself, and to the token after that copy."""
    spelling, ordinary = probe.tree.spelling, probe.adapter.ordinary_tokens
    period = min(REPEATED_TOKENS, len(ordinary), probe.room * spelling.period // 2)
    plain = probe.on(np.zeros((1, math.ceil(2 * period / spelling.period)), dtype=int), [])
    rng, lead = stream(probe.task.seed, "repeats"), len(spelling.lead)
    bodies = [
        np.resize(rng.choice(ordinary, period, replace=False), plain.tree.size - lead) for _ in range(REPEATED_PROMPTS)
    ]
    tokens = torch.tensor([[*spelling.lead, *body] for body in bodies], device=probe.adapter.device)
    queries = np.arange(lead + period, lead + 2 * period)
    lags = {"previous_token_score": 1, "duplicate_token_score": period, "induction_score": period - 1}
    keys = queries - np.array([*lags.values()])[:, None]
    patterns = _Patterns(plain, lambda pattern: pattern[:, :, queries, keys].mean((0, 3)))
    plain.path.visit(Start(tokens), patterns.taps)
    scores = patterns.by_layer().numpy()
    return xr.Dataset({name: (("layer", "head"), scores[..., index]) for index, name in enumerate(lags)})


def _jittered_prompts(bins: int, prompts: int, seed: int) -> tuple[Int[np.ndarray, "prompt sample"], np.ndarray]:
    """Pairs A B, then one A + d. Also the index of its B, and that of another pair's B, as `[2, prompt]`."""
    rng, spacing = stream(seed, "jitter"), bins // JITTER_PAIRS
    # One A in each stretch of the domain, so that A + d stays nearest to its own.
    cues = rng.permuted(np.tile(np.arange(JITTER_PAIRS), (prompts, 1)), axis=1) * spacing
    cues += rng.integers(spacing // 4, max(1, 3 * spacing // 4), size=cues.shape)
    pairs = np.stack([cues, rng.integers(bins, size=cues.shape)], axis=-1).reshape(prompts, -1)
    cued, control = rng.permuted(np.tile(np.arange(JITTER_PAIRS), (prompts, 1)), axis=1).T[:2]
    jitter = np.resize(JITTERS, prompts) * rng.choice([-1, 1], prompts)
    cue = cues[np.arange(prompts), cued]
    last = np.where((cue + jitter >= 0) & (cue + jitter < bins), cue + jitter, cue - jitter).clip(0, bins - 1)
    return np.column_stack([pairs, last]), 2 * np.stack([cued, control]) + 1


def jittered_repeat(probe: Probe, prompts_each: int, progress: bool = False) -> xr.Dataset:
    """After A B ... A+d: the attention to B, and the probability near B, less the same for an unrelated B.

    Smoothing that ignores the context gives zero at every d, exact prefix matching only at d = 0, fuzzy beyond it.
    """
    bins = probe.task.bins
    values, followers = _jittered_prompts(bins, prompts_each * len(JITTERS), probe.task.seed)
    if values.shape[1] > probe.room:
        return xr.Dataset()
    probe = replace(probe.on(values, [values.shape[1]]), has_user_hooks=False)
    attention = np.empty((probe.adapter.layers, len(values), probe.adapter.heads))
    pdf = np.empty((len(values), bins))

    def work(prompts: slice) -> None:
        def contrast(pattern: Tensor) -> Tensor:
            on_numbers = probe.tree.by_sample(pattern[:, :, probe.tree.trunk - 1]).sum(-1)
            cued, control = (on_numbers[np.arange(len(pattern)), :, each[prompts]] for each in followers)
            return cued - control

        patterns = _Patterns(probe, contrast)
        pdf[prompts] = probe.path.run(probe.start(prompts), patterns.taps).log_pdf[:, 0].exp().cpu()
        attention[:, prompts] = patterns.by_layer()
        bar.update(prompts.stop - prompts.start)

    with progress_bar("near repeats", len(values), "prompt", progress) as bar:
        probe.for_batches(work, patterns=True)
    near = abs(np.arange(bins) - values[np.arange(len(values)), followers][..., None]) <= NEAR
    cued, control = (pdf * near).sum(-1)
    by_jitter = attention.reshape(len(attention), prompts_each, len(JITTERS), -1).mean(1)
    return xr.Dataset(
        {"jitter_attention": (("layer", "jitter", "head"), by_jitter)}
        | with_interval("jitter_boost", ("jitter",), mean_interval((cued - control).reshape(prompts_each, -1).T)),
        {"jitter": list(JITTERS)},
    ).transpose("layer", "head", ...)
