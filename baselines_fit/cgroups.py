"""The limits that a container or a cluster's job sets through Linux's control groups.

A limit on any group above the process's own counts too. Slurm sets it on the job, and runs the
process some levels below. The libraries that read these files look at one level only.
"""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_PROCESS = Path("/proc/self")


@cache
def cores() -> float:
    """Return the cores whose time the process may have, or infinity."""
    quotas = [math.inf]
    for folder in _folders("cpu"):
        quota = _numbers(folder / "cpu.max")  # Version 1 has a file for each of the two numbers.
        quota += _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        if len(quota) == 2:
            quotas.append(quota[0] / quota[1])
    return min(quotas)


def memory() -> float:
    """Return the bytes that the process may use, or infinity."""
    names = ("memory.max", "memory.limit_in_bytes")
    files = [folder / name for folder in _folders("memory") for name in names]
    return min((limit for file in files for limit in _numbers(file)), default=math.inf)


def _folders(controller: str) -> Iterator[Path]:
    """Yield the folders of the process's group and of those above it, under both versions."""
    groups = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for fields in map(str.split, _text(_PROCESS / "mountinfo").splitlines()):
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container may mount only its own part of the tree.
            own = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else Path()
            yield from (mount / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    """No limit is written as "max" or as -1."""
    return [int(word) for word in _text(file).split() if word.isdecimal()]


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
