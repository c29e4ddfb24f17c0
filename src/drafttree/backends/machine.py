"""What this process may use of the machine."""

import math
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
CPUS = Path("/sys/devices/system/cpu")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(controller: str) -> list[Path]:
    """The process's control groups, of either version, with their ancestors: any of them may hold the limit."""
    folders = [CGROUP, CGROUP / controller]
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            folders += [(CGROUP / controller if controllers else CGROUP) / part for part in (group, *group.parents)]
    return folders


def usable_cores() -> int:
    """Physical cores, within the process's affinity and CPU quota. A hyperthread twin adds no arithmetic."""
    if sys.platform == "linux":
        twins = {cpu: _read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in os.sched_getaffinity(0)}
        cores = len({siblings or cpu for cpu, siblings in twins.items()})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for folder in _cgroups("cpu"):
        limit = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if all(part.isdigit() for part in limit):
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return max(1, cores)


def _held_bytes(stat: Mapping[str, int]) -> int:
    """The memory of a control group that the kernel cannot reclaim without swap. Cached files can be read again."""

    def total(*names: str) -> int:
        return sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in names)  # Version 1's include descendants.

    # Two counts of the same pages. Only the second has locked files, and a locked page may be `anon` too.
    by_kind = total("anon", "rss", "shmem")
    by_list = total("active_anon", "inactive_anon", "unevictable")
    if "kernel" in stat:  # Since Linux 5.18.
        kernel = total("kernel") - total("slab_reclaimable")
    else:
        kernel = total("kernel_stack", "pagetables", "percpu", "slab_unreclaimable")
    return max(by_kind, by_list) + kernel + total("sock", "hugetlb")


def free_memory_bytes() -> int:
    """What the machine has free, within the limits of the process's control groups.

    `memory.high` counts as a limit: past it, the kernel slows the process to a crawl.
    """
    free = int(psutil.virtual_memory().available)
    for folder in _cgroups("memory"):
        stat = {name: int(value) for name, value in map(str.split, _read(folder / "memory.stat").splitlines())}
        settings = [_read(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        limits = [int(setting) for setting in settings if setting.isdigit()]
        if "hierarchical_memory_limit" in stat:  # Version 1: that of ancestors too, which a container cannot see.
            limits.append(stat["hierarchical_memory_limit"])
        if limits:
            free = min(free, min(limits) - _held_bytes(stat))
    return max(0, free)


def processor_name() -> str:
    pairs = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).partition("\n\n")[0].splitlines())
    info = {key.strip(): value.strip() for key, _, value in pairs}
    if "model name" not in info:
        return platform.processor() or platform.machine()
    return info["model name"] + (
        f" (family {info['cpu family']}, model {info['model']})" if "cpu family" in info else ""
    )
