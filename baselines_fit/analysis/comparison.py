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
_OWN_TO_A_RUN = re.compile(
    r"(.*[._])?seed|(exp_|run_)?name|run|out|checksum|t_start|(log|output)_dir|logger.*",
    re.IGNORECASE,
)
_CLOCK = re.compile(r".*(time|fps|seconds)(_elapsed)?|t", re.IGNORECASE)
_ASTRAY = 4.0  # In units of how far the other runs are from each other.


class RunGroup(NamedTuple):
    label: str
    settings: dict[str, Any]
    runs: list[RunLog]


class Stray(NamedTuple):
    run: RunLog
    key: str
    iteration: float


def grouped(runs: Sequence[RunLog], by: Sequence[str] = ()) -> list[RunGroup]:
    known = list(dict.fromkeys(name for run in runs for name in run.settings))
    names = []
    for wanted in by:
        if (name := match_name(wanted, [*known, "run"])) is None:
            raise ValueError(
                f"--group-by must be run or one of the settings {known}, got {wanted!r}"
            )
        names.append(name)
    differing = (n for n in known if len({json.dumps(run.settings.get(n)) for run in runs}) > 1)
    names = names or [name for name in differing if not _OWN_TO_A_RUN.fullmatch(name)]
    groups: dict[str, RunGroup] = {}
    for run in runs:
        settings = {name: ({"run": run.name} | run.settings).get(name) for name in names}
        label = ", ".join(
            f"{name}={value}" for name, value in settings.items() if value is not None
        )
        label = label or (run.name if len(runs) == 1 else "the others" if names else "all runs")
        groups.setdefault(json.dumps(settings), RunGroup(label, settings, [])).runs.append(run)
    return list(groups.values())


def headline_keys(runs: Sequence[RunLog]) -> list[str]:
    """The return and the explained variance, or else the losses, or else the first few keys."""
    for kinds in ((_RETURN_KEYS, VARIANCE_KEYS), (("LossAfter",), ("ValidationLoss",))):
        found = (run.key(*names) for names in kinds for run in runs)
        if keys := list({name_key(key): key for key in found if key}.values()):
            return keys
    keys = [key for run in runs for key in run.series if key != run.key(*ITERATION_KEYS)]
    return list(dict.fromkeys(keys or [key for run in runs for key in run.series]))[:4]


def aligned(runs: Sequence[RunLog], key: str) -> tuple[Array, Array]:
    """The iterations that any run has, and a row of values per run, NaN where it has none."""
    iterations = reduce(np.union1d, (run.iterations for run in runs))
    values = np.full((len(runs), len(iterations)), np.nan)
    for row, run in zip(values, runs, strict=True):
        if (own := run.key(key)) is not None:
            row[np.searchsorted(iterations, run.iterations)] = run.series[own]
    return iterations, values


def strays(group: RunGroup) -> list[Stray]:
    """Runs that left the others, which agree, and stayed away; each with its first such key."""
    runs = [run for run in group.runs if len(run.frame)]
    found: dict[int, tuple[float, float, str]] = {}
    keys = (
        [key for key in runs[0].series if all(key in run.series for run in runs)]
        if len(runs) > 2
        else []
    )
    for key in (key for key in keys if not _CLOCK.fullmatch(key)):
        iterations, values = aligned(runs, key)
        for number, run in enumerate(runs):
            others = np.delete(values, number, axis=0)
            usable = np.isin(iterations, run.iterations) & (np.isfinite(others).sum(axis=0) >= 2)
            if usable.any() and (onset := _onset(values[number, usable], others[:, usable])):
                candidate = (iterations[usable][onset[0]], -onset[1], key)
                found[number] = min(found.get(number, candidate), candidate)
    return [Stray(runs[number], key, float(at)) for number, (at, _, key) in sorted(found.items())]


def _onset(own: Array, others: Array) -> tuple[int, float] | None:
    """Where a lasting departure began, and its size."""
    others = np.where(np.isfinite(others), others, np.nan)
    centre = np.nanmedian(others, axis=0)
    width = np.nanmax(others, axis=0) - np.nanmin(others, axis=0)
    noise = np.maximum(width, np.mean(width))
    # Runs that are nearly alike would make any difference look large; it must also matter.
    matters = 0.05 * max(np.ptp(centre), np.median(np.abs(centre)))
    distance = np.where(np.isfinite(own), np.abs(own - centre), np.inf)
    away = stretches(distance > _ASTRAY * np.maximum(noise, matters), max(3, len(own) // 10))
    if not away.any():
        return None
    start = first = int(away.argmax())
    while start and distance[start - 1] > 1.5 * noise[start - 1]:
        start -= 1
    return start, float(distance[first] / max(noise[first], matters, 1e-300))
