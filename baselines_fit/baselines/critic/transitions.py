"""A critic's batch: steps of experience laid end to end.

A step is followed by its successor, unless it ``ends`` its path. The columns are these.

- ``observations`` and ``next_observations`` are flat, and ``rewards`` has a column for each head.
- ``terminated`` says that nothing follows a step, and ``valid`` that it takes part.
- ``new`` says that no fit has seen it.
- ``ratios`` is min(1, the action's probability now / its probability when it was sampled).
- Those that begin with `SAMPLING` let the policy give that probability again.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...batch import Batch, rounding_of
from ...checks import Array
from ...optimizers.context import State
from ...parallel.group import Group
from ...paths.returns import discounted, generalized_advantages
from ..outliers import Place, warn_of_observations, warn_of_rewards
from ..rewards import with_rewards_seen
from .carry import Carry

SAMPLING = "sampling."


class Given(NamedTuple):
    """One call's steps, including those that are not valid or not finite."""

    steps: Batch
    place: Place
    times: Array  # These tell the rows' episodes apart, as `Episodes` gives them.
    carry: Carry
    # These are nested as the caller has them, with a column's name in the place of each array.
    # Observations in a box follow from the flat ones, so for them this is an array with no rows.
    observations: Any = None
    actions: Any = None


def transitions(
    observations: Array,
    next_observations: Array,
    rewards: Array,
    terminated: Array,
    ends: Array,
    more: Mapping[str, Array] = {},
) -> Batch:
    """Return steps that are valid, new and on the policy, unless ``more`` columns say otherwise.

    It writes to ``next_observations``, since a copy may have a hundred megabytes.
    """
    following = next_observations.astype(
        np.result_type(observations, next_observations), copy=False
    )
    # Nothing follows a termination, so whatever the simulator gave there must not matter.
    following[terminated] = observations[terminated]
    columns = {
        "observations": observations,
        "next_observations": following,
        "rewards": rewards.astype(np.float64),
        "terminated": terminated,
        "ends": ends,
        "valid": np.ones(len(rewards), bool),
        "new": np.ones(len(rewards), bool),
        "ratios": np.ones(len(rewards)),
    }
    return Batch(columns | dict(more), rounding=rounding_of(observations.dtype))


def no_transitions(width: int, heads: int) -> Batch:
    observations, flags = np.zeros((0, width)), np.zeros(0, bool)
    return transitions(observations, observations, np.zeros((0, heads)), flags, flags)


def screened(given: Given, propagates: bool) -> tuple[Array, Array]:
    """Return the rows whose advantages a non-finite number reaches, and the other valid ones.

    It reaches earlier steps if it ``propagates``, as it does unless γλ = 0.
    """
    steps = given.steps
    spoiled = non_finite = steps["valid"] & ~steps.finite()
    if propagates and non_finite.any():
        spoiled = discounted(non_finite, 1.0, steps["ends"] | ~steps["valid"]) > 0

    def locate(row: int) -> str:
        origin = row + int(non_finite[row:].argmax())
        name, value = next(
            (name.removeprefix(SAMPLING), value)
            for name, column in steps.columns.items()
            for value in np.ravel(column[origin])
            if not np.isfinite(value)
        )
        return f"{name} has {value} {given.place(origin)}"

    steps.locate = locate
    return np.flatnonzero(spoiled), np.flatnonzero(steps["valid"] & ~spoiled)


def only(steps: Batch, rows: Array) -> Batch:
    """Return these steps. One whose successor is left out now ends its path."""
    if len(rows) == len(steps):
        return steps
    ends = steps["ends"][rows] | (np.diff(rows, append=-1) != 1)
    return steps.select(rows).with_columns(ends=ends)


def with_steps_seen(state: State, given: Given, rows: Array, group: Group) -> State:
    """Count the rewards of a call's good rows."""
    return with_rewards_seen(state, given.steps["rewards"][rows], given.times[rows], group)


def warn_of_outliers(name: str, state: State, given: Given, rows: Array) -> None:
    steps = given.steps if len(rows) == len(given.steps) else given.steps.select(rows)
    warn_of_rewards(name, state, steps["rewards"], lambda row: given.place(rows[row]))
    warn_of_observations(name, state, steps["observations"], lambda row: given.place(rows[row]))


def other_observations(steps: Batch) -> tuple[Array, Array]:
    """Return the next observations that no row has, and the place of each row's next one.

    Places count the rows' own observations, and then those others.

    Most steps lead to the following row, so this halves the work of computing values.
    """
    observations, following = steps["observations"], steps["next_observations"]
    elsewhere = np.ones(len(steps), bool)
    elsewhere[:-1] = (following[:-1] != observations[1:]).any(axis=1)
    successors = np.arange(1, len(steps) + 1)
    successors[elsewhere] = len(steps) + np.arange(np.count_nonzero(elsewhere))
    return following[elsewhere], successors


def advantages_of(
    steps: Batch, values: Array, successors: Array, discounts: Array, gae_lambda: float
) -> Array:
    """Return the steps' advantages, from the values of their own and `other_observations`."""
    next_values = np.where(steps["terminated"][:, None], 0, values[successors])
    rewards, ends, ratios = steps["rewards"], steps["ends"], steps["ratios"]
    own = values[: len(steps)]
    return generalized_advantages(rewards, own, next_values, ends, discounts, gae_lambda, ratios)
