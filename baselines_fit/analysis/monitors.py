"""Joins the monitor files that Stable-Baselines3 writes for the environments of one run."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from .run_log import RunLog

_OF_ONE_ENVIRONMENT = re.compile(r"\d+\.monitor\.csv")


def with_monitors_joined(runs: Sequence[RunLog]) -> list[RunLog]:
    """Return the runs, with each folder's numbered monitor files as one. They are not seeds."""
    parts: dict[Path, list[RunLog]] = {}
    for run in runs:
        is_part = _OF_ONE_ENVIRONMENT.fullmatch(run.file.name) and "t" in run.frame
        parts.setdefault(run.file.parent if is_part else run.file, []).append(run)
    return [own[0] if len(own) == 1 else _joined(own) for own in parts.values()]


def _joined(parts: list[RunLog]) -> RunLog:
    import pandas as pd

    # The environments start together, so their clocks agree closely enough to order the episodes.
    frames = [part.frame for part in parts if len(part.frame)] or [parts[0].frame]
    frame = pd.concat(frames)
    order = pd.to_numeric(frame["t"], errors="coerce").to_numpy().argsort(kind="stable")
    first = parts[0]
    name = PurePosixPath(first.name).parent.as_posix()
    if name == ".":
        name = first.file.absolute().parent.name
    return replace(first, name=name, frame=frame.iloc[order].reset_index(drop=True))
