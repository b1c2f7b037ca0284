"""Keeps the step number from leading a baseline astray.

A time limit makes the returns of whole episodes depend on the step number. A return that is
bootstrapped past the end of its path does not depend on it. A model that is nevertheless given
the step number is asked for the one after its last, learns its own answer, and diverges.
"""

import math

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch
from ..data.path import Path, is_terminated
from ..parallel.group import Group, gather

UNLIMITED = (-(2.0**53), 2.0**53)


def is_bootstrapped(path: Path) -> bool:
    """Whether the path's last return holds a value as well as its last reward.

    The returns of a whole episode may have been rescaled, so a difference counts only in a path
    that was cut, or that `add_advantages` has written values to.
    """
    if not (path.get("cut", False) or "values" in path) or is_terminated(path, "a path"):
        return False
    returns = checks.numeric("returns", path["returns"]).ravel()
    if len(returns) == 0 or path.get("rewards") is None:
        return False
    if path.get("cut", False) and "values" in path:
        return True  # Its last value may have been 0, but the step number must not explain that.
    last_return = float(returns[-1])
    last_reward = float(checks.numeric("rewards", path["rewards"])[-1:].sum())
    # The tolerance allows for returns that were rounded to a narrower dtype.
    return math.isfinite(last_return) and not math.isclose(last_return, last_reward, rel_tol=1e-3)


def step_range(rows: Batch, group: Group) -> Array:
    """The least and the greatest step number among the group's rows."""
    steps = rows.columns["xs"][rows.numbers(), -1].astype(np.float64)
    extremes = gather(group, [steps.min(initial=UNLIMITED[1]), steps.max(initial=UNLIMITED[0])])
    return np.array([extremes[:, 0].min(), extremes[:, 1].max()])


def with_steps_within(xs: Array, limits: Array) -> Array:
    """The rows, with their finite step numbers clipped to the limits."""
    steps = xs[:, -1]
    least, greatest = limits
    outside = np.isfinite(steps) & ((steps < least) | (steps > greatest))
    if not outside.any():
        return xs
    held = xs.copy()
    held[outside, -1] = np.clip(steps[outside], least, greatest)
    return held
