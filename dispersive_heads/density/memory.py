"""How much of the host's memory this process can still take."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

OWN_GROUPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
# By a group's controller, which version 2 leaves unnamed: the file of its limit, the file of its use, and the entries
# of memory.stat for cached files, which count as used although the kernel drops them on demand.
_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def free_host_bytes() -> int:
    """The machine's free memory, or less where Slurm or a container has put the process in a limited control group."""
    return min([psutil.virtual_memory().available, *_room_in_groups()])


def _room_in_groups() -> Iterator[int]:
    if not OWN_GROUPS.is_file():
        return
    for line in OWN_GROUPS.read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller not in _FILES:
            continue
        # Slurm sets the limit on the job, some levels above the task's own group.
        for group in (PurePosixPath(own), *PurePosixPath(own).parents):
            if (room := _room(GROUPS / controller / group.relative_to("/"), *_FILES[controller])) is not None:
                yield room


def _room(group: Path, limit: str, used: str, cached: tuple[str, ...]) -> int | None:
    """None if the group has no limit, or is not visible from here."""
    try:
        room = int((group / limit).read_text()) - int((group / used).read_text())
        entries = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):
        return None
    return max(0, room + sum(int(entries.get(name, 0)) for name in cached))
