"""The range of rewards that a baseline believes: that which two separate fits have reached.

One absurd reward would spoil a batch's advantages, and the values for many fits. A rare bonus looks
the same at first, so a reward is clipped and not left out, and counts in full once it recurs.
"""

from typing import NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..optimizers.context import State
from ..parallel.group import ALONE, Group, gather
from ..paths.path import Path

_OUTLIER = 100.0  # In widths of the believed range.
_MOST_TRIMMED = 10  # A size that more steps of the first batch have is no accident.
_RARE = 100.0  # In interquartile ranges of the batch.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


class Spread(NamedTuple):
    """Quantiles of a batch's rewards, with a number for each head."""

    least: Array
    low: Array  # This is the least but for a few, and `high` is likewise.
    quartile: Array
    median: Array
    upper_quartile: Array
    high: Array
    greatest: Array

    def stands_out(self, distance: Array) -> Array:
        """Whether rewards that differ by this much are far apart, beside most of the batch's."""
        return distance > _RARE * (self.upper_quartile - self.quartile)


def finite_rewards(paths: list[Path]) -> Array:
    """Give those that the paths have, as one column."""
    given = [path["rewards"] for path in paths if path.get("rewards") is not None]
    rewards = np.concatenate([[], *(checks.numeric("rewards", part) for part in given)], axis=None)
    return rewards[np.isfinite(rewards), None]


def spread_of(rewards: Array, group: Group) -> Spread:
    """Give the quantiles of finite rewards. The inner ones are medians over the ranks."""
    own = np.full((len(Spread._fields), rewards.shape[1]), np.nan)
    if rows := len(rewards):
        trimmed = min(1 + rows // 100, _MOST_TRIMMED, (rows - 1) // 2)
        places = [0, trimmed, rows // 4, rows // 2, -1 - rows // 4, -1 - trimmed, -1]
        own = np.sort(rewards, axis=0)[places]
    if group.size == 1:
        return Spread(*own)
    ranks = gather(group, own)
    filled = ~np.isnan(ranks[:, 0, 0])
    ranks = ranks[filled] if filled.any() else ranks
    spread = Spread(*np.median(ranks, axis=0))
    return spread._replace(least=ranks[:, 0].min(axis=0), greatest=ranks[:, -1].max(axis=0))


def initial_records(heads: int) -> State:
    """The records are the two least and the two greatest of the fits' extremes, in order."""
    return {"rewards.records": np.zeros((4, heads)), "rewards.fits": np.zeros(())}


def with_records(state: State, spread: Spread) -> State:
    """Add a fit's extremes. The first batch is judged by the bulk of its own rewards."""
    records = state["rewards.records"]
    if np.isnan(spread.least).any():  # There are no rewards.
        return state
    if state["rewards.fits"] == 0:
        lows = np.array([spread.least, spread.low])
        highs = np.array([spread.high, spread.greatest])
    else:
        lows = np.sort([*records[:2], spread.least], axis=0)[:2]
        highs = np.sort([*records[2:], spread.greatest], axis=0)[1:]
    return {
        **state,
        "rewards.records": np.concatenate([lows, highs]),
        "rewards.fits": np.asarray(state["rewards.fits"] + 1),
    }


def believed(state: State, rewards: Array) -> Array:
    """Give a new batch's rewards as they will be once a fit has seen them."""
    finite = rewards[np.isfinite(rewards).all(axis=1)]
    return clipped(with_records(state, spread_of(finite, ALONE)), rewards)


def width_between(low: Array, high: Array) -> Array:
    """Give the distance between two rewards, or 0 if only rounding parts them."""
    return np.where(high - low > _ROUNDING * np.abs(high), high - low, 0)


def clipped(state: State, rewards: Array) -> Array:
    """Clip the finite rewards. Equal ones are judged by their size, and zeros judge nothing."""
    _, low, high, _ = state["rewards.records"]
    width = width_between(low, high)
    unit = np.where(width > 0, width, np.abs(high))
    margin = np.where(unit > 0, _OUTLIER * unit, np.inf)
    return np.where(np.isfinite(rewards), np.clip(rewards, low - margin, high + margin), rewards)
