"""Run donor prompts, and read activations off them by position."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.errors import InputError
from dispersive_heads.lens.engine.taps import Tap
from dispersive_heads.lens.kept import kept_for, room, run_key
from dispersive_heads.lens.probe import Probe
from dispersive_heads.progress import inner_bar

DonorSamples = Int[np.ndarray, "donor sample"]
ByHook = dict[str, Float[Tensor, "#donor position ..."]]


def donor_activations(probe: Probe, donors: DonorSamples, hooks: list[str], mean: bool) -> ByHook:
    """Each hook point's activation by position, on each donor's own prompt or averaged over them.

    A hook point may be any whose activation is `[batch, row, ...]`. What an earlier call found is not run again.
    """
    donor_probe, own_rows = _donors_probe(probe, donors)
    if (kept := kept_for(probe)) is None:
        return _run(donor_probe, own_rows, hooks, mean)
    key = run_key(donor_probe, own_rows), mean
    found = {hook: value for hook in hooks if (value := kept.get((key, hook))) is not None}
    if missing := [hook for hook in hooks if hook not in found]:
        fresh = _means_in_every_layer(donor_probe, own_rows, missing) if mean else None
        for hook, value in (fresh or _run(donor_probe, own_rows, missing, mean)).items():
            kept.put((key, hook), value)
            if hook in missing:
                found[hook] = value
    return found


def _donors_probe(probe: Probe, donors: DonorSamples) -> tuple[Probe, Int[np.ndarray, "donor position"]]:
    """The model on the donors, and the rows of its tree that spell each donor's own prompt."""
    if not donors.size:
        donors = np.zeros((len(donors), 1), dtype=int)  # at n = 0 no sample is read, but a task needs one
    # A user's hook may address rows of the tree, so under one the donors get the same tree.
    whole_tree = probe.has_user_hooks or not len(probe.tree.lengths)
    donor_probe = replace(probe.on(donors, None if whole_tree else [probe.tree.samples]), has_user_hooks=False)
    tree = donor_probe.tree
    own_rows = np.tile(np.arange(tree.trunk), (len(donors), 1))
    if tree.size > tree.trunk:
        next_number = tree.readers[tree.lengths.argmax()][tree.trie.path[donors[:, tree.samples], 1:]]
        own_rows = np.concatenate([own_rows, next_number], axis=1)
    return donor_probe, own_rows


def _means_in_every_layer(probe: Probe, own_rows: Int[np.ndarray, "donor position"], hooks: list[str]) -> ByHook | None:
    """The same run serves a later call that names other layers. None if that is too large, or some layer is unlike."""
    adapter = probe.adapter
    alike = (re.sub(r"^blocks\.\d+", f"blocks.{layer}", hook) for hook in hooks for layer in range(adapter.layers))
    wider = [hook for hook in dict.fromkeys(alike) if hook in hooks or hook in adapter.hook_points]
    width = max(adapter.cfg.d_model, adapter.heads * adapter.d_head)
    size = len(wider) * own_rows.shape[1] * width * torch.float32.itemsize
    if len(wider) > len(hooks) and size <= room() / 2:
        with suppress(InputError):  # a layer has the hook point, and never calls it
            return _run(probe, own_rows, wider, mean=True)
    return None


def _run(probe: Probe, own_rows: Int[np.ndarray, "donor position"], hooks: list[str], mean: bool) -> ByHook:
    tree, donors = probe.tree, len(own_rows)
    found: dict[str, Tensor] = {}
    filled = {hook: torch.zeros(own_rows.shape, dtype=torch.bool) for hook in hooks}

    def run(batch: slice) -> None:
        def collect(hook: str) -> Tap:
            def tap(activation: Float[Tensor, "batch row ..."], rows: Int[Tensor, "row"]) -> None:
                if hook not in found:
                    shape = (1 if mean else donors, own_rows.shape[1], *activation.shape[2:])
                    found[hook] = activation.new_zeros(
                        shape, dtype=torch.promote_types(activation.dtype, torch.float32)
                    )
                index_of_row = torch.full((tree.size,), -1).index_put_((rows.cpu(),), torch.arange(len(rows)))
                index = index_of_row[own_rows[batch]]
                # The plain path shows a row many times, and so does a batch that is tried again.
                fresh = (index >= 0) & ~filled[hook][batch]
                trailing = (..., *[None] * (activation.ndim - 2))
                values = activation[torch.arange(len(index))[:, None], index].to(found[hook].dtype)
                values = values.masked_fill_(~fresh.to(values.device)[trailing], 0)
                found[hook][slice(None) if mean else batch] += values.sum(0) / donors if mean else values
                filled[hook][batch] |= fresh

            return hook, tap

        probe.path.visit(probe.start(batch), [collect(hook) for hook in filled])
        bar.update(batch.stop - batch.start)

    with inner_bar("donors", donors, "prompt") as bar:
        probe.for_batches(run)
    return found
