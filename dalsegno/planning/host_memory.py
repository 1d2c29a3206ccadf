"""How much main memory this process may use: the machine's, or less in a container or under a scheduler."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROC = Path("/proc/self")


def host_memory() -> int:
    """The machine's memory in bytes, capped by the limit of this process's cgroup and of each cgroup above it."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        text = _read(file).strip()
        if text.isdecimal():  # `max` stands for no limit
            limits.append(int(text))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """The files that may hold a limit, under cgroups v1 and v2. See cgroups(7) and proc(5) for the formats."""
    groups: dict[str, PurePosixPath] = {}  # by controller; v2 has one group for all, under no name
    for line in _read(_PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))

    for line in _read(_PROC / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        mounted_group, mount_point = mount.split()[3:5]
        file_system, *_, options = source.split()
        if file_system == "cgroup2":
            group = groups.get("")
            name = "memory.max"
        elif file_system == "cgroup" and "memory" in options.split(","):
            group = groups.get("memory")
            name = "memory.limit_in_bytes"
        else:
            continue
        # A container may have only its own part of the tree mounted.
        below_mount = PurePosixPath()
        if group is not None and group.is_relative_to(mounted_group):
            below_mount = group.relative_to(mounted_group)
        for folder in (below_mount, *below_mount.parents):
            yield Path(mount_point, folder, name)


def _read(path: Path) -> str:
    """The file's text, or none where it does not exist, as on macOS."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
