"""Attention patterns of chosen heads on one plain prompt, for looking at."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from dispersive_heads.density.samples import Samples, as_samples, check_size
from dispersive_heads.errors import InputError, whole_number
from dispersive_heads.lens import sites
from dispersive_heads.lens.ablation import Heads, head_mask, head_pairs
from dispersive_heads.lens.cache import label_rows
from dispersive_heads.lens.probe import open_probe
from dispersive_heads.provenance import recorded


def attention(model: Any, samples: Samples, heads: Heads, *, prompt: int = 0, digits: int | None = None) -> xr.Dataset:
    """`pattern[shown, token, key]` and `value_norm[shown, key]` on one of the prompts, for `plot.attention`.

    `value_norm` is the length of what the head would add to the residual stream by attending fully to that key.
    """
    base, pairs = as_samples(samples, digits=digits), head_pairs(heads)
    if not pairs:
        raise InputError("heads is empty")
    if whole_number("prompt", prompt, least=0) >= base.sizes["prompt"]:
        raise InputError(f"prompt {prompt} does not exist: there are {base.sizes['prompt']}")
    base = base.isel(prompt=[prompt])
    with open_probe(model, base, base.sizes["sample"]) as opened:
        probe = opened.on(opened.values, [])
        adapter, size = probe.adapter, probe.tree.size
        layers = np.flatnonzero(head_mask(pairs, adapter.layers, adapter.heads).any(1)).tolist()
        check_size("the patterns", len(pairs), size, size)
        probe.batch_size(patterns=True)
        pattern, norm = torch.empty(len(pairs), size, size), torch.empty(len(pairs), size)

        def taps(layer: int) -> list:
            shown = [index for index, pair in enumerate(pairs) if pair[0] == layer]
            chosen = torch.tensor([pairs[index][1] for index in shown])

            def keep_pattern(value: Tensor, _: Tensor) -> None:
                pattern[shown] = value[0, chosen].float().cpu()

            def keep_norm(value: Tensor, _: Tensor) -> None:
                read = value[0, :, chosen // (adapter.heads // value.shape[2])].transpose(0, 1)
                norm[shown] = (read @ model.blocks[layer].attn.W_O[chosen]).float().norm(dim=-1).cpu()

            return [(sites.pattern(layer), keep_pattern), (sites.values(layer), keep_norm)]

        probe.path.visit(probe.start(slice(1)), [tap for layer in layers for tap in taps(layer)])
    result = (
        label_rows(adapter, probe.tree, base)
        .isel(prompt=0)
        .assign(
            pattern=(("shown", "token", "key"), pattern.numpy()),
            value_norm=(("shown", "key"), norm.numpy()),
            numbers=("number", base["samples"].values[0]),
        )
    )
    layer, head = np.transpose(pairs)
    return recorded(result.assign_coords(layer=("shown", layer), head=("shown", head)), probe.provenance)
