"""A model, opened on the token tree of a task. Everything that runs a model starts here."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Int

from dispersive_heads.density.samples import at_lengths
from dispersive_heads.errors import InputError
from dispersive_heads.lens.engine.batching import Budget
from dispersive_heads.lens.engine.heap import freed_memory_kept
from dispersive_heads.lens.engine.hooks import frozen, user_hooked
from dispersive_heads.lens.engine.parity import choose_path, refuse_silent_hooks
from dispersive_heads.lens.engine.paths import Path, Start
from dispersive_heads.lens.models.adapter import Adapter
from dispersive_heads.lens.models.classes import adapt
from dispersive_heads.lens.models.identity import identity
from dispersive_heads.lens.prompt.spelling import Spelling, learn_spelling
from dispersive_heads.lens.prompt.tree import Tree
from dispersive_heads.task import Task
from dispersive_heads.torch_state import standard_torch


@dataclass(frozen=True, eq=False)
class Probe:
    adapter: Adapter
    task: Task
    """Its lengths are the tree's."""
    tree: Tree
    budget: Budget
    has_user_hooks: bool
    make_path: Callable[[Adapter, Tree], Path] = field(repr=False)

    @cached_property
    def path(self) -> Path:
        # Here and not on opening, so that a request too large to hold is refused before its samples are tokenized.
        self.tree.spelling.check(self.values[:, : self.tree.samples])
        return self.make_path(self.adapter, self.tree)

    @cached_property
    def values(self) -> Int[np.ndarray, "prompt sample"]:
        return self.task.values

    @cached_property
    def samples(self) -> xr.Dataset:
        """The task's samples and truth, with its lengths as the coordinate `n`."""
        return at_lengths(self.task.samples, self.tree.lengths)

    @property
    def room(self) -> int:
        """How many samples fit the model's context window."""
        return _room(self.adapter, self.tree.spelling)

    def for_task(self, task: Task) -> "Probe":
        """The same opened model on another task with the same digits and format."""
        tree = _plant(self.adapter, self.tree.spelling, task)
        return replace(self, task=_with_lengths(task, tree), tree=tree)

    def on(self, values: Int[np.ndarray, "prompt sample"], lengths: Iterable[int] | None = None) -> "Probe":
        """On other numbers and, if given, at other lengths. An empty list of lengths makes them plain prompts."""
        task = self.task.on(values)
        if lengths is None:
            return replace(self, task=task)
        return self.for_task(replace(task, lengths=tuple(map(int, lengths))))

    def part(self, prompts: slice | np.ndarray) -> "Probe":
        return replace(self, task=self.task.part(prompts))

    def start(self, prompts: slice) -> Start:
        return Start(torch.as_tensor(self.tree.tokens(self.values[prompts]), device=self.adapter.device))

    def batch_size(self, *, patterns: bool = False, gradients: bool = False) -> int:
        """How many trees to run at once."""
        return self.budget.trees(self.adapter, self.tree, patterns=patterns, gradients=gradients)

    def for_batches(self, work: Callable[[slice], Any], *, patterns: bool = False, gradients: bool = False) -> None:
        """Call `work` on consecutive runs of prompts. It must be safe to call again after running out of memory."""
        size = self.batch_size(patterns=patterns, gradients=gradients)
        if self.has_user_hooks:
            # A user's hook may hold one value per prompt, so it sees them all, in order.
            work(slice(0, len(self.values)))
        else:
            self.budget.halving(len(self.values), size, work)

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """The attributes by which a result knows what made it."""
        lead = list(self.tree.spelling.lead)
        headless = sorted(set(range(self.adapter.layers)) - set(self.adapter.attention_layers))
        left_out = {"layers_without_attention": json.dumps(headless)} if headless else {}
        return (
            identity(self.adapter)
            | left_out
            | {
                "user_hooks": int(self.has_user_hooks),
                "prompt_start": json.dumps(self.adapter.model.tokenizer.convert_ids_to_tokens(lead)),
                "task": self.task.record,
            }
        )


def plant_tree(adapter: Adapter, task: Task) -> Tree:
    """The tree of this task, or the reason why there is none. Runs nothing."""
    spelling = learn_spelling(adapter.model.tokenizer, task.format, task.digits)
    largest = max(spelling.numbers.max(), spelling.first.max(), *spelling.separator, *spelling.lead)
    if largest >= adapter.cfg.d_vocab:
        raise InputError(f"the tokenizer uses token {largest}, but the model has only {adapter.cfg.d_vocab}")
    return _plant(adapter, spelling, task)


def _plant(adapter: Adapter, spelling: Spelling, task: Task) -> Tree:
    samples = max(task.lengths) if task.lengths else task.values.shape[1]
    if samples > (room := _room(adapter, spelling)):
        raise InputError(
            f"{samples} samples do not fit the model's context window of {adapter.context_window} tokens"
            + (f"; at most {room} do" if room >= 0 else f": the prefix alone takes {len(spelling.lead)}")
        )
    shortest = 0 if spelling.lead else 1
    lengths = np.arange(shortest, samples + 1) if task.lengths is None else np.array(task.lengths, dtype=int)
    if (lengths < shortest).any():
        raise InputError("length 0 is an empty prompt, since it has no BOS and no prefix; start at 1")
    return Tree(spelling, samples, lengths)


def _room(adapter: Adapter, spelling: Spelling) -> int:
    return (adapter.context_window - len(spelling.lead) - (spelling.depth - 1)) // spelling.period


def _with_lengths(task: Task, tree: Tree) -> Task:
    return replace(task, lengths=tuple(tree.lengths.tolist()))


@contextmanager
def open_probe(model: Any, task: Task, *, memory_gb: float | None = None, taps: Iterable[str] = ()) -> Iterator[Probe]:
    """Check the request and choose a path. Inside, the model is in evaluation mode and records no gradients.

    `taps` names unusual hook points that the caller will use, so that the path chosen is one that fires them.
    """
    adapter = adapt(model)
    tree = plant_tree(adapter, task)
    budget = Budget(memory_gb)
    hooked = user_hooked(adapter.modules)
    wanted = hooked | {adapter.hook_point(name) for name in taps}
    names = [getattr(each, "name", None) or "" for each in wanted]
    budget.trees(adapter, tree, patterns=any(name.endswith(("hook_pattern", "hook_attn_scores")) for name in names))
    with standard_torch(), frozen(adapter.modules), freed_memory_kept():
        _ = adapter.logit_scale_and_cap  # takes a forward, so not left until a hook asks for it
        refuse_silent_hooks(adapter, tree, hooked)
        chosen = {tree.samples: choose_path(adapter, tree, wanted)}

        def make_path(adapter: Adapter, tree: Tree) -> Path:
            # A probe can be moved to longer prompts than it was opened on, and the first check says nothing of those.
            if tree.samples not in chosen:
                chosen[tree.samples] = choose_path(adapter, tree, wanted)
            return chosen[tree.samples](adapter, tree)

        yield Probe(adapter, _with_lengths(task, tree), tree, budget, bool(hooked), make_path)
