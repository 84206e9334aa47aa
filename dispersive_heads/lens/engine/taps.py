"""Taps: the functions that the library itself attaches to a model for one run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor, nn

from dispersive_heads.errors import InputError
from dispersive_heads.lens.engine.hooks import Call, attached, intercepted
from dispersive_heads.lens.models.adapter import Adapter

Tap = tuple[str | nn.Module, Callable[[Any, Int[Tensor, "row"]], Tensor | None]]
"""A hook point's name, and a function of its activation and of the tree rows that the activation covers.

With a module in place of the name, the function gets the module's `Call`, and may return another input for it.
"""

AtRows = Callable[[Int[Tensor, "row"]], Float[Tensor, "..."]]
"""From rows of the tree to something that broadcasts against an activation `[prompt, row, ...]`."""


@dataclass(frozen=True)
class Overwriting:
    """A tap's function that puts `replacement` in place of all of the activation, which then need not be computed."""

    function: Callable[[Tensor, Int[Tensor, "row"]], Tensor]
    replacement: AtRows

    def __call__(self, activation: Tensor, rows: Int[Tensor, "row"]) -> Tensor:
        return self.function(activation, rows)


@contextmanager
def tapped(adapter: Adapter, taps: Sequence[Tap], rows: Int[Tensor, "row"]) -> Iterator[None]:
    named = [(name, function) for name, function in taps if isinstance(name, str)]
    silent = dict.fromkeys(name for name, _ in named)

    def hook_for(name: str, function: Callable) -> Callable:
        def call(activation: Tensor, hook: Any) -> Tensor | None:
            silent.pop(name, None)
            if name.endswith(".hook_z") and activation.shape[2:-1] != (adapter.heads,):
                raise InputError(f"TransformerLens does not split this model's {name!r} into its {adapter.heads} heads")
            return function(activation, rows.to(activation.device))

        return call

    def on_call(function: Callable) -> Callable[[Call], Tensor | None]:
        return lambda call: function(call, rows.to(call.input.device))

    with (
        attached([(adapter.hook_point(name), hook_for(name, function)) for name, function in named]),
        intercepted([(module, on_call(function)) for module, function in taps if isinstance(module, nn.Module)]),
    ):
        yield
    for name in silent:
        raise InputError(f"the model never produces {name!r} with its present settings; see the use_* flags of its cfg")
