"""Choose between the fast path and the plain one, by holding the first to the second on a model's first use."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from dispersive_heads.errors import InputError, first_line
from dispersive_heads.lens import hook_names
from dispersive_heads.lens.engine.hooks import user_hooks_suspended
from dispersive_heads.lens.engine.paths import FastPath, Path, PlainPath, Start
from dispersive_heads.lens.models.adapter import Adapter
from dispersive_heads.lens.prompt.tree import Tree
from dispersive_heads.stats.streams import stream

SHORT_CHECK_SAMPLES = 3
# The largest error allowed in a log-probability, as a share of their spread; set by each format's rounding.
TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.3}


class PlainPathNotice(UserWarning):
    """The model runs one forward per prefix: the results are right, but much slower."""


@dataclass
class _Verdict:
    samples: int = -1
    """How long a prompt has been checked."""
    obstacle: str | None = None


def choose_path(adapter: Adapter, tree: Tree, wanted: set[nn.Module]) -> Callable[[Adapter, Tree], Path]:
    """The fast path, if on this tree it gives the model's answers and calls all of `wanted` that the model calls."""
    obstacle = adapter.uncovered()
    if adapter.depends_on_length(int(tree.position.max(initial=0)) + 1):
        obstacle = "rotary angles that depend on the prompt's length"
    if obstacle is None:
        with user_hooks_suspended(adapter.modules), torch.no_grad():
            obstacle = _obstacle(adapter, tree, wanted)
    if obstacle is None:
        return FastPath
    warnings.warn(
        f"the token tree does not cover this model ({obstacle}), so it runs one ordinary forward per prefix: "
        "the same results, much more slowly, and hooks see plain prompts",
        PlainPathNotice,
        stacklevel=2,
    )
    return PlainPath


def _obstacle(adapter: Adapter, tree: Tree, wanted: set[nn.Module]) -> str | None:
    # An untested architecture may have a window or a rescaling that only a long prompt reaches.
    samples = min(tree.samples, SHORT_CHECK_SAMPLES) if adapter.is_tested else tree.samples
    spelling = tree.spelling
    verdict = adapter.remembered(("verdict", spelling.numbers.shape, len(spelling.lead), spelling.period), _Verdict)
    if verdict.samples < samples and verdict.obstacle is None:
        verdict.obstacle, verdict.samples = _disagreement(adapter, tree, samples), samples
    if not adapter.is_tested:
        wanted = wanted | {point for name, point in adapter.hook_points.items() if name.endswith(hook_names.OF_HEADS)}
    if verdict.obstacle is None and wanted:
        bypassed = adapter.remembered("bypassed", lambda: _bypassed_modules(adapter, tree))
        for module in wanted:
            if id(module) in bypassed:
                return f"it would skip the hook on {getattr(module, 'name', None) or type(module).__name__}"
    return verdict.obstacle


def _trial(adapter: Adapter, tree: Tree, samples: int) -> tuple[Tree, Start]:
    trial = Tree(tree.spelling, samples, np.unique([min(1, samples), samples]))
    values = stream(0, "parity").integers(len(tree.spelling.numbers), size=(1, samples))
    return trial, Start(torch.as_tensor(trial.tokens(values), device=adapter.device))


def _disagreement(adapter: Adapter, tree: Tree, samples: int) -> str | None:
    trial, start = _trial(adapter, tree, samples)
    try:
        fast = FastPath(adapter, trial).run(start).log_pdf[0]
    except (AttributeError, TypeError, ValueError, RuntimeError, KeyError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return first_line(error)

    # The last branch at each length has the most rows that it must not see.
    trie = trial.trie
    last_leaf = trie.path[-1]
    siblings = (trie.path == last_leaf).all(1)
    for index, readers in enumerate(trial.readers):
        rows = np.concatenate([np.arange(readers[0]), readers[last_leaf]])
        logits = adapter.plain_logits(start.tokens[:, rows])[0, -len(last_leaf) :]
        logits = logits[:, trial.vocabularies[index]].float().cpu()
        log_choice = logits.masked_fill(torch.from_numpy(~trie.valid[last_leaf]), -torch.inf).log_softmax(-1)
        plain = log_choice[np.arange(len(last_leaf)), trie.choice[siblings]].sum(-1)
        error_size = float((fast[index].cpu()[siblings] - plain).abs().max())
        spread = float(fast[index].max() - fast[index].min())
        if not error_size <= TOLERANCE.get(adapter.dtype, 1e-3) * spread + 1e-6:
            return f"its log-probabilities differ from the model's by {error_size:.2g}"
    return None


def _modules_called(adapter: Adapter, run: Callable[[], object]) -> set[int]:
    """Their ids, when every one of them is hooked."""
    called: set[int] = set()
    with ExitStack() as stack:
        for module in adapter.modules:
            stack.enter_context(module.register_forward_hook(lambda module, *_: called.add(id(module))))
        run()
    return called


def _called_by_model(adapter: Adapter, tree: Tree) -> set[int]:
    def find() -> set[int]:
        trial, start = _trial(adapter, tree, min(1, tree.samples))
        return _modules_called(adapter, lambda: adapter.plain_logits(start.tokens[:, : trial.trunk]))

    return adapter.remembered("called", find)


def _bypassed_modules(adapter: Adapter, tree: Tree) -> set[int]:
    """Those that an ordinary forward calls and the fast path does not."""
    trial, start = _trial(adapter, tree, min(1, tree.samples))
    return _called_by_model(adapter, tree) - _modules_called(adapter, lambda: FastPath(adapter, trial).run(start))


def refuse_silent_hooks(adapter: Adapter, tree: Tree, hooked: set[nn.Module]) -> None:
    """A hook that never fires would be recorded as if it had acted."""
    if not hooked:
        return
    # Which experts run depends on the prompt.
    points = {name: point for name, point in adapter.hook_points.items() if ".experts." not in name}
    named = {name: point for name, point in points.items() if point in hooked}
    if not named or len(named) == len(points):  # a hook on everything asks for whatever there is
        return
    with user_hooks_suspended(adapter.modules):
        called = _called_by_model(adapter, tree)
    for name, point in named.items():
        if id(point) not in called:
            raise InputError(
                f"there is a hook on {name!r}, which the model never calls with its present settings; "
                "remove it, or see the use_* flags of the model's cfg"
            )
