"""Holds the values of the states in which rare rewards came, until such a reward comes again.

A network forgets a state that it does not see. Replaying the reward would overstate how often it
comes, so an anchor's target is only the value that it already has.
"""

import numpy as np

from ...batch import Batch, joined
from ...checks import Array
from ...parallel.group import ALONE
from ..rewards import spread_of, width_between
from .transitions import transitions

_MOST_ANCHORS = 4
_ROWS_PER_COPY = 256  # Among many steps, an anchor would seldom be drawn.
_RECENT_SHARE = 0.25  # Of the steps. A rare reward among these is still being learned.


def with_anchors(steps: Batch, anchors: Array | None) -> tuple[Batch, Array | None]:
    """Return the steps to fit, and the anchors to keep after that fit."""
    rewards, observations, new = steps["rewards"], steps["observations"], steps["new"]
    spread = spread_of(rewards, ALONE)
    low, high = np.minimum(rewards, spread.median), np.maximum(rewards, spread.median)
    is_rare = np.asarray(spread.stands_out(width_between(low, high)).any(axis=1))
    is_recent = new | (np.arange(len(steps)) >= (1 - _RECENT_SHARE) * len(steps))
    if is_rare[is_recent].any():  # The steps themselves say what those states are worth.
        latest = observations[is_rare & new][-_MOST_ANCHORS:]
        if anchors is not None:
            latest = np.concatenate([anchors, latest])[-_MOST_ANCHORS:]
        return steps, latest if len(latest) else None
    if anchors is None:
        return steps, None
    copies = anchors.repeat(max(1, len(steps) // _ROWS_PER_COPY), axis=0)
    ends = np.ones(len(copies), bool)
    # A step with a ratio of 0 has no advantage, so its target is its value.
    held = {"ratios": np.zeros(len(copies)), "new": ~ends}
    no_rewards = np.zeros((len(copies), rewards.shape[1]))
    return joined([transitions(copies, copies, no_rewards, ends, ends, held), steps]), anchors
