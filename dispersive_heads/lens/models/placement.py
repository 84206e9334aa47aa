"""Which device a model's weights go to."""

import os
from typing import Any

import torch

from dispersive_heads.errors import InputError, first_line


def usable_device(device: str | torch.device | None) -> torch.device:
    """By default CUDA, where present. Under `torchrun`, CUDA without an index is the GPU of this process's rank."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        # A launcher may show each rank its own GPU alone.
        device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {str(device)!r} cannot be used: {first_line(error)}") from None


def devices_of(model: Any) -> set[torch.device]:
    return {weight.device for weight in model.parameters()}


def refuse_offloaded(checkpoint: Any) -> None:
    """An offloaded weight exists only while its own module runs, and the heads' weights are read at other times."""
    if offloaded := [name for name, weight in checkpoint.named_parameters() if weight.is_meta]:
        raise InputError(
            f"the device map offloads {len(offloaded)} weights, such as {offloaded[0]}, to the CPU or the disk, which "
            "is not supported; use more GPUs, the dtype bfloat16, or the CPU alone"
        )
