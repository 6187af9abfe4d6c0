"""How much RAM this process holds and may still take, within its container's limits."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil
import torch

_ROOT = Path("/")


class _CgroupFiles(NamedTuple):
    """The names under which one version of Linux's control groups reports memory."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # keys of memory.stat, for cached files that the kernel drops when memory is short


# Past memory.high a process isn't killed, but it is throttled until it all but stops.
_VERSION_2 = _CgroupFiles(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_VERSION_1 = _CgroupFiles(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)


def resident_ram() -> int:
    """Return the bytes of RAM that this process holds now."""
    return int(psutil.Process().memory_info().rss)


def total_ram() -> int:
    """Return the machine's RAM in bytes."""
    return int(psutil.virtual_memory().total)


def available_ram() -> int:
    """Return the bytes that can still be allocated, on this machine and within every enclosing control group."""
    available = int(psutil.virtual_memory().available)
    for folder, files in _memory_cgroups():
        room = _room_in_cgroup(folder, files)
        if room is not None:
            available = min(available, room)
    return available


def has_unified_memory(device: torch.device) -> bool:
    """Return whether the device's memory is the host's RAM, as on a CPU, a Mac or an integrated NVIDIA GPU."""
    if device.type == "cuda":
        return bool(torch.cuda.get_device_properties(device).is_integrated)
    return True


def _memory_cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yield the folders of this process's memory control group and of the groups around it."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            yield from ((folder, _VERSION_2) for folder in _folders_of(group, "cgroup2"))
        elif "memory" in controllers.split(","):
            yield from ((folder, _VERSION_1) for folder in _folders_of(group, "cgroup"))


def _folders_of(group: str, filesystem: str) -> Iterator[Path]:
    """Yield a control group's folder and its parents, as far up as they are mounted."""
    for mounted_group, mount_point in _mounts(filesystem):
        path = PurePosixPath(group)
        names = path.relative_to(mounted_group).parts if path.is_relative_to(mounted_group) else ()
        for depth in range(len(names) + 1):
            yield _ROOT.joinpath(mount_point.lstrip("/"), *names[:depth])


def _mounts(filesystem: str) -> list[tuple[str, str]]:
    """Return the mounted group and the mount point of each mount of a cgroup filesystem.

    A container usually mounts only its own group, so that group's files are at the top of the mount point.
    """
    mounts = []
    for line in _read(_ROOT / "proc/self/mountinfo").splitlines():
        location, _, kind = line.partition(" - ")
        fields = location.split()
        if kind.split()[:1] == [filesystem] and len(fields) >= 5:
            mounts.append((fields[3], fields[4]))
    usual_place = "/sys/fs/cgroup" if filesystem == "cgroup2" else "/sys/fs/cgroup/memory"
    return mounts or [("/", usual_place)]


def _room_in_cgroup(folder: Path, files: _CgroupFiles) -> int | None:
    """Return the bytes left under a control group's limit, or None if it has no limit."""
    settings = [_read(folder / name) for name in files.limits]
    limits = [int(setting) for setting in settings if setting.isdecimal()]
    if not limits:
        return None
    usage = _read(folder / files.usage)
    in_use = int(usage) if usage.isdecimal() else resident_ram()
    for line in _read(folder / "memory.stat").splitlines():
        key, _, value = line.partition(" ")
        if key in files.page_cache and value.isdecimal():
            in_use -= int(value)
    return max(0, min(limits) - max(0, in_use))


def _read(path: Path) -> str:
    """Return a kernel file's text, or nothing if this system lacks it."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""
