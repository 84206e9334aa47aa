"""The paper's bespoke kernel (Eq. 7), and smoothing of bin counts by any symmetric kernel."""

import math

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

# In bins. A spike has no width at all, so widths are raised to this before a logarithm is taken.
LEAST_WIDTH = 1e-3
# A table of shifted kernels repays its making if it has at most this many rows for each list of counts that uses it.
TABLE_ROWS_PER_USE = 4


def bespoke_kernel(
    log_bandwidth: Float[Tensor, "*batch"], log_shape: Float[Tensor, "*batch"], bins: int
) -> Float[Tensor, "*batch distance"]:
    """The kernel at distances 0..bins-1, scaled to 1 at zero. The bandwidth is its standard deviation."""
    shape = log_shape.exp()
    log_unit_variance = (torch.lgamma(3 / shape + 1) - torch.lgamma(1 / shape + 1) - math.log(3)) / 2
    # Far enough below any other for the kernel to be 1 there, yet finite, so that the shape has a gradient.
    log_distance = torch.arange(bins, dtype=shape.dtype, device=shape.device).log().clamp_(min=-1e6)
    decay = (shape[..., None] * (log_distance + (log_unit_variance - log_bandwidth)[..., None])).exp_()
    # Subnormal numbers would slow every later product many times over.
    underflow = -0.8 * math.log(torch.finfo(shape.dtype).tiny)
    return decay.clamp(max=underflow).neg_().exp_().masked_fill(decay > underflow, 0)


def kernel_width(kernel: Float[Tensor, "*batch distance"]) -> Float[Tensor, "*batch"]:
    """Mean absolute offset under the two-sided kernel. Finite even where the bandwidth is barely identified."""
    distance = torch.arange(kernel.shape[-1], dtype=kernel.dtype, device=kernel.device)
    return 2 * (kernel @ distance) / (2 * kernel.sum(-1) - kernel[..., 0])


def log_width(width: Float[np.ndarray, "*batch"]) -> Float[np.ndarray, "*batch"]:
    return np.log(width.clip(LEAST_WIDTH))


def smooth(
    counts: Float[Tensor, "context *stack bin"], kernels: Float[Tensor, "#context kernel distance"]
) -> Float[Tensor, "context kernel *stack bin"]:
    """The counts convolved with each symmetric kernel: an unnormalised KDE.

    A sum of non-negative terms keeps the far tails, which a Fourier convolution would drown in rounding.
    """
    occupied = counts.flatten(0, -2).sum(0).nonzero()[:, 0]
    two_sided = torch.cat([kernels[..., 1:].flip(-1), kernels], dim=-1)
    if len(kernels) == 1 and 0 < len(occupied) <= TABLE_ROWS_PER_USE * counts.shape[:-1].numel():
        return _smooth_by_table(counts, two_sided[0], occupied)
    first, stop = (int(occupied[0]), int(occupied[-1]) + 1) if len(occupied) else (0, 1)
    return _smooth_by_blocks(counts, two_sided, first, stop)


def _smooth_by_table(
    counts: Float[Tensor, "context *stack bin"],
    two_sided: Float[Tensor, "kernel offset"],
    occupied: Int[Tensor, "centre"],
) -> Float[Tensor, "context kernel *stack bin"]:
    """Where the contexts share their kernels, each kernel is laid once over each bin that holds a sample."""
    bins = counts.shape[-1]
    table = two_sided.unfold(-1, bins, 1).transpose(0, 1).index_select(0, bins - 1 - occupied)
    return (counts[..., occupied] @ table.flatten(1)).unflatten(-1, (-1, bins)).movedim(-2, 1)


def _smooth_by_blocks(
    counts: Float[Tensor, "context *stack bin"],
    two_sided: Float[Tensor, "#context kernel offset"],
    first: int,
    stop: int,
) -> Float[Tensor, "context kernel *stack bin"]:
    """For counts that lie in `first:stop`. A bin is a block and a place in it.

    The kernel is shifted once per block and the counts once per place, so that neither grows to a bin-by-bin matrix.
    """
    bins = counts.shape[-1]
    block = max(size for size in range(1, math.isqrt(bins) + 1) if bins % size == 0)
    by_place = torch.nn.functional.pad(counts[..., first:stop], (block - 1, block - 1)).unfold(-1, block, 1)
    by_block = two_sided[..., first : stop + bins - 1].unfold(-1, by_place.shape[-2], block).flip(-2)
    pattern = "context kernel block shift, context ... shift place -> context kernel ... block place"
    return einops.einsum(by_block.contiguous(), by_place.contiguous(), pattern).flatten(-2)


def normalised(weights: Float[Tensor, "*batch bin"]) -> Float[Tensor, "*batch bin"]:
    return weights / weights.sum(-1, keepdim=True)
