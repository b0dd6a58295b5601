"""The cores and the memory of the machine, and of the container, that this process runs in."""

import math
import os
import re
import resource
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cache
from pathlib import Path

from engine.errors import InputError

# The files that give a control group's CPU quota and its period, in version 2 and in version 1.
CPU_QUOTAS = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
# The limit, the usage, and the statistics that count the page cache, which is given up on demand.
CGROUP_V2 = ("memory.max", "memory.current", r"(?:in)?active_file")
CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", r"total_(?:in)?active_file")


_neighbours: list[set[int]] = []  # the cores of each of the run's other ranks on this machine


def cores() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_with(neighbours: Iterable[set[int]]) -> None:
    """Divide the cores and the memory between this process and other ranks on the machine."""
    _neighbours[:] = neighbours
    worker_count.cache_clear()


@cache
def worker_count() -> int:
    """Return ENTRENAR_THREADS, or else this process's share of the cores that it may use."""
    if chosen := os.environ.get("ENTRENAR_THREADS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise InputError(f"ENTRENAR_THREADS must be a positive whole number, not '{chosen}'")
        return int(chosen)
    share = math.floor(sum(Fraction(1, 1 + sum(x in y for y in _neighbours)) for x in cores()))
    quotas = (math.ceil(quota) // (1 + len(_neighbours)) for quota in cpu_quotas())
    return max(min([share, *quotas]), 1)


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """Yield the number of cores' time that each of this process's control groups is limited to."""
    for folder, is_v1 in _control_groups(root, "cpu"):
        match " ".join(_text(folder / name) for name in CPU_QUOTAS[is_v1]).split():
            case [quota, period] if quota.isdecimal():  # no limit is "max" or -1
                yield int(quota) / int(period)


def peak_bytes() -> int:
    # On Linux, getrusage would report the parent's peak if that was higher when it started us.
    if found := re.search(r"VmHWM:\s*(\d+)", _text(Path("/proc/self/status"))):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts bytes


def available_bytes(root: Path = Path("/")) -> int:
    """Return the memory that this process could hold, without swapping or being killed."""
    import psutil

    free = min([psutil.virtual_memory().available, *_room_in_control_groups(root)])
    free //= 1 + len(_neighbours)
    own = psutil.Process().memory_info()
    return free + own.rss - int(getattr(own, "shared", 0))  # mapped files count as free already


def _room_in_control_groups(root: Path) -> Iterator[int]:
    for folder, is_v1 in _control_groups(root, "memory"):
        limit, usage, reclaimable = CGROUP_V1 if is_v1 else CGROUP_V2
        most, used = _text(folder / limit).strip(), _text(folder / usage).strip()
        if most.isdecimal() and used.isdecimal():
            cached = re.findall(rf"(?m)^{reclaimable} (\d+)", _text(folder / "memory.stat"))
            yield int(most) - int(used) + sum(map(int, cached))


def _control_groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the folder of each control group that may limit a resource, and if it is version 1."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # A limit may be set on any ancestor. In a container, only the top one may be visible.
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            for ancestor in (Path(group), *Path(group).parents):
                yield mount / ancestor.relative_to("/"), bool(controllers)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
