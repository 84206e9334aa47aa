"""The rows of the token tree, and activations labelled by them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Int
from torch import Tensor

from dispersive_heads.density.samples import Lengths, Samples, check_size
from dispersive_heads.errors import InputError
from dispersive_heads.format import Format
from dispersive_heads.lens.engine.taps import Tap
from dispersive_heads.lens.interventions import Intervention, gate_for, settings_of, with_donors
from dispersive_heads.lens.models.adapter import Adapter
from dispersive_heads.lens.models.classes import adapt
from dispersive_heads.lens.probe import open_probe, plant_tree
from dispersive_heads.lens.prompt.tree import Tree
from dispersive_heads.provenance import recorded
from dispersive_heads.task import Task, chosen_format

_SQUARES = {"hook_pattern": 0.0, "hook_attn_scores": -np.inf}
"""Activations over pairs of tokens, with their value where the query cannot see the key."""


def token_table(
    model: Any,
    samples: Samples,
    *,
    lengths: Lengths | None = None,
    digits: int | None = None,
    format: Format | None = None,
) -> xr.Dataset:
    """What each row of the tree is, for `extract`, `sweep` or `cache` on the same samples, lengths and format.

    The arguments and errors are those of `extract`. The model is not run.

    Returns:
        Along `token`: its `position` in a plain prompt, the index of the `sample` that it spells or would spell, its
        `role`, and whether it is on the `trunk`, which is the prompt itself and comes first. For each prompt,
        `token_id` and `text`.
    """
    task, adapter = Task.given(samples, lengths=lengths, digits=digits, format=format), adapt(model)
    tree = plant_tree(adapter, task)
    check_size("the token table", len(task.values), tree.size)
    tree.spelling.check(task.values[:, : tree.samples])
    return label_rows(adapter, tree, task.samples).assign_attrs(task=task.record)


def label_rows(adapter: Adapter, tree: Tree, base: xr.Dataset) -> xr.Dataset:
    tokens = tree.tokens(base["samples"].values)
    distinct, where = np.unique(tokens, return_inverse=True)
    text = np.array([adapter.decode([token]) for token in distinct.tolist()])[where]
    labels = {"position": tree.position, "sample": tree.sample, "role": tree.role, "trunk": tree.node == 0}
    return xr.Dataset(
        {"token_id": (("prompt", "token"), tokens), "text": (("prompt", "token"), text.reshape(tokens.shape))},
        coords={"prompt": base["prompt"], "token": np.arange(tree.size)}
        | {name: ("token", values) for name, values in labels.items()},
    )


def cache(
    model: Any,
    samples: Samples,
    names: str | Iterable[str],
    *,
    lengths: Lengths | None = None,
    ablate: Intervention | None = None,
    digits: int | None = None,
    format: Format | None = None,
    memory_gb: float | None = None,
) -> xr.Dataset:
    """The token table, with one variable for each hook point named, as `run_with_cache` would shape it.

    Values are taken after the user's hooks and after the ablation. `names` are hook points, such as
    `"blocks.0.attn.hook_z"`; the other arguments are those of `extract`.

    Raises:
        InputError: As `extract`, or if the model does not produce an activation that was named.
    """
    names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if not names:
        raise InputError("names is empty; give hook points such as 'blocks.0.attn.hook_z'")
    format = chosen_format(format, samples, ablate)
    task = Task.given(samples, lengths=lengths, digits=digits, format=format)
    stored: dict[str, np.ndarray] = {}
    with open_probe(model, task, memory_gb=memory_gb, taps=names) as probe:
        gate = gate_for(probe, ablate)

        def run(prompts: slice) -> None:
            keep = [_keeper(name, stored, prompts, len(probe.values), probe.tree.size) for name in names]
            probe.path.visit(probe.start(prompts), ([] if gate is None else gate.taps(prompts)) + keep)

        probe.for_batches(run, patterns=any(name.endswith(tuple(_SQUARES)) for name in names))
    result = label_rows(probe.adapter, probe.tree, task.samples)
    result = result.assign(
        {name: (_dimensions(name, stored[name].shape, probe.adapter), stored[name]) for name in names}
    )
    return recorded(with_donors(result, gate), probe.provenance, ablate=settings_of(ablate))


def _keeper(name: str, stored: dict[str, np.ndarray], prompts: slice, count: int, size: int) -> Tap:
    unseen = _SQUARES.get(name.rpartition(".")[2])

    def keep(activation: Tensor, rows: Int[Tensor, "row"]) -> None:
        values, at = activation.cpu(), rows.cpu().numpy()
        array = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
        if unseen is None and array.shape[1:2] != at.shape:
            raise InputError(f"{name!r} has shape {array.shape}, with no token axis after the batch")
        if name not in stored:
            shape = (count, size, *array.shape[2:]) if unseen is None else (count, array.shape[1], size, size)
            check_size("the cache", sum(each.size for each in stored.values()) // 2 + int(np.prod(shape)) // 2)
            stored[name] = np.full(shape, unseen or 0, dtype=array.dtype)
        if unseen is None:
            stored[name][prompts, at] = array
        else:
            stored[name][prompts, :, at[:, None], at] = array

    return name, keep


def _dimensions(name: str, shape: tuple[int, ...], adapter: Adapter) -> list[str]:
    if name.endswith(tuple(_SQUARES)):
        return ["prompt", "head", "token", "key"]
    cfg, trailing = adapter.cfg, shape[2:]
    features = {cfg.d_vocab: "vocabulary", cfg.d_mlp: "d_mlp", cfg.d_model: "d_model"}
    if len(trailing) == 2:
        heads = "head" if trailing[0] == adapter.heads else "kv_head"
        return ["prompt", "token", heads, (features | {cfg.d_head: "d_head"}).get(trailing[1], f"size_{trailing[1]}")]
    return ["prompt", "token", *(features.get(size, f"size_{size}") for size in trailing)]
