"""Weight products on a CPU, by whichever of PyTorch's two libraries is faster on it.

PyTorch sends float32 products to MKL. The oneDNN library, which it also ships, has twice MKL's rate on some processors
and is a tenth slower on others. Both have the same precision, so the choice moves a result only by rounding.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

ONEDNN_AVAILABLE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Below this many multiplications oneDNN's set-up costs more than it saves.
SMALLEST_PRODUCT = 2**20
# A near tie goes to the default, so that the timing's noise does not decide it.
WINNING_SPEED_UP = 1.1
TIMED_ROWS, TIMED_WIDTH, TIMED_ROUNDS = 256, 512, 21
# This thread's processor time leaves out the turns of other processes. On Windows it ticks too slowly.
_clock = time.perf_counter if sys.platform == "win32" else time.thread_time


def fast_products(device: torch.device, *, few_rows: bool = False) -> AbstractContextManager:
    """Under `torch.use_deterministic_algorithms(True)` no timing has a say, and the products are PyTorch's own.

    On `few_rows` and a very wide weight, as in the unembedding, oneDNN wins even where it otherwise loses.
    """
    may_choose = ONEDNN_AVAILABLE and device.type == "cpu" and not torch.are_deterministic_algorithms_enabled()
    return OneDnnProducts() if may_choose and (few_rows or onednn_is_faster()) else nullcontext()


@functools.cache
def onednn_is_faster() -> bool:
    """Timed once in a process. The two take turns, so that a busy machine favours neither."""
    x, weight = (torch.ones(rows, TIMED_WIDTH, dtype=torch.float32) for rows in (TIMED_ROWS, TIMED_WIDTH))

    def seconds(product: Callable) -> float:
        start = _clock()
        product(x, weight, None)
        return _clock() - start

    speed_ups = [seconds(torch.nn.functional.linear) / seconds(_Linear.apply) for _ in range(TIMED_ROUNDS)]
    return statistics.median(speed_ups) > WINNING_SPEED_UP


class _Linear(torch.autograd.Function):
    """Differentiable in its input alone: weights are frozen while we run."""

    @staticmethod
    def forward(
        ctx: Any, x: Float[Tensor, "... d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, "d_out"] | None
    ) -> Float[Tensor, "... d_out"]:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Float[Tensor, "... d_out"]) -> tuple[Float[Tensor, "... d_in"], None, None]:
        return _Linear.apply(gradient, ctx.weight.T, None), None, None


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    constants = (weight,) if bias is None else (weight, bias)
    return (
        x.ndim >= 2
        and weight.ndim == 2
        and x.numel() * len(weight) >= SMALLEST_PRODUCT
        and (weight.is_contiguous() or weight.T.is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and all(each.is_cpu and each.dtype == torch.float32 for each in (x, *constants))
        and not any(each.requires_grad for each in constants)
    )


class OneDnnProducts(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not kwargs:
            if function is torch.nn.functional.linear and _suits(*args):
                return _Linear.apply(*(*args, None)[:3])
            if function is torch.addmm and _suits(args[1], args[2].T, args[0]):
                return _Linear.apply(args[1], args[2].T, args[0])
        return function(*args, **(kwargs or {}))
