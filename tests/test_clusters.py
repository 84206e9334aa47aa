"""Shared file systems and memory limits, as clusters have them."""

import errno
import os
import threading
from pathlib import Path

import pytest
import torch
import xarray as xr

import dispersive_heads as dh
from dispersive_heads.density import memory
from dispersive_heads.io import folder as folders
from dispersive_heads.io import lock
from dispersive_heads.lens.engine.batching import Budget

fcntl = pytest.importorskip("fcntl")
RESULT = xr.Dataset({"pdf": ("bin", [0.25, 0.75])})
GIB = 2**30


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.05)


def claimed(path):
    return folders.claim(path, {"command": "run"}, RESULT, 1e-6, [])


def test_without_locks_a_living_writer_keeps_its_folder_and_a_dead_one_loses_it(tmp_path, no_locks):
    with claimed(tmp_path) as folder:
        folder.put("fit", RESULT)
        with pytest.raises(dh.InputError, match="another process is writing"), claimed(tmp_path):
            pass
        left_by_a_kill = (tmp_path / lock.LEASE).read_text()
    assert not (tmp_path / lock.LEASE).exists()

    (tmp_path / lock.LEASE).write_text(left_by_a_kill)
    with claimed(tmp_path) as folder:
        assert folder.has("fit") and folder.get("fit").equals(RESULT)


def test_a_file_that_cannot_be_locked_is_not_called_damaged(tmp_path):
    dh.save(RESULT, tmp_path / "fit.nc")
    with (tmp_path / "fit.nc").open("rb+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # HDF5's own lock would now fail
        assert dh.load(tmp_path / "fit.nc").equals(RESULT)


def test_a_part_is_read_though_nfs_remembers_that_it_was_not_there(tmp_path, monkeypatch):
    parts, remembered = folders.Folder(tmp_path / "parts"), set()
    stat, listdir = Path.stat, os.listdir

    def caching_stat(path, **options):
        if path in remembered or not os.path.exists(path):
            remembered.add(path)
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return stat(path, **options)

    def refreshing_listdir(folder):
        remembered.difference_update({path for path in remembered if path.parent == folder})
        return listdir(folder)

    dh.save(RESULT, tmp_path / "from-another-node.nc")
    parts.path.mkdir()
    monkeypatch.setattr(Path, "stat", caching_stat)
    monkeypatch.setattr(os, "listdir", refreshing_listdir)
    monkeypatch.setattr(folders, "POLL_SECONDS", 0.01)
    assert not parts.has("part")
    threading.Timer(0.1, os.rename, [tmp_path / "from-another-node.nc", parts.path / "part.nc"]).start()
    assert parts.get("part").equals(RESULT)

    monkeypatch.setattr(folders, "NFS_CACHE_SECONDS", 0.05)
    with pytest.raises(dh.InputError, match="no such file"):
        parts.get("never written")


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 64 bytes."),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 64 bytes."),
        RuntimeError("MPS backend out of memory (MPS allocated: 8.9 GB, max allowed: 9.07 GB)"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        MemoryError(),
    ],
)
def test_a_batch_is_halved_whichever_allocator_runs_out(error):
    done = []

    def work(part):
        if part.stop - part.start > 2:
            raise error
        done.extend(range(part.start, part.stop))

    Budget.halving(8, 8, work)
    assert done == list(range(8))


def test_another_error_is_not_tried_again():
    tries = []
    with pytest.raises(RuntimeError, match="size of tensor"):
        Budget.halving(8, 8, lambda part: tries.append(part) or torch.ones(2) + torch.ones(3))
    assert len(tries) == 1


@pytest.mark.parametrize(
    ("controller", "limit", "used", "cached", "unlimited"),
    [
        ("", "memory.max", "memory.current", "inactive_file", "max"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", 2**63 - 4096),
    ],
)
def test_free_memory_is_what_the_jobs_control_group_has_left(
    tmp_path, monkeypatch, controller, limit, used, cached, unlimited
):
    for group, most in {"job": 4 * GIB, "job/task": unlimited}.items():
        (path := tmp_path / controller / group).mkdir(parents=True)
        (path / limit).write_text(f"{most}\n")
        (path / used).write_text(f"{4 * GIB - 1000}\n")
        (path / "memory.stat").write_text(f"anon 7\n{cached} 234\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n0:{controller}:/job/task\n")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    assert memory.free_host_bytes() == 1234
