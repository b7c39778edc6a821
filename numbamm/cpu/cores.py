"""How many threads this process can keep busy."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The CPUs that the process may run on, or its cgroups' quota if that is less."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if sys.platform == "darwin":
        visible = _performance_cores() or visible
    # Rounded down: threads beyond the quota would get the whole process throttled.
    return max(1, min([visible or 1, *map(math.floor, _quotas(root))]))


def _performance_cores() -> int:
    """A task on one of Apple's efficiency cores would keep all the others waiting."""
    levels = [f"hw.perflevel{level}" for level in range(_sysctl_number("hw.nperflevels"))]
    fast = [level for level in levels if not _sysctl(f"{level}.name").startswith(b"Efficiency")]
    return sum(_sysctl_number(f"{level}.logicalcpu") for level in fast)


def _sysctl(name: str) -> bytes:
    """One of macOS's settings, or zeros if it has none of that name."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.pointer(ctypes.c_size_t(len(value)))
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, size, None, ctypes.c_size_t(0))
    return value.raw


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quota of each cgroup around this process, in cores."""
    for folder in _cgroup_folders(root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0 and period > 0:
                    yield quota / period


def _cgroup_folders(root: Path) -> set[Path]:
    mount = root / "sys/fs/cgroup"
    folders = {mount}
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                folders |= {mount / controllers / part for part in (group, *group.parents)}
    return folders
