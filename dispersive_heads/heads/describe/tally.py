"""Running sums over pairs of numbers, by digit place and by whole number, for every head.

A pair is a reference number (the query's, or the one attended to) and another (the key's, or the one written). At each
digit place only pairs that agree on the earlier digits count, so a head that copies a first digit is flat at the last.
"""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

FOLDS = 8
SUMS, EXPOSURES = 0, 1


class Tally:
    """For one source and token role, at which `known` leading digits of both numbers are defined."""

    def __init__(
        self, shape: tuple[int, int], bands: int, known: int, places: range, whole: bool, device: torch.device
    ) -> None:
        self.known, self.places = known, places
        self._bands = bands
        self.by_place = {place: torch.zeros(2, *shape, FOLDS * bands * 100, device=device) for place in places}
        """Sums and exposures, by fold of prompts, band of n, and the two digits."""
        self.by_number = torch.zeros(2, *shape, 100 * 100, device=device) if whole and known > 1 else None
        """The same by the last two digits of each number."""

    def add(
        self,
        layer: int,
        which: int,
        amounts: Float[Tensor, "head *pair"],
        *,
        reference: Int[Tensor, "*#pair"],
        other: Int[Tensor, "*#pair"],
        prompt: Int[Tensor, "*#pair"],
        band: Int[Tensor, "*#pair"],
    ) -> None:
        """`which` is SUMS or EXPOSURES. Pairs in band -1 are left out. Everything is on the tally's device."""

        def add_to(totals: Tensor, unit: int, base: int, offset: Tensor | int) -> None:
            first, second = reference // unit, other // unit
            # The others add zero, since picking them out would make an accelerator wait for the host.
            counted = (first // base == second // base) & (band >= 0)
            slot = (offset + first % base * base + second % base).expand(amounts.shape[1:]).flatten()
            totals[which, layer].scatter_add_(1, slot.expand(len(amounts), -1), (amounts * counted).flatten(1))

        group = prompt % FOLDS * self._bands + band.clamp(min=0)
        for place, totals in self.by_place.items():
            add_to(totals, 10 ** (self.known - 1 - place), 10, group * 100)
        if self.by_number is not None:
            add_to(self.by_number, 1, 100, 0)

    def place_totals(self, place: int) -> Float[np.ndarray, "2 layer head fold band digit digit"]:
        return self.by_place[place].unflatten(-1, (FOLDS, self._bands, 10, 10)).cpu().double().numpy()
