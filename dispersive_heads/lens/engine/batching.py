"""How many trees fit in a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from dispersive_heads.density.memory import free_host_bytes
from dispersive_heads.errors import InputError, finite_number
from dispersive_heads.lens.models.adapter import Adapter
from dispersive_heads.lens.prompt.tree import Tree

# Past these sizes a batch gains nothing: on a CPU it falls out of the cache, and an accelerator is saturated.
CPU_BATCH_ROWS = 1536
CPU_GRADIENT_ROWS = 576
ACCELERATOR_BATCH_ROWS = 65536
# Only CUDA's caching allocator has an error class. These are the words of the CPU's on Linux and macOS, of the CPU's on
# Windows, of MPS and the CUDA driver, and of cuBLAS and cuDNN.
_OUT_OF_MEMORY = ("allocate memory", "not enough memory", "out of memory", "invalid buffer size", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)


@dataclass(frozen=True)
class Budget:
    cap_gb: float | None
    """The most working memory to plan for; by default half of what is free."""

    def __post_init__(self) -> None:
        if self.cap_gb is not None:
            finite_number("memory_gb", self.cap_gb, positive=True)

    def trees(self, adapter: Adapter, tree: Tree, *, patterns: bool = False, gradients: bool = False) -> int:
        needed, free = _tree_bytes(adapter, tree, patterns, gradients), min(map(_free_bytes, _devices(adapter)))
        if needed > free:
            raise InputError(
                f"one prompt's tree of {tree.size:,} tokens needs about {needed / 2**30:,.1f} GiB, and "
                f"{free / 2**30:,.1f} GiB are free; ask for fewer lengths at a time"
            )
        allowed = free / 2 if self.cap_gb is None else min(free, self.cap_gb * 2**30)
        cpu_rows = CPU_GRADIENT_ROWS if gradients else CPU_BATCH_ROWS
        rows = cpu_rows if adapter.device.type == "cpu" else ACCELERATOR_BATCH_ROWS
        return max(1, min(int(allowed // needed), rows // tree.size))

    @staticmethod
    def halving(count: int, size: int, work: Callable[[slice], Any]) -> None:
        """Call `work` on slices that cover `range(count)`, halving them whenever memory runs out."""
        done = 0
        while done < count:
            # Even slices, so that the last is not a small, slow one.
            step = -((count - done) // -((count - done + size - 1) // size))
            try:
                work(slice(done, done + step))
                done += step
            except (RuntimeError, MemoryError) as error:
                if step == 1 or not is_out_of_memory(error):
                    raise
                size = step // 2


def _tree_bytes(adapter: Adapter, tree: Tree, patterns: bool, gradients: bool) -> float:
    cfg = adapter.cfg
    per_layer = tree.size * (10 * cfg.d_model + 4 * (cfg.d_mlp or 0))
    if patterns:
        per_layer += (3 * adapter.heads + 1) * tree.size**2
    masks = tree.size * tree.trunk / 2
    return max(adapter.dtype.itemsize, 3) * (per_layer * (adapter.layers if gradients else 1) + masks)


def _devices(adapter: Adapter) -> set[torch.device]:
    """A batch passes through every device that holds a block, so it must fit the fullest."""
    blocks = adapter.model.blocks if adapter.device.type != "cpu" else ()
    return {adapter.device, *(next(block.parameters()).device for block in blocks)}


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    if device.type == "mps":
        return min(free_host_bytes(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return free_host_bytes()
