"""A folder that collects the results of one job, so that the job can stop at any instant and carry on."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from dispersive_heads.errors import InputError
from dispersive_heads.io.identity import differing_job
from dispersive_heads.io.ledger import Ledger
from dispersive_heads.io.lock import sole_writer
from dispersive_heads.io.storage import DamagedFile, encoded, load, save
from dispersive_heads.provenance import command_line

MANIFEST = "job.nc"
# The attribute of a job's record that says that its folder keeps a ledger, and that its model is identified.
_LAYOUT = "folder_layout"
# By default NFS remembers for up to a minute that a file was not there.
NFS_CACHE_SECONDS = 90.0
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Job:
    """What a folder's `job.nc` says."""

    record: xr.Dataset

    @property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.record.attrs["job"])

    @property
    def command_line(self) -> str | None:
        """The command that began the job, as it was typed. None if a Python program began it."""
        return self.record.attrs.get("command_line")

    @property
    def is_identified(self) -> bool:
        """False for a folder of version 0.1, which recorded neither its model's weights nor the files that it wrote."""
        return _LAYOUT in self.record.attrs


def job_of(folder: Path) -> Job | None:
    path = folder / MANIFEST
    if not path.exists():
        return None
    try:
        record = load(path)
    except DamagedFile:
        raise InputError(f"{path} is damaged, so the folder's job is unknown; choose another folder") from None
    if "job" not in record.attrs:
        raise InputError(f"{path} is not the record of a job; move it, or choose another folder")
    return Job(record)


@dataclass(frozen=True)
class Folder:
    """Results by name. Beside a `job.nc` they are entered in the ledger; a folder of parts is the job's outright."""

    path: Path

    def has(self, name: str) -> bool:
        """Whether the result is saved and whole. A damaged one is not, so it is computed again.

        Raises:
            InputError: If a file that the job did not write has taken the result's name.
        """
        file, ledger = self._file(name), self._ledger
        if not file.exists():
            return False
        try:
            load(file)
        except DamagedFile:
            if ledger is None or ledger.lists(file.name):
                return False
        if ledger is not None:
            ledger.refuse_foreign(file.name)
        return True

    def get(self, name: str) -> xr.Dataset:
        """A result that is known to have been saved, perhaps just now and by another machine."""
        _wait_until_visible(self._file(name))
        return load(self._file(name))

    def put(self, name: str, result: xr.Dataset) -> None:
        if (ledger := self._ledger) is None:
            save(result, self._file(name))
        else:
            self.has(name)  # refuses to replace a user's file
            ledger.write(self._file(name).name, *encoded(result))

    def reuse(self, name: str, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """The saved result of this name, computed and saved first if there is no whole one."""
        if not self.has(name):
            self.put(name, compute())
        return self.get(name)

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.nc"

    @property
    def _ledger(self) -> Ledger | None:
        return Ledger(self.path) if (self.path / MANIFEST).exists() else None


def _wait_until_visible(file: Path) -> None:
    deadline = time.monotonic() + NFS_CACHE_SECONDS
    while not file.exists() and time.monotonic() < deadline:
        # Listing a folder makes NFS ask the server whether it has changed. The folder itself may be new too.
        for folder in (file.parent.parent, file.parent):
            with suppress(FileNotFoundError):
                os.listdir(folder)
        if not file.exists():
            time.sleep(POLL_SECONDS)


@contextmanager
def claim(
    path: str | os.PathLike, settings: dict[str, Any], inputs: xr.Dataset, tolerance: float, outputs: Iterable[str]
) -> Iterator[Folder]:
    """Lock a folder for a job, if it is new or holds this same job.

    Args:
        settings: The job's options, as JSON can hold them.
        inputs: The clean trajectory. Its samples, truth and donors must be those of the folder, and so must the
            attributes that identify the model and say what the samples stand for.
        tolerance: How far its `pdf` may be from the folder's, in Hellinger distance.
        outputs: Glob patterns for the files to be written, none of which a new job's folder may hold.

    Raises:
        InputError: If the folder is in use, holds another job, or holds files that the job would replace.
    """
    folder = Folder(Path(path).expanduser())
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"{path} is a file, not a folder")
    folder.path.mkdir(parents=True, exist_ok=True)
    with sole_writer(folder.path):
        record = inputs.assign_attrs({"job": json.dumps(settings), _LAYOUT: 1})
        if typed := command_line.get():
            record.attrs["command_line"] = typed
        if (job := resumable_job(folder.path)) is None:
            refuse_taken(folder.path, outputs)
            save(record, folder.path / MANIFEST)
        elif difference := differing_job(job.record, record, tolerance):
            raise InputError(f"{path} holds results of another job ({difference}); choose another folder")
        yield folder


def resumable_job(folder: Path) -> Job | None:
    job = job_of(folder)
    if job is not None and not job.is_identified:
        raise InputError(
            f"{folder} was written by an earlier version, which did not record the model's weights, so it cannot be "
            "resumed; choose another folder (`dispersive-heads report` still reads this one)"
        )
    return job


def refuse_taken(folder: Path, patterns: Iterable[str]) -> None:
    for taken in (found for pattern in patterns for found in folder.glob(pattern)):
        raise InputError(f"{folder} already holds {taken.name}, from an unknown job; choose another folder")
