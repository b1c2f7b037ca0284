"""Joins the monitor files that Stable-Baselines3 writes for the environments of one run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from .comparison import environments_of
from .run_log import RunLog


def with_monitors_joined(runs: Sequence[RunLog]) -> list[RunLog]:
    """Return the runs, with each folder's monitor files of one task as one. They are not seeds."""
    parts: dict[Any, list[RunLog]] = {}
    environments = environments_of(runs)
    for run in runs:
        is_monitor = run.file.name.endswith("monitor.csv") or "t_start" in run.settings
        task = run.file.absolute().parent, environments[run]
        parts.setdefault(task if is_monitor and "t" in run.frame else run, []).append(run)
    return [own[0] if len(own) == 1 else _joined(own) for own in parts.values()]


def _joined(parts: list[RunLog]) -> RunLog:
    """Each file's clock ``t`` counts from its own ``t_start``, and then from the earliest."""
    import pandas as pd

    starts = pd.to_numeric(pd.Series([p.settings.get("t_start") for p in parts]), errors="coerce")
    delays = (starts - starts.min()).fillna(0)
    frames = [
        part.frame.assign(t=pd.to_numeric(part.frame["t"], errors="coerce") + delay)
        for part, delay in zip(parts, delays, strict=True)
        if len(part.frame)
    ]
    frame = pd.concat(frames or [parts[0].frame]).sort_values("t", kind="stable")
    first = parts[delays.argmin()]
    name = PurePosixPath(first.name).parent.as_posix()
    if name == ".":
        name = first.file.absolute().parent.name
    files = tuple(part.file for part in parts)
    return replace(first, name=name, frame=frame.reset_index(drop=True), joined_files=files)
