"""A run's values of one key along an axis, and several runs' values on one grid."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..checks import Array
from .run_log import RunLog

AXES = ("steps", "time", "iteration")


class Curve(NamedTuple):
    """Finite values at positions that rise."""

    positions: Array
    values: Array


def positions_of(run: RunLog, axis: str) -> Array | None:
    """Return where each row lies on one of `AXES`, or None if the log does not say."""
    if axis == "iteration":
        return run.count.values
    return run.steps if axis == "steps" else run.seconds


def curve_of(positions: Array, values: Array) -> Curve:
    """Leave out what is not finite, and average the values that share a position."""
    finite = np.isfinite(values)
    distinct, places, counts = np.unique(positions[finite], return_inverse=True, return_counts=True)
    return Curve(distinct, np.bincount(places, values[finite] / counts[places]))


def mean_between(curve: Curve, start: float, stop: float) -> float:
    """Return the mean over a span, in which each value stands for the way from the one before."""
    weights = np.diff(np.clip(np.append(0, curve.positions), start, stop))
    return float(curve.values @ (weights / weights.sum()))


def smoothed(curve: Curve, window: int, most_points: int) -> Curve:
    """Return a centred moving average, which is wide enough to be drawn with so many points."""
    import pandas as pd

    window = max(window, math.ceil(len(curve.values) / most_points))
    averages = pd.Series(curve.values).rolling(window, min_periods=1, center=True).mean()
    return Curve(curve.positions, averages.to_numpy())


def on_one_grid(curves: Sequence[Curve], most_points: int) -> tuple[Array, Array]:
    """Return positions, and a column of values for each curve, which is NaN beyond its ends."""
    grid = reduce(np.union1d, (curve.positions for curve in curves))
    if len(grid) > most_points:
        ends = [end for curve in curves for end in curve.positions[[0, -1]]]
        grid = np.union1d(np.linspace(grid[0], grid[-1], most_points), ends)
    columns = [np.interp(grid, *curve, left=np.nan, right=np.nan) for curve in curves]
    return grid, np.column_stack(columns)
