"""Time and peak memory of a call.

On a CPU the time is that of the processor, child processes included, which other work on the machine moves far less
than it does the clock. On a GPU it is the clock's.
"""

import os
import statistics
import subprocess
import sys
import threading
import time
from typing import Any, NamedTuple

import psutil
import torch

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Timed(NamedTuple):
    value: Any
    seconds: float
    peak_gib: float
    """Of the GPU where one is in use, and otherwise of the whole process."""


class Row(NamedTuple):
    job: str
    against: str
    ours: float
    theirs: float
    check: str = ""
    target: str = ""


def use_one_thread():
    """So that processor time is what an idle machine would take. The libraries read this on loading, so start again."""
    if not ONE_THREAD.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | ONE_THREAD)


def _clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time() + os.times().children_user + os.times().children_system


def timed(call):
    process, finished, gpu = psutil.Process(), threading.Event(), torch.cuda.is_initialized()
    sizes = [process.memory_info().rss]

    def watch():
        while not finished.wait(0.1):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    try:
        start, value = _clock(), call()
        seconds = _clock() - start
    finally:
        finished.set()
    return Timed(value, seconds, (torch.cuda.max_memory_allocated() if gpu else max(sizes)) / 2**30)


def in_turns(*calls, rounds=3):
    """Each call's median time and last value. A call is given the round's number, so that it can vary its input.

    It must, where the library would keep the answer: a clean run on the same prompts is not made twice.
    """
    by_round = [[timed(lambda call=call, turn=turn: call(turn)) for call in calls] for turn in range(rounds)]
    return [
        each[-1]._replace(seconds=statistics.median(one.seconds for one in each))
        for each in zip(*by_round, strict=True)
    ]


def python(*arguments, checkout=None):
    """What a child interpreter prints. With `checkout` it imports the library from there."""
    env = os.environ | ({} if checkout is None else {"PYTHONPATH": str(checkout)})
    # -P keeps the working folder, which may hold another checkout, off the path.
    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
