"""The one gate, `x + strength * (replacement - x)`, behind ablation, keep-only, dose, patching and attribution."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dispersive_heads.errors import InputError
from dispersive_heads.lens import hook_names
from dispersive_heads.lens.ablation import Ablation, head_pairs
from dispersive_heads.lens.engine.taps import AtRows, Overwriting, Tap
from dispersive_heads.lens.probe import Probe
from dispersive_heads.lens.replacements import Replacement, replacement_for
from dispersive_heads.lens.sites import Sites

Strengths = Float[Tensor, "cell #prompt *grid"]
"""For each site: 0 leaves it alone, and 1 replaces it. A cell is one setting of all the sites."""


@dataclass(frozen=True)
class _Hook:
    """The sites that share one hook point."""

    name: str
    layer: int
    members: list[int]
    """Indices into the flattened sites."""
    units: Float[Tensor, "member unit"]
    """1 where a member covers a unit: a head, or the whole of an MLP's output."""


@dataclass(frozen=True, eq=False)
class Gate:
    sites: Sites
    replacement: Replacement
    heads: int
    """In each layer of the model."""
    acts_at: Bool[Tensor, "row"] | None = None
    strength: float = 1.0
    """Of every site, unless `taps` is given others."""
    background: "Gate | None" = None
    """Another gate, which acts in every cell, before this one."""
    absent: frozenset[str] = frozenset()
    """The hook points of sites that only fill a grid: the heads of layers that have none. They do nothing."""

    @classmethod
    def over(cls, probe: Probe, sites: Sites, ablation: Ablation) -> "Gate":
        """On any sites, with the ablation's method, donors, roles and dose."""
        require_attention(probe, [*ablation.layers, *(layer for layer, _ in head_pairs(ablation.heads))])
        absent = headless_hooks(probe)
        replacement = replacement_for(probe, ablation, [site.hook for site in sites.flat if site.hook not in absent])
        acts_at = rows_with(probe, ablation.roles)
        return cls(sites, replacement, probe.adapter.heads, acts_at, 1 - ablation.dose, absent=absent)

    def on(self, probe: Probe) -> "Gate":
        """For other prompts on the same tree, without running the donors again."""
        return replace(self, replacement=self.replacement.on(probe))

    def under(self, background: "Gate | None") -> "Gate":
        return replace(self, background=background)

    def passing(self, prompts: slice, layers: range) -> list[Tap]:
        """For the one run through `layers` that all cells share, before they restart above them."""
        return [] if self.background is None else self.background.taps(prompts, layers=layers)

    @cached_property
    def _hooks(self) -> list[_Hook]:
        flat, members = self.sites.ravel(), {}  # type: ignore[var-annotated]
        for index, site in enumerate(flat):
            if site.hook not in self.absent:
                members.setdefault(site.hook, []).append(index)
        hooks = []
        for name, indices in members.items():
            sites = flat[indices]
            units = torch.zeros(len(sites), 1 if sites[0].kind == "mlp" else self.heads)
            for row, site in zip(units, sites, strict=True):
                row[site.units] = 1
            if units.sum(0).max() > 1:
                raise InputError(f"two sites overlap in layer {sites[0].layer}")
            hooks.append(_Hook(name, sites[0].layer, indices, units))
        return hooks

    def taps(self, prompts: slice, strengths: Strengths | None = None, layers: range | None = None) -> list[Tap]:
        """For a batch that holds these prompts once per cell, and that runs through `layers`; by default all."""
        if strengths is None:
            strengths = torch.full((1, 1, *self.sites.shape), self.strength, dtype=torch.float64)
        by_site = strengths.flatten(2)
        is_open = np.array((by_site.any(dim=(0, 1)) | by_site.requires_grad).tolist(), dtype=bool)
        taps = [] if self.background is None else self.background.taps(prompts, layers=layers)
        for hook in self._hooks:
            if is_open[hook.members].any() and (layers is None or hook.layer in layers):
                by_unit = by_site[..., hook.members] @ hook.units.to(by_site)
                replacement = self.replacement.at(hook.name, prompts)
                gate = self._function(by_unit, replacement, prompts.stop - prompts.start)
                overwrites = self.acts_at is None and not by_unit.requires_grad and bool((by_unit == 1).all())
                taps.append((hook.name, Overwriting(gate, replacement) if overwrites else gate))
        return taps

    def _function(self, strength: Float[Tensor, "#cell #prompt unit"], replacement: AtRows, prompts: int) -> Callable:
        def gate(activation: Float[Tensor, "batch row ..."], rows: Int[Tensor, "row"]) -> Tensor:
            by_cell = activation.unflatten(0, (-1, prompts))
            weight = strength.to(activation)[:, :, None]
            if self.acts_at is not None:
                weight = weight * self.acts_at.to(rows.device)[rows, None]
            if weight.ndim < by_cell.ndim:
                weight = weight[..., None]
            return torch.lerp(by_cell, replacement(rows).to(activation), weight).flatten(0, 1)

        return gate


def headless_hooks(probe: Probe) -> frozenset[str]:
    headless = set(range(probe.adapter.layers)) - set(probe.adapter.attention_layers)
    return frozenset(name(layer) for layer in headless for name in (hook_names.head_outputs, hook_names.scores))


def require_attention(probe: Probe, layers: Iterable[int]) -> None:
    """For heads that a user named."""
    for layer in layers:
        probe.adapter.hook_point(hook_names.head_outputs(layer))


def rows_with(probe: Probe, roles: Iterable[str] | None) -> Bool[Tensor, "row"] | None:
    if roles is None:
        return None
    spelling = probe.tree.spelling
    present = list(dict.fromkeys([*spelling.lead_roles, *spelling.sample_roles]))
    for role in roles:
        if role not in present:
            raise InputError(f"no token has the role {role!r} here; the roles are {', '.join(present)}")
    return torch.tensor(np.isin(probe.tree.role, list(roles)))
