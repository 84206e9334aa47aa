"""The processes of a `torchrun` launch. Without one there is a single rank, and nothing to wait for."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

Decision = TypeVar("Decision")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    state: Any = None

    def close(self) -> None:
        if self.state is not None:
            self.state.destroy_process_group()

    def wait(self) -> None:
        if self.state is not None:
            self.state.wait_for_everyone()

    def agree(self, decide: Callable[[], Decision]) -> Decision:
        """What the first rank decides, on every rank. Each may see a shared folder as it was at another time."""
        if self.state is None:
            return decide()
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([decide() if self.index == 0 else None])[0]


def launched_ranks() -> Ranks:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return Ranks()
    import torch
    from accelerate import PartialState

    # A rank that finishes early waits for as long as the slowest needs.
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=timedelta(days=7))
    return Ranks(state.process_index, state.num_processes, state)
