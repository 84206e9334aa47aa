"""The loss that sites are scored by: cross-entropy to the truth or, where none is known, to the next sample."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from dispersive_heads.density.distances import cross_entropy
from dispersive_heads.density.samples import next_sample, truth_by_length
from dispersive_heads.errors import InputError

LOSS_NAMES = ("cross_entropy", "next_sample_loss")


@dataclass(frozen=True)
class Loss:
    name: str
    target: Float[np.ndarray, "prompt n bin"]
    """NaN at a length that has no next sample."""

    @classmethod
    def of(cls, samples: xr.Dataset) -> "Loss":
        """`samples` has the lengths as its coordinate `n`."""
        if "truth" in samples:
            return cls("cross_entropy", truth_by_length(samples))
        values, lengths = samples["samples"].values, samples["n"].values
        count = values.shape[1]
        if (lengths == count).all():
            raise InputError(
                f"with no truth, the loss is that of the next sample, and none follows length {count}; "
                f"give a length of at most {count - 1}, or longer prompts"
            )
        return cls("next_sample_loss", next_sample(values, lengths, samples.sizes["bin"]))

    def part(self, prompts: slice) -> "Loss":
        return replace(self, target=self.target[prompts])

    def to_minimise(self, log_pdf: Float[Tensor, "prompt n bin"]) -> Float[Tensor, ""]:
        """Summed over the prompts, for a gradient."""
        return -(torch.from_numpy(self.averaging).to(log_pdf) * log_pdf).sum()

    def __call__(self, pdf: Float[np.ndarray, "... prompt n bin"]) -> Float[np.ndarray, "... prompt n"]:
        return cross_entropy(self.target, pdf)

    @property
    def averaging(self) -> Float[np.ndarray, "prompt n bin"]:
        """Weights on the negative log pdf that give each prompt's mean loss over the lengths that have one."""
        scored = ~np.isnan(self.target[0, :, 0])
        return np.nan_to_num(self.target) / scored.sum()

    def per_prompt(self, pdf: Float[np.ndarray, "... prompt n bin"]) -> Float[np.ndarray, "... prompt"]:
        return cross_entropy(self.averaging, pdf).sum(-1)


def loss_measure(effects: xr.Dataset) -> str:
    """Which of a sweep's measures is its loss; the first, if the loss was left out."""
    measures = effects["measure"].values.ravel().tolist()
    return next((name for name in LOSS_NAMES if name in measures), measures[0])
