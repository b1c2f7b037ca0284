"""Warns of a step whose reward or observation lies far from all others."""

from collections.abc import Callable

import numpy as np

from ..checks import Array
from ..errors import warn
from ..optimizers.context import State
from .rewards import OUTLIER, clipped

_FAR = 1000.0  # In stds.
_LEAST_FAR = 1e4  # In the input's own units, since a seldom contact force may be many more stds.

Place = Callable[[int], str]  # It says where the caller has a row.


def warn_of_rewards(name: str, state: State, rewards: Array, place: Place) -> None:
    """``state`` has seen the rewards."""
    outliers = np.argwhere(clipped(state, rewards) != rewards)
    if len(outliers):
        row, head = outliers[0]
        warn(
            f"{name}: the reward {rewards[row, head]:.6g} {_where(state, place, row)} is over "
            f"{OUTLIER:.0f} times the size of the others. The values do without it until another "
            "episode has one like it"
        )


def warn_of_observations(name: str, state: State, observations: Array, place: Place) -> None:
    """``state`` has seen the observations, or is gathering them."""
    if len(observations) == 0 or state["x_count"] == 0:
        return
    extremes = np.array([observations.min(axis=0), observations.max(axis=0)])
    distances = np.abs(extremes - state["x_mean"])
    far = np.argwhere(distances > np.maximum(_FAR * state["x_std"], _LEAST_FAR))
    if len(far):
        side, column = far[0]
        row = np.argmax(observations[:, column] == extremes[side, column])
        stds = distances[side, column] / state["x_std"][0, column]
        warn(
            f"{name}: input {column} of the observation {_where(state, place, row)} is "
            f"{extremes[side, column]:.6g}, which is {stds:.3g} stds from its mean. It is clipped "
            f"to {state['x_clip']:.0f}"
        )


def _where(state: State, place: Place, row: np.intp) -> str:
    return f"{place(int(row))} ({state['rewards.counts'][0].sum():,.0f} steps so far)"
