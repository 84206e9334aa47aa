"""Temporary changes to a model. Each is undone on the way out, whatever is raised."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

Forwards = dict[nn.Module, Callable]
"""Modules, each with a stand-in for its `forward`."""

_FRAMEWORKS = ("transformer_lens", "transformers", "accelerate")


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _home(hook: Callable) -> str:
    """The module in which a hook was written."""
    return getattr(hook.func if isinstance(hook, partial) else hook, "__module__", "") or ""


def _user_hook_tables(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, dict]]:
    """Each table of forward hooks that holds a user's, with the frameworks' own plumbing that it also holds."""
    for module in modules:
        if not is_hooked(module):
            continue
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            table = getattr(module, name)
            # Whatever sits on a hook point came through add_hook, whose wrapper belongs to TransformerLens.
            plumbing = {
                key: hook
                for key, hook in table.items()
                if not hasattr(module, "fwd_hooks") and _home(hook).startswith(_FRAMEWORKS)
            }
            if len(plumbing) < len(table):
                yield module, name, plumbing


def user_hooked(modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {module for module, _, _ in _user_hook_tables(modules)}


@contextmanager
def user_hooks_suspended(modules: Iterable[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, plumbing in list(_user_hook_tables(modules)):
            table = getattr(module, name)
            stack.callback(_restore_hooks, table, dict(table))
            table.clear()
            table.update(plumbing)
        yield


def _restore_hooks(table: dict, before: dict) -> None:
    # The bridge wires some of its plumbing on its first forward, which may have been just now.
    merged = before | table
    table.clear()
    table.update(merged)


@contextmanager
def attached(hooks: Iterable[tuple[Any, Callable]]) -> Iterator[None]:
    """Add a function to each hook point, after the user's own, and later remove those alone."""

    def remove(point: Any, function: Callable) -> None:
        for handle in [handle for handle in point.fwd_hooks if handle.user_hook is function]:
            handle.hook.remove()
        point.fwd_hooks[:] = [handle for handle in point.fwd_hooks if handle.user_hook is not function]

    with ExitStack() as stack:
        for point, function in hooks:
            stack.callback(remove, point, function)
            point.add_hook(function)
        yield


@dataclass(frozen=True)
class Call:
    """A module and the arguments that it is about to get."""

    module: nn.Module
    args: tuple
    kwargs: dict[str, Any]

    @property
    def input(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["hidden_states"]

    def with_input(self, other: Tensor) -> tuple[tuple, dict[str, Any]]:
        return ((other, *self.args[1:]), self.kwargs) if self.args else ((), self.kwargs | {"hidden_states": other})

    def again(self, other: Tensor) -> Any:
        """The module's forward on another input, and with no KV cache, which a second call would lengthen."""

        def uncached(value: Any) -> Any:
            return None if isinstance(value, Cache) else value

        args, kwargs = self.with_input(other)
        return self.module.forward(*map(uncached, args), **{name: uncached(value) for name, value in kwargs.items()})


@contextmanager
def intercepted(hooks: Iterable[tuple[nn.Module, Callable[[Call], Tensor | None]]]) -> Iterator[None]:
    """Show each call of a module to its function, which may return another input for it."""

    def before(function: Callable[[Call], Tensor | None]) -> Callable:
        def hook(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
            other = function(call := Call(module, args, kwargs))
            return None if other is None else call.with_input(other)

        return hook

    with ExitStack() as stack:
        for module, function in hooks:
            stack.enter_context(module.register_forward_pre_hook(before(function), with_kwargs=True))
        yield


@contextmanager
def replaced(name: str, replacements: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Set an attribute on each object. Goes through `__dict__`, since a bridge forwards `setattr` to what it wraps."""
    with ExitStack() as stack:
        for owner, value in replacements:
            state = vars(owner)
            if name in state:
                stack.callback(state.__setitem__, name, state[name])
            else:
                stack.callback(state.pop, name, None)
            state[name] = value
        yield


@contextmanager
def frozen(modules: list[nn.Module]) -> Iterator[None]:
    """Evaluation mode, with no weight asking for a gradient, and none that would keep one from passing through."""
    with replaced("training", [(module, False) for module in modules if module.training]), ExitStack() as stack:
        tables: list[dict[str, Any]] = [table for module in modules for table in (module._parameters, module._buffers)]
        for table in tables:
            for name, weight in table.items():
                if weight is not None and weight.is_inference():
                    stack.callback(table.__setitem__, name, weight)
                    table[name] = _ordinary(weight)
                elif weight is not None and weight.requires_grad:
                    stack.callback(weight.requires_grad_, True)
                    weight.requires_grad_(False)
        yield


def _ordinary(weight: Tensor) -> Any:
    """The same memory as a tensor that autograd may save, which one made in inference mode is not."""
    empty = torch.empty(0, dtype=weight.dtype, device=weight.device)
    alias = empty.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
    return nn.Parameter(alias, requires_grad=False) if isinstance(weight, nn.Parameter) else alias
