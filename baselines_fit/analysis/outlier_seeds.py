"""Finds a seed that went astray from the others of its group."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..checks import Array
from .run_log import RunLog
from .signs import stretches

_CLOCK = re.compile(r".*(time|fps|seconds|sps)(_elapsed|_s)?|time/.*|t", re.IGNORECASE)
_ASTRAY = 4.0  # A run is astray at this many times the distance between the other runs.


def outlier_seeds(runs: Sequence[RunLog]) -> Iterator[dict[str, Any]]:
    """Yield the runs that left the others and stayed away, while those others agree.

    Each comes with the key and the iteration that first show it.
    """
    # Rows that share a place, as the episodes of one step do, cannot be lined up.
    runs = [run for run in runs if len(run.frame) and (np.diff(run.count.values) > 0).all()]
    if len(runs) < 3:
        return
    iterations = reduce(np.union1d, (run.count.values for run in runs))
    logged = np.array([np.isin(iterations, run.count.values) for run in runs])
    departures: list[list[tuple[float, float, str]]] = [[] for _ in runs]
    for key in runs[0].series:
        if _CLOCK.fullmatch(key) or not all(key in run.series for run in runs):
            continue
        values = np.full(logged.shape, np.nan)
        values[logged] = np.concatenate([run.series[key] for run in runs])
        # A key that no run has in every row is one of those that are logged now and then.
        is_sparse = all(np.isnan(run.series[key]).any() for run in runs)
        for number, (others, centre, width) in enumerate(_without_each(values)):
            own = values[number]
            usable = logged[number] & (others >= 2)
            if is_sparse or _has_gaps(runs[number], key):
                usable &= ~np.isnan(own)
            if usable.any() and (onset := _onset(own[usable], centre[usable], width[usable])):
                row, size = onset
                # Of those that began at the same iteration, the largest is reported.
                departures[number].append((float(iterations[usable][row]), -size, key))

    for run, candidates in zip(runs, departures, strict=True):
        if candidates:
            start, _, key = min(candidates)
            seed = run.settings.get("seed")
            yield {"run": run.name, "seed": seed, "key": key, "iteration": start}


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


def _without_each(values: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Yield for each run how many others have a value at each iteration, their median and range.

    One sort serves them all, so the time is linear.
    """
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
        yield count, centre, width
