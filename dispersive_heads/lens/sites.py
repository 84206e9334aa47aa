"""Sites: the parts of a model whose output a gate can replace."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Int, Shaped

from dispersive_heads.lens import hook_names

Sites = Shaped[np.ndarray, "*grid"]
"""An array of `Site`, in any shape: heads by layer and head, MLPs by layer, or a plain list of both."""


@dataclass(frozen=True)
class Site:
    kind: Literal["head", "attention", "mlp", "sink", "embed", "logits"]
    """One head's output, that of all a layer's heads, an MLP's, or one head's score for the sink; or, as the ends of
    edges, the stream that enters the first layer and the one that leaves the last."""
    layer: int
    head: int | None = None

    @property
    def hook(self) -> str:
        by_kind = {
            "mlp": hook_names.mlp_output,
            "sink": hook_names.scores,
            "embed": hook_names.residual_before,
            "logits": hook_names.residual_after,
        }
        return by_kind.get(self.kind, hook_names.head_outputs)(self.layer)

    @property
    def name(self) -> str:
        """Such as `4.10`, `mlp0` or `embed`."""
        if self.head is not None:
            return f"{self.layer}.{self.head}"
        return self.kind if self.kind in ("embed", "logits") else f"{self.kind}{self.layer}"

    @property
    def units(self) -> slice:
        """Its share of the hook's activation, along the axis of the heads."""
        return slice(None) if self.head is None else slice(self.head, self.head + 1)


def head_sites(layers: int, heads: int) -> Sites:
    return np.array([[Site("head", layer, head) for head in range(heads)] for layer in range(layers)])


def layer_sites(kind: Literal["attention", "mlp"], layers: int) -> Sites:
    return np.array([Site(kind, layer) for layer in range(layers)])


def layers_of(sites: Sites) -> Int[np.ndarray, "*grid"]:
    return np.array([site.layer for site in sites.flat], dtype=int).reshape(sites.shape)
