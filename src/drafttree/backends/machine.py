"""What this process may use of the machine."""

import math
import os
import platform
import sys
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
            own = Path(name.lstrip("/"))
            folders += [(CGROUP / controller if controllers else CGROUP) / part for part in (own, *own.parents)]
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


def free_memory_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    for folder in _cgroups("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            usage = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            free = min(free, int(limit) - int(usage.get("anon", usage.get("total_rss", 0))))
    return free


def processor_name() -> str:
    pairs = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).partition("\n\n")[0].splitlines())
    info = {key.strip(): value.strip() for key, _, value in pairs}
    if "model name" not in info:
        return platform.processor() or platform.machine()
    return info["model name"] + (
        f" (family {info['cpu family']}, model {info['model']})" if "cpu family" in info else ""
    )
