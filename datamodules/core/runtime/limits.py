"""What this process may use of the machine, which in a container or a batch job is less than it has."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _limits(name: str, controller: str = "") -> Iterator[tuple[Path, list[int]]]:
    """The folder and the numbers in the file `name`, for this process's cgroup and each above it that has some."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for folder in (_CGROUPS / controller / above for above in (group, *group.parents)):
                    with suppress(OSError, ValueError):
                        yield folder, [int(word) for word in (folder / name).read_text().split()]


def _memory_limits() -> dict[Path, int]:
    limits = (*_limits("memory.max"), *_limits("memory.limit_in_bytes", "memory"))
    return {folder: limit for folder, (limit,) in limits if limit < 1 << 60}  # Version 1 writes no limit as a huge one.


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    version_1 = zip(_limits("cpu.cfs_quota_us", "cpu"), _limits("cpu.cfs_period_us", "cpu"), strict=False)
    quotas = [numbers for _, numbers in _limits("cpu.max")] + [quota + period for (_, quota), (_, period) in version_1]
    return min([cores, *(-(-quota // period) for quota, period in quotas if quota > 0)])


def usable_memory() -> int:
    return min([int(psutil.virtual_memory().total), *_memory_limits().values()])


def free_memory() -> int:
    """What the page cache may take, of the machine and of this process's cgroups. That includes what it has already."""
    rooms = (limit - _held(folder) for folder, limit in _memory_limits().items())
    return max(min([int(psutil.virtual_memory().available), *rooms]), 0)


def _held(cgroup: Path) -> int:
    """The memory that a cgroup holds and the system cannot take back; 0 if unknown."""
    with suppress(OSError, ValueError):
        held = dict(row.split() for row in (cgroup / "memory.stat").read_text().splitlines())
        names = ("total_rss", "total_shmem") if "total_rss" in held else ("anon", "shmem")
        return sum(int(held.get(name, 0)) for name in names)
    return 0


def files_to_keep() -> int:
    """How many files one pool may keep open: an eighth of the limit, since a process has several pools, and readers."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max((1 << 16 if limit == resource.RLIM_INFINITY else min(limit, 1 << 16)) // 8, 1)


def in_memory(folder: Path) -> bool:
    """Whether files in `folder` take memory and not disk."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in {"tmpfs", "ramfs"}
