"""The paper's bespoke kernel (Eq. 7), and smoothing of bin counts by any symmetric kernel."""

import math

import torch
from jaxtyping import Float
from torch import Tensor


def bespoke_kernel(
    log_bandwidth: Float[Tensor, "*batch"], log_shape: Float[Tensor, "*batch"], bins: int
) -> Float[Tensor, "*batch distance"]:
    """The kernel at distances 0..bins-1, scaled to 1 at zero. The bandwidth is its standard deviation."""
    shape = log_shape.exp()
    log_unit_variance = (torch.lgamma(3 / shape + 1) - torch.lgamma(1 / shape + 1) - math.log(3)) / 2
    log_distance = torch.arange(bins, dtype=shape.dtype, device=shape.device).log()
    decay = (shape[..., None] * (log_distance + (log_unit_variance - log_bandwidth)[..., None])).exp_()
    # Subnormal numbers would slow every later product many times over.
    underflow = -0.8 * math.log(torch.finfo(shape.dtype).tiny)
    return decay.clamp(max=underflow).neg_().exp_().masked_fill_(decay > underflow, 0)


def kernel_width(kernel: Float[Tensor, "*batch distance"]) -> Float[Tensor, "*batch"]:
    """Mean absolute offset under the two-sided kernel. Finite even where the bandwidth is barely identified."""
    distance = torch.arange(kernel.shape[-1], dtype=kernel.dtype, device=kernel.device)
    return 2 * (kernel @ distance) / (2 * kernel.sum(-1) - kernel[..., 0])


def neighbour_counts(counts: Float[Tensor, "*batch bin"]) -> Float[Tensor, "*batch distance bin"]:
    """How many samples lie at each distance from each bin, so that `kernel @ neighbour_counts` is the KDE.

    A sum of non-negative terms keeps the far tails, which a Fourier convolution would drown in rounding.
    """
    bins = counts.shape[-1]
    shifted = torch.nn.functional.pad(counts, (bins - 1, bins - 1)).unfold(-1, bins, 1)
    neighbours = shifted[..., :bins, :].flip(-2).contiguous()
    neighbours[..., 1:, :] += shifted[..., bins:, :]
    return neighbours


def normalised(weights: Float[Tensor, "*batch bin"]) -> Float[Tensor, "*batch bin"]:
    return weights / weights.sum(-1, keepdim=True)
