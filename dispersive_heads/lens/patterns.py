"""Attention patterns of chosen heads on one plain prompt, for looking at."""

from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from dispersive_heads.density.samples import Samples, check_size
from dispersive_heads.errors import InputError, whole_number
from dispersive_heads.format import Format
from dispersive_heads.lens import hook_names
from dispersive_heads.lens.ablation import Heads, head_mask, head_pairs
from dispersive_heads.lens.cache import label_rows
from dispersive_heads.lens.engine.taps import Tap
from dispersive_heads.lens.interventions import Intervention, as_programs, gate_for, settings_of, with_donors
from dispersive_heads.lens.probe import open_probe
from dispersive_heads.lens.programs.running import program_patterns
from dispersive_heads.lens.weights import OutputNorms, averages_values
from dispersive_heads.provenance import recorded
from dispersive_heads.task import Task, chosen_format


def attention(
    model: Any,
    samples: Samples,
    heads: Heads,
    *,
    prompt: int = 0,
    ablate: Intervention | None = None,
    digits: int | None = None,
    format: Format | None = None,
) -> xr.Dataset:
    """Where some heads look on one of the prompts, for `plot.attention`.

    Args:
        heads: As in `Ablation`.
        prompt: The index of the prompt.
        model, samples, ablate, digits, format: As in `extract`. An ablation replaces what a head outputs, so it changes
            where later heads look, and not where that head does.

    Returns:
        The prompt's token table, with `pattern[shown, token, key]` and `value_norm[shown, key]`: the length of what
        the head would add to the residual stream by attending fully to that key, before the scale of any norm after
        attention. It is NaN where a gate or a clip keeps a head's output from being an average of its values.
        If `ablate` holds programs, also `program_pattern`: where each head's program looks, or NaN if it has none.

    Raises:
        InputError: As `extract`, or if a head or the prompt does not exist.
    """
    format = chosen_format(format, samples, ablate)
    task, pairs = Task.given(samples, digits=digits, format=format), head_pairs(heads)
    if not pairs:
        raise InputError("heads is empty")
    if whole_number("prompt", prompt, least=0) >= len(task.values):
        raise InputError(f"prompt {prompt} does not exist: there are {len(task.values)}")
    with open_probe(model, task.at_end()) as opened:
        probe, only = opened.on(opened.values, []), slice(prompt, prompt + 1)
        adapter, size, gate = probe.adapter, probe.tree.size, gate_for(probe, ablate)
        layers = np.flatnonzero(head_mask(pairs, adapter.layers, adapter.heads).any(1)).tolist()
        check_size("the patterns", len(pairs), size, size)
        probe.batch_size(patterns=True)
        pattern, norm = torch.empty(len(pairs), size, size), torch.empty(len(pairs), size)
        norms = OutputNorms(adapter)

        def taps(layer: int) -> list[Tap]:
            shown = [index for index, pair in enumerate(pairs) if pair[0] == layer]
            chosen, held = [pairs[index][1] for index in shown], {}  # type: ignore[var-annotated]

            def keep(name: str, value: Tensor, _: Tensor) -> None:
                held[name] = value
                if len(held) == len(names):
                    looks, values, z = map(held.pop, names)
                    pattern[shown] = looks[0, chosen].float().cpu()
                    is_defined = probe.has_user_hooks or averages_values(looks, values, z)
                    norm[shown] = norms.of_values(layer, values)[0, chosen].cpu() if is_defined else torch.nan

            names = hook_names.pattern(layer), hook_names.values(layer), hook_names.head_outputs(layer)
            return [(name, partial(keep, name)) for name in names]

        # A sink edit acts on the scores, before the pattern. Other gates act on z, which is wanted as it was.
        watching = [tap for layer in layers for tap in taps(layer)]
        probe.path.visit(probe.start(only), watching + ([] if gate is None else gate.taps(only)))
    layer, head = np.transpose(pairs)
    result = label_rows(adapter, probe.tree, task.samples.isel(prompt=only)).isel(prompt=0)
    result = result.assign(
        pattern=(("shown", "token", "key"), pattern.numpy()),
        value_norm=(("shown", "key"), norm.numpy()),
        numbers=("number", task.values[prompt]),
    ).assign_coords(layer=("shown", layer), head=("shown", head))
    if isinstance(ablate, xr.Dataset):
        by_head = program_patterns(as_programs(ablate), probe.tree, task.values[prompt])
        shown = [by_head.get(pair, np.full((size, size), np.nan, dtype=np.float32)) for pair in pairs]
        result["program_pattern"] = result["pattern"].dims, np.array(shown)
    return recorded(with_donors(result, gate), opened.provenance, ablate=settings_of(ablate))
