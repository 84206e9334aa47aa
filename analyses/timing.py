"""Wall time and peak memory of a call."""

import threading
import time
from typing import Any, NamedTuple

import psutil
import torch


class Timed(NamedTuple):
    value: Any
    seconds: float
    peak_gib: float
    """Of the GPU where one is in use, and otherwise of the whole process."""


def timed(call, repeats=1):
    """The fastest of the repeats."""
    process, finished, gpu = psutil.Process(), threading.Event(), torch.cuda.is_initialized()
    sizes, times = [process.memory_info().rss], []

    def watch():
        while not finished.wait(0.05):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    try:
        for _ in range(repeats):
            start = time.perf_counter()
            value = call()
            if gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    finally:
        finished.set()
    return Timed(value, min(times), (torch.cuda.max_memory_allocated() if gpu else max(sizes)) / 2**30)
