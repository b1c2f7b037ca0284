"""Several runs: grouped by the settings that differ, and checked for a seed that went astray."""

import json
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from ..tables.reader import match_name, name_key
from .diagnosis import VARIANCE_KEYS, stretches
from .reader import ITERATION_KEYS, RunLog

_RETURN_KEYS = ("AverageReturn", "AverageEpRet", "rollout/ep_rew_mean", "r")
# These settings tell one run from another, but do not make it another experiment.
_RUN_IDENTITY = re.compile(
    r"(.*[._])?seed|(exp_|run_)?name|run|out|checksum|t_start|(log|output)_dir|logger.*",
    re.IGNORECASE,
)
_CLOCK = re.compile(r".*(time|fps|seconds)(_elapsed)?|t", re.IGNORECASE)
_ASTRAY = 4.0  # A run is astray at this many times the distance between the other runs.


class RunGroup(NamedTuple):
    """Runs that agree in the settings by which they were grouped."""

    label: str
    settings: dict[str, Any]
    runs: list[RunLog]


class Stray(NamedTuple):
    """A run that left the others of its group, with the key and iteration that first show it."""

    run: RunLog
    key: str
    iteration: float


class _Departure(NamedTuple):
    iteration: float
    size: float
    key: str


def grouped(runs: Sequence[RunLog], by: Sequence[str] = ()) -> list[RunGroup]:
    """Group the runs by the settings named in ``by``, or else by all that differ among them."""
    names = _grouping_settings(runs, by)
    groups: dict[str, RunGroup] = {}
    for run in runs:
        available = {"run": run.name} | run.settings
        settings = {name: available.get(name) for name in names}
        parts = [f"{name}={value}" for name, value in settings.items() if value is not None]
        if parts:
            label = ", ".join(parts)
        elif len(runs) == 1:
            label = run.name
        else:
            label = "the others" if names else "all runs"
        group = groups.setdefault(json.dumps(settings), RunGroup(label, settings, []))
        group.runs.append(run)
    return list(groups.values())


def _grouping_settings(runs: Sequence[RunLog], by: Sequence[str]) -> list[str]:
    known = list(dict.fromkeys(name for run in runs for name in run.settings))
    if not by:
        return [
            name for name in known if _differs(runs, name) and not _RUN_IDENTITY.fullmatch(name)
        ]
    names = []
    for wanted in by:
        name = match_name(wanted, [*known, "run"])
        if name is None:
            raise ValueError(
                f"--group-by must be run or one of the settings {known}, got {wanted!r}"
            )
        names.append(name)
    return names


def _differs(runs: Sequence[RunLog], setting: str) -> bool:
    return len({json.dumps(run.settings.get(setting)) for run in runs}) > 1


def headline_keys(runs: Sequence[RunLog]) -> list[str]:
    """Choose the return and the explained variance, or else the losses, or else the first keys."""
    keys = _logged_keys(runs, _RETURN_KEYS, VARIANCE_KEYS)
    if not keys:
        keys = _logged_keys(runs, ["LossAfter"], ["ValidationLoss"])
    if keys:
        return keys
    keys = [key for run in runs for key in run.series if key != run.key(*ITERATION_KEYS)]
    if not keys:
        keys = [key for run in runs for key in run.series]
    return list(dict.fromkeys(keys))[:4]


def _logged_keys(runs: Sequence[RunLog], *figures: Sequence[str]) -> list[str]:
    """Return the runs' keys for these figures, each of which is a list of its possible names."""
    keys = {}
    for names in figures:
        for run in runs:
            key = run.key(*names)
            if key:
                keys[name_key(key)] = key  # Two spellings of one name count once.
    return list(keys.values())


def aligned(runs: Sequence[RunLog], key: str) -> tuple[Array, Array]:
    """Return the iterations that any run has, and a row of values per run, with NaN in gaps."""
    iterations = reduce(np.union1d, (run.iterations for run in runs))
    values = np.full((len(runs), len(iterations)), np.nan)
    for row, run in zip(values, runs, strict=True):
        own_key = run.key(key)
        if own_key is not None:
            row[np.searchsorted(iterations, run.iterations)] = run.series[own_key]
    return iterations, values


def strays(group: RunGroup) -> list[Stray]:
    """Find the runs that left the others and stayed away, while those others agree."""
    runs = [run for run in group.runs if len(run.frame)]
    if len(runs) < 3:
        return []
    departures: list[list[_Departure]] = [[] for _ in runs]
    for key in runs[0].series:
        if _CLOCK.fullmatch(key) or not all(key in run.series for run in runs):
            continue
        iterations, values = aligned(runs, key)
        for number, run in enumerate(runs):
            others = np.delete(values, number, axis=0)
            usable = np.isin(iterations, run.iterations) & (np.isfinite(others).sum(axis=0) >= 2)
            onset = _onset(values[number, usable], others[:, usable]) if usable.any() else None
            if onset is not None:
                row, size = onset
                departures[number].append(_Departure(float(iterations[usable][row]), size, key))

    found = []
    for run, own in zip(runs, departures, strict=True):
        if own:
            # Of those that began at the same iteration, the largest is reported.
            first = min(own, key=lambda each: (each.iteration, -each.size, each.key))
            found.append(Stray(run, first.key, first.iteration))
    return found


def _onset(own: Array, others: Array) -> tuple[int, float] | None:
    """Return the row at which a lasting departure began and its size, or None if there is none."""
    others = np.where(np.isfinite(others), others, np.nan)
    centre = np.nanmedian(others, axis=0)
    width = np.nanmax(others, axis=0) - np.nanmin(others, axis=0)
    noise = np.maximum(width, np.mean(width))
    # Runs that are nearly alike would make any difference look large; it must also matter.
    least_noise = 0.05 * max(np.ptp(centre), np.median(np.abs(centre)))
    distance = np.where(np.isfinite(own), np.abs(own - centre), np.inf)
    far = distance > _ASTRAY * np.maximum(noise, least_noise)
    away = stretches(far, max(3, len(own) // 10))
    if not away.any():
        return None
    first_away = int(away.argmax())
    size = float(distance[first_away] / max(noise[first_away], least_noise, 1e-300))
    # The departure began earlier, where the run first stood out from the noise.
    start = first_away
    while start > 0 and distance[start - 1] > 1.5 * noise[start - 1]:
        start -= 1
    return start, size
