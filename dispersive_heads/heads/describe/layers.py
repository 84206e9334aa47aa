"""Watch a run on plain prompts, and show it one layer at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from dispersive_heads.lens import (
    DirectPaths,
    NoShares,
    PerHead,
    Probe,
    Tap,
    averages_values,
    decompose,
    hook_names,
)

# Up to this size the layers' patterns wait for the end of the run. Above it the prompts run twice.
MOST_BYTES_HELD = 2**29


@dataclass(frozen=True)
class LayerView:
    layer: int
    pattern: Float[Tensor, "batch head query key"]
    values: Float[Tensor, "batch key kv_head d_head"]
    z: PerHead
    factor: Float[Tensor, "batch query choice"] | None = None
    """What the later norms multiply a head's logits by. None where there are no direct paths."""

    def part(self, prompts: slice, device: torch.device) -> "LayerView":
        pattern, values, z = (each[prompts].to(device) for each in (self.pattern, self.values, self.z))
        return LayerView(
            self.layer, pattern, values, z, None if self.factor is None else self.factor[prompts].to(device)
        )


def watch_layers(probe: Probe, paths: DirectPaths | None, prompts: slice, see: Callable[[LayerView], None]) -> None:
    """Show `see` each layer that has heads. The factor comes from the end of the model."""
    if paths is None:
        probe.path.visit(probe.start(prompts), _layer_taps(probe, see))
        return
    adapter, rows, final = probe.adapter, probe.tree.size, []
    keep_final: Tap = hook_names.residual_after(adapter.layers - 1), lambda x, _: final.append(paths.factor(x)[0])

    def show(view: LayerView) -> None:
        see(replace(view, factor=final[0].to(view.z.device) * paths.layer_factor(view.layer, view.z)))

    held = 4 * (prompts.stop - prompts.start) * adapter.layers * adapter.heads * rows * (rows + 2 * adapter.d_head)
    if held <= MOST_BYTES_HELD:
        views: list[LayerView] = []
        probe.path.visit(probe.start(prompts), [*_layer_taps(probe, views.append), keep_final])
        while views:
            show(views.pop(0))
    else:
        probe.path.visit(probe.start(prompts), [keep_final])
        probe.path.visit(probe.start(prompts), _layer_taps(probe, show))


def _layer_taps(probe: Probe, see: Callable[[LayerView], None]) -> list[Tap]:
    """Models differ in the order in which they show a layer's parts."""
    parts = {"pattern": hook_names.pattern, "values": hook_names.values, "z": hook_names.head_outputs}
    held: dict[str, Tensor] = {}

    def tap(layer: int, part: str) -> Tap:
        def keep(value: Tensor, _: Tensor) -> None:
            held[part] = value
            if len(held) == len(parts):
                see(LayerView(layer, held.pop("pattern").float(), held.pop("values"), held.pop("z")))

        return parts[part](layer), keep

    return [tap(layer, part) for layer in probe.adapter.attention_layers for part in parts]


def checked_paths(probe: Probe, *, by_key: bool = False) -> DirectPaths:
    """Direct paths that have been seen to add up to this model's logits, and `by_key` to split over the keys.

    Raises:
        NoShares: If they do not.
    """
    paths, prompts = DirectPaths(probe), slice(0, len(probe.values) if probe.has_user_hooks else 1)
    decompose(probe.on(probe.values[prompts], [1]), paths, prompts)

    def check(view: LayerView) -> None:
        if not averages_values(view.pattern, view.values, view.z):
            raise NoShares(f"in layer {view.layer} a head's output is not its attention's average of the values")

    # The tested families have no gate there, and what a user's hook does to z is the user's to account for.
    if by_key and not probe.adapter.is_tested and not probe.has_user_hooks:
        watch_layers(probe.on(probe.values[prompts, :2], []), None, prompts, check)
    return paths


def paths_or_reason(probe: Probe, *, by_key: bool = False) -> tuple[DirectPaths | None, dict[str, str]]:
    """The checked paths, or none and the attribute by which a result says why what the heads write is missing."""
    try:
        return checked_paths(probe, by_key=by_key), {}
    except NoShares as reason:
        return None, {"writes_undefined": str(reason)}
