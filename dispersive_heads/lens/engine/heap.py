"""Keep freed memory in the process while a model is open.

glibc hands the top of its heap back to the system after every batch, and the system clears each page again for the next
one. A run with gradients, which holds every layer's activations, spends over a quarter of its time on that.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from dispersive_heads.density.memory import free_host_bytes

# Option numbers, from malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# glibc raises both thresholds as large blocks are freed, up to these values. It has no call that reads them, so they
# are left here afterwards.
SETTLED_MMAP_BYTES, SETTLED_TRIM_BYTES = 2**25, 2**26
MOST_KEPT_BYTES = 2**31 - 1
KEPT_SHARE_OF_FREE = 0.25

_keeping = False


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Does nothing with another C library, or where the user has tuned the allocator."""
    global _keeping
    tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"} & os.environ.keys()
    if _keeping or tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, SETTLED_MMAP_BYTES)
    libc.mallopt(M_TRIM_THRESHOLD, min(MOST_KEPT_BYTES, int(KEPT_SHARE_OF_FREE * free_host_bytes())))
    _keeping = True
    try:
        yield
    finally:
        _keeping = False
        libc.mallopt(M_TRIM_THRESHOLD, SETTLED_TRIM_BYTES)
