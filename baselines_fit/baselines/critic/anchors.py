"""Holds the values of the states in which rare rewards came, until such a reward comes again.

A network forgets a state that it does not see. Replaying the reward would overstate how often it
comes, so an anchor's target is only the value that it already has.
"""

from dataclasses import replace

import numpy as np

from ...fitting.learner import State
from ...parallel.group import ALONE
from ..rewards import spread_of, width_between
from .batches import on_policy
from .memory import ANCHORS
from .transitions import Transitions, joined

_MOST_ANCHORS = 4
_ROWS_PER_COPY = 256  # Among many steps, an anchor would seldom be drawn.
_RECENT_SHARE = 0.25  # Of the steps. A rare reward among these is still being learned.


def with_anchors(steps: Transitions, state: State) -> tuple[Transitions, State]:
    """Return the steps to fit, and the state's entry for the anchors if that changes."""
    spread = spread_of(steps.rewards, ALONE)
    low, high = np.minimum(steps.rewards, spread.median), np.maximum(steps.rewards, spread.median)
    is_rare = np.asarray(spread.stands_out(width_between(low, high)).any(axis=1))
    anchors = state.get(ANCHORS, steps.observations[:0])
    is_recent = steps.new | (np.arange(len(steps)) >= (1 - _RECENT_SHARE) * len(steps))
    if is_rare[is_recent].any():  # The steps themselves say what those states are worth.
        latest = np.concatenate([anchors, steps.observations[is_rare & steps.new][-_MOST_ANCHORS:]])
        return steps, {ANCHORS: latest[-_MOST_ANCHORS:]} if len(latest) else {}
    if len(anchors) == 0:
        return steps, {}

    anchors = anchors.repeat(max(1, len(steps) // _ROWS_PER_COPY), axis=0)
    # A step with a ratio of 0 has no advantage, so its target is its value.
    ends = np.ones(len(anchors), bool)
    rewards = np.zeros((len(anchors), steps.rewards.shape[1]))
    held = on_policy(anchors, anchors, rewards, ends, ends)
    held = replace(held, ratios=np.zeros(len(anchors)), new=~ends)
    return joined([held, steps]), {}
