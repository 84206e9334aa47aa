"""One writer to a folder, also on the cluster file systems that have no locks."""

import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from dispersive_heads.errors import InputError

LOCK, LEASE = ".lock", ".lease"
RENEWAL_SECONDS = 2.0
# A lease that misses this many renewals belongs to a process that has died.
MISSED_RENEWALS = 15


def sole_writer(folder: Path) -> AbstractContextManager[None]:
    """Held until the block ends or the process dies. Raises `InputError` if a living process holds it."""
    return _locked(folder) if _has_locks(folder) else _leased(folder)


def _in_use(folder: Path) -> InputError:
    return InputError(f"another process is writing to {folder}; wait for it, or choose another folder")


def _has_locks(folder: Path) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    with (folder / LOCK).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # These two say that the lock is taken. File systems differ in how they say that they have none.
            return isinstance(error, BlockingIOError | PermissionError)
    return True


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _in_use(folder) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _leased(folder: Path) -> Iterator[None]:
    """A file that its holder keeps changing. Neither a process id nor a clock means anything on another node."""
    lease, holder, stop = folder / LEASE, uuid.uuid4().hex, threading.Event()
    if _is_renewed(lease):
        raise _in_use(folder)

    def is_ours() -> bool:
        return _read(lease).startswith(holder)

    def renew() -> None:
        while not stop.wait(RENEWAL_SECONDS):
            # A write that fails now may succeed next time, and the job reports a full disk itself.
            with suppress(OSError):
                if is_ours():
                    _write(lease, holder)

    # Of two processes that start together, the one that wrote last keeps the lease.
    _write(lease, holder)
    time.sleep(RENEWAL_SECONDS)
    if not is_ours():
        raise _in_use(folder)
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        stop.set()
        renewing.join()
        if is_ours():
            lease.unlink()


def _is_renewed(lease: Path) -> bool:
    first = _read(lease)
    for _ in range(MISSED_RENEWALS if first else 0):
        time.sleep(RENEWAL_SECONDS)
        if (now := _read(lease)) != first:
            return bool(now)
    return False


def _read(lease: Path) -> str:
    try:
        return lease.read_text("ascii", errors="replace")
    except FileNotFoundError:
        return ""


def _write(lease: Path, holder: str) -> None:
    """In place and at one length, so that a reader never finds it empty. NFS shows a change once the file is closed."""
    with open(os.open(lease, os.O_WRONLY | os.O_CREAT, 0o666), "w", encoding="ascii") as file:
        file.write(f"{holder} {uuid.uuid4().hex}")
