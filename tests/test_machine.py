"""Free memory, under made-up control groups."""

from types import SimpleNamespace

import pytest

from drafttree.backends import machine

V2 = "0::/pod/app"
V1 = "4:memory:/pod/app"
UNLIMITED = 2**63 - 4096  # As version 1 spells it.

CASES = {
    "cached files are free": (V2, {"memory.max": 1000}, {"anon": 100, "file": 800, "inactive_file": 800}, 900),
    "shmem": (V2, {"memory.max": 1000}, {"anon": 100, "file": 500, "shmem": 300}, 600),
    "high alone": (V2, {"memory.max": "max", "memory.high": 700}, {"anon": 100}, 600),
    "high under max": (V2, {"memory.max": 1000, "memory.high": 700}, {"anon": 100}, 600),
    "max under high": (V2, {"memory.max": 500, "memory.high": 700}, {"anon": 100}, 400),
    "past high": (V2, {"memory.high": 700}, {"anon": 800}, 0),
    "no limit": (V2, {"memory.max": "max", "memory.high": "max"}, {"anon": 100}, 5000),
    "locked files": (V2, {"memory.max": 1000}, {"anon": 100, "active_anon": 100, "unevictable": 200}, 700),
    "locked anon counts once": (V2, {"memory.max": 1000}, {"anon": 300, "active_anon": 100, "unevictable": 200}, 700),
    "kernel": (V2, {"memory.max": 1000}, {"kernel": 300, "slab_reclaimable": 200, "pagetables": 50, "sock": 10}, 890),
    "older kernel": (V2, {"memory.max": 1000}, {"slab_unreclaimable": 30, "pagetables": 50, "kernel_stack": 20}, 900),
    "v1 shmem": (V1, {"memory.limit_in_bytes": 1000}, {"rss": 1, "total_rss": 100, "total_shmem": 300}, 600),
    "v1 locked files": (V1, {"memory.limit_in_bytes": 1000}, {"unevictable": 1, "total_unevictable": 200}, 800),
    "v1 hidden parent": (V1, {"memory.limit_in_bytes": UNLIMITED}, {"hierarchical_memory_limit": 700}, 700),
}


@pytest.mark.parametrize("group", ["pod/app", "pod"])
@pytest.mark.parametrize(("membership", "limits", "stat", "free"), CASES.values(), ids=CASES)
def test_free_memory_is_the_limit_less_what_cannot_be_reclaimed(
    tmp_path, monkeypatch, group, membership, limits, stat, free
):
    folder = (tmp_path / "memory" if membership == V1 else tmp_path) / group
    folder.mkdir(parents=True)
    for name, limit in limits.items():
        (folder / name).write_text(f"{limit}\n")
    (folder / "memory.stat").write_text("".join(f"{name} {value}\n" for name, value in stat.items()))
    read = machine._read
    monkeypatch.setattr(machine, "_read", lambda path: membership if str(path) == "/proc/self/cgroup" else read(path))
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    assert machine.free_memory_bytes() == free
