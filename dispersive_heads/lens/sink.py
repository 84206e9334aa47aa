"""Raise or lower the score that heads give the attention sink, the tokens that open a prompt and say nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.errors import InputError, finite_number
from dispersive_heads.lens.ablation import Heads, head_mask, head_pairs
from dispersive_heads.lens.engine.taps import AtRows
from dispersive_heads.lens.gate import Gate, headless_hooks, require_attention
from dispersive_heads.lens.probe import Probe
from dispersive_heads.lens.replacements import Zero
from dispersive_heads.lens.sites import Site


@dataclass(frozen=True, eq=False)
class SinkEdit:
    """Add `shift` to some heads' attention scores for the BOS, from every token. For `ablate=`.

    Beside n samples of equal score, a sink takes as much attention as some number of further samples would. A shift
    of log k multiplies that number by k.

    Args:
        heads: As in `Ablation`.
        shift: In the units of the scores, before the softmax.

    Raises:
        InputError: If a field has the wrong form or, when the edit is used, if the prompt has no BOS.
    """

    heads: Heads
    shift: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "heads", head_pairs(self.heads))
        object.__setattr__(self, "shift", finite_number("shift", self.shift))

    @property
    def settings(self) -> dict[str, Any]:
        return {"method": "sink", "heads": self.heads, "shift": self.shift}


class SinkGate(Gate):
    """Its strengths are shifts, and it acts at the keys that `acts_at` marks."""

    @classmethod
    def of(cls, probe: Probe, edit: SinkEdit) -> "SinkGate":
        if not len(probe.tree.sinks):
            raise InputError("this prompt has no BOS, so there is no sink to edit")
        mask = head_mask(edit.heads, probe.adapter.layers, probe.adapter.heads)
        if not mask.all():  # the whole grid means every head that there is
            require_attention(probe, np.flatnonzero(mask.any(1)).tolist())
        chosen = np.argwhere(mask).tolist()
        sites = np.array([Site("sink", layer, head) for layer, head in chosen], dtype=object)
        is_sink = torch.tensor(np.isin(np.arange(probe.tree.size), probe.tree.sinks))
        return cls(sites, Zero(), probe.adapter.heads, is_sink, edit.shift, absent=headless_hooks(probe))

    def _function(self, strength: Float[Tensor, "#cell #prompt head"], replacement: AtRows, prompts: int) -> Callable:
        def shift(scores: Float[Tensor, "batch head query key"], rows: Int[Tensor, "row"]) -> Tensor:
            assert self.acts_at is not None
            at_sinks = strength.to(scores)[..., None, None] * self.acts_at.to(rows.device)[rows]
            return (scores.unflatten(0, (-1, prompts)) + at_sinks).flatten(0, 1)

        return shift
