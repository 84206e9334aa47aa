"""Clean runs and donors' activations, kept between calls for as long as the model lives and stays as it was.

Nothing is kept or used while a hook of the user's is attached, or while any part of the model is the user's own code,
since no checksum can tell what that code will do next.
"""

import hashlib
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dispersive_heads.density.memory import free_host_bytes
from dispersive_heads.lens.engine.hooks import user_hooked
from dispersive_heads.lens.models.adapter import Adapter
from dispersive_heads.lens.probe import Probe

# For each model. Beyond either limit, what was used longest ago goes first.
MOST_KEPT_BYTES = 2**30
KEPT_SHARE_OF_FREE = 1 / 8
KNOWN_CODE = ("torch", "transformers", "transformer_lens", "accelerate", "dispersive_heads")


@dataclass
class Kept:
    """What was computed on one state of one model. It lies on the CPU, and holds no reference to the model."""

    state: Hashable
    _values: OrderedDict[Hashable, tuple[Tensor, torch.device]] = field(default_factory=OrderedDict)

    def get(self, key: Hashable) -> Tensor | None:
        """A copy, on the device that it came from."""
        if key not in self._values:
            return None
        self._values.move_to_end(key)
        value, device = self._values[key]
        return value.to(device, copy=True)

    def put(self, key: Hashable, value: Tensor) -> None:
        limit = room()
        if value.nbytes > limit:
            return
        self._values[key] = value.to("cpu", copy=True), value.device
        excess = sum(each.nbytes for each, _ in self._values.values()) - limit
        while excess > 0:
            _, (oldest, _) = self._values.popitem(last=False)
            excess -= oldest.nbytes


_by_model: weakref.WeakKeyDictionary[nn.Module, Kept] = weakref.WeakKeyDictionary()
# An adapter lasts for one call, so the model's state is read afresh in every call, and only once.
_states: weakref.WeakKeyDictionary[Adapter, Hashable | None] = weakref.WeakKeyDictionary()


def room() -> int:
    """In bytes."""
    return min(MOST_KEPT_BYTES, int(KEPT_SHARE_OF_FREE * free_host_bytes()))


def kept_for(probe: Probe) -> Kept | None:
    """None where nothing may be kept or used."""
    adapter, everywhere = probe.adapter, nn.modules.module
    if user_hooked(adapter.modules) or everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return None
    if not room():
        return None
    if adapter not in _states:
        _states[adapter] = _state(probe)
    if (state := _states[adapter]) is None:
        return None
    if adapter.model not in _by_model or _by_model[adapter.model].state != state:
        _by_model[adapter.model] = Kept(state)
    return _by_model[adapter.model]


def run_key(probe: Probe, *more: np.ndarray) -> Hashable:
    """All that a run depends on besides the model: its tokens, how they are read, and what shapes its batches."""
    tree, digest = probe.tree, hashlib.blake2b()
    for array in (tree.tokens(probe.values), tree.position, tree.vocabularies, tree.spelling.numbers, *more):
        digest.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
    return digest.digest(), tuple(tree.lengths.tolist()), type(probe.path).__name__, probe.budget.cap_gb


def _state(probe: Probe) -> Hashable | None:
    """The weights' checksum, with every buffer, setting and function that the modules hold."""
    digest = hashlib.blake2b()
    configs: dict[int, Any] = {}
    for module in probe.adapter.modules:
        attributes = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        functions = [type(module), type(module).forward, *filter(_is_function, attributes.values())]
        if not all(map(_is_known, functions)):
            return None
        configs |= {id(value): value for value in attributes.values() if type(value).__name__.endswith("Config")}
        settings = {name: value for name, value in attributes.items() if isinstance(value, int | float | str)}
        names = [getattr(each, "__qualname__", "") for each in functions]
        digest.update(repr((names, settings, list(_tensors(module)))).encode())
    digest.update(repr([vars(config) for config in configs.values()]).encode())
    return probe.provenance["weights_checksum"], digest.digest()


def _tensors(module: nn.Module) -> Iterator[object]:
    """Where the weights lie and how they are laid out, which their checksum leaves out, and what the buffers hold."""
    for weight in module.parameters(recurse=False):
        yield weight.device, weight.stride()
    for buffer in module.buffers(recurse=False):
        yield buffer.device, zlib.crc32(buffer.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module)


def _is_known(code: Any) -> bool:
    """By where it was written: a wrapper may bear the name of what it wraps, but it keeps its own globals."""
    code = getattr(code, "func", code)
    origin = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None) or ""
    return origin.partition(".")[0] in KNOWN_CODE
