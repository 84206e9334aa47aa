"""Ask a circuit for densities as wide as the model's.

The KL divergence from the model forgives a density that is too wide. A density's reach, its mean distance to the
nearest sample seen, follows the fitted width closely and has a gradient. At each length it gets a price, which rises
while the circuit's reach is too long and falls while it is too short.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from dispersive_heads.heads.ablate.loss import Loss

HALF_BIN = 0.5
# A step changes a price by this many nats for each unit of the log ratio of the reaches, beyond the tolerated one.
PRICE_RATE = 0.1
TOLERATED = 0.12

Prices = Float[np.ndarray, "n"]


@dataclass(frozen=True)
class PricedReach(Loss):
    distance: Float[np.ndarray, "prompt n bin"]
    """To the nearest sample, in units of the model's own reach."""
    prices: Prices

    @classmethod
    def against(cls, clean: xr.Dataset, prices: Prices) -> "PricedReach":
        pdf, bins = clean["pdf"].values, clean.sizes["bin"]
        nearest = [
            [abs(np.arange(bins) - np.unique(prompt[:n])[:, None]).min(0, initial=bins) for n in clean["n"].values]
            for prompt in clean["samples"].values
        ]
        distance = np.array(nearest) + HALF_BIN
        return cls("kl", pdf, distance / (distance * pdf).sum(-1, keepdims=True), prices)

    def part(self, prompts: slice) -> "PricedReach":
        return replace(self, target=self.target[prompts], distance=self.distance[prompts])

    def _log_ratio(self, pdf: Float[Tensor, "prompt n bin"]) -> Float[Tensor, "prompt n"]:
        return (torch.from_numpy(self.distance).to(pdf) * pdf).sum(-1).log()

    def to_minimise(self, log_pdf: Float[Tensor, "prompt n bin"]) -> Float[Tensor, ""]:
        charge = self._log_ratio(log_pdf.exp()) @ torch.from_numpy(self.prices).to(log_pdf)
        return super().to_minimise(log_pdf) + charge.sum()

    def prices_after(self, pdf: Float[np.ndarray, "prompt n bin"]) -> Prices:
        moved = self.prices + PRICE_RATE * self._log_ratio(torch.from_numpy(pdf)).mean(0).numpy()
        return np.sign(moved) * np.maximum(abs(moved) - PRICE_RATE * TOLERATED, 0)
