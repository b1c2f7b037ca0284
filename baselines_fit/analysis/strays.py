"""Finds a seed that went astray from the others of its group."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..checks import Array
from .comparison import RunGroup
from .diagnosis import stretches
from .run_log import RunLog

_CLOCK = re.compile(r".*(time|fps|seconds|sps)(_elapsed|_s)?|time/.*|t", re.IGNORECASE)
_ASTRAY = 4.0  # A run is astray at this many times the distance between the other runs.


class Stray(NamedTuple):
    """A run that left the others of its group, with the key and iteration that first show it."""

    run: RunLog
    key: str
    iteration: float


class _Departure(NamedTuple):
    iteration: float
    size: float
    key: str


class _Others(NamedTuple):
    """At each iteration: how many other runs have a value, and their median and their range."""

    number: Array
    centre: Array
    width: Array


def strays(group: RunGroup) -> list[Stray]:
    """Find the runs that left the others and stayed away, while those others agree."""
    runs = [run for run in group.runs if len(run.frame)]
    if len(runs) < 3:
        return []
    departures: list[list[_Departure]] = [[] for _ in runs]
    for key in runs[0].series:
        if _CLOCK.fullmatch(key) or not all(key in run.series for run in runs):
            continue
        iterations, values = _aligned(runs, key)
        for number, others in enumerate(_without_each(values)):
            usable = np.isin(iterations, runs[number].iterations) & (others.number >= 2)
            own = values[number]
            if _has_gaps(runs[number], key):
                usable &= ~np.isnan(own)
            if not usable.any():
                continue
            onset = _onset(own[usable], others.centre[usable], others.width[usable])
            if onset is not None:
                row, size = onset
                departures[number].append(_Departure(float(iterations[usable][row]), size, key))

    found = []
    for run, candidates in zip(runs, departures, strict=True):
        if candidates:
            # Of those that began at the same iteration, the largest is reported.
            first = min(candidates, key=lambda each: (each.iteration, -each.size, each.key))
            found.append(Stray(run, first.key, first.iteration))
    return found


def _has_gaps(run: RunLog, key: str) -> bool:
    """Say whether a NaN in this key means only that the row has no such figure."""
    # A row in which no episode ended has none of their statistics.
    return run.from_events or key == run.return_key or key.endswith(("Return", "Length"))


def _onset(own: Array, centre: Array, width: Array) -> tuple[int, float] | None:
    """Return the row at which a lasting departure began and its size, or None if there is none."""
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


def _aligned(runs: Sequence[RunLog], key: str) -> tuple[Array, Array]:
    """Return the iterations that any run has, and a row of values per run, with NaN in gaps."""
    iterations = reduce(np.union1d, (run.iterations for run in runs))
    values = np.full((len(runs), len(iterations)), np.nan)
    for row, run in zip(values, runs, strict=True):
        own_key = run.key(key)
        if own_key is not None:
            row[np.searchsorted(iterations, run.iterations)] = run.series[own_key]
    return iterations, values


def _without_each(values: Array) -> Iterator[_Others]:
    """Describe the others of each run in turn. One sort serves them all, so the time is linear."""
    values = np.where(np.isfinite(values), values, np.nan)
    order = np.argsort(values, axis=0)  # NaN goes last.
    ordered = np.take_along_axis(values, order, axis=0)
    counts = np.isfinite(values).sum(axis=0)
    columns = np.arange(values.shape[1])

    def of_others(place: Array, own_place: Array) -> Array:
        place = np.maximum(place, 0)
        return ordered[np.where(place < own_place, place, place + 1), columns]

    for own, own_place in zip(values, np.argsort(order, axis=0), strict=True):
        count = np.where(np.isnan(own), counts, counts - 1)
        centre = of_others((count - 1) // 2, own_place) / 2 + of_others(count // 2, own_place) / 2
        width = of_others(count - 1, own_place) - of_others(0 * count, own_place)
        yield _Others(count, centre, width)
