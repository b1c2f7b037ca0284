"""A critic's batch: steps of experience laid end to end.

A step is followed by its successor, unless it ``ends`` its path. The columns are these.

- ``observations`` and ``next_observations`` are flat, and ``rewards`` has a column for each head.
- ``terminated`` says that nothing follows a step, and ``valid`` that it takes part.
- ``new`` says that no fit has seen it.
- ``ratios`` is min(1, the action's probability now / its probability when it was sampled).
- Those that begin with `SAMPLING` let the policy give that probability again.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...batch import Batch, rounding_of
from ...checks import Array
from ...paths.returns import discounted, generalized_advantages
from .resets import LastEnds

SAMPLING = "sampling."


class Given(NamedTuple):
    """One call's steps, including those that are not valid or not finite."""

    steps: Batch
    place: Callable[[int], str]  # It says where the caller has a row.
    # These are nested as the caller has them, with a column's name in the place of each array.
    # Observations in a box follow from the flat ones, so for them this is an array with no rows.
    observations: Any = None
    actions: Any = None
    last_ends: LastEnds | None = None  # Paths have none, since they hold no resets.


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


def screened(given: Given, propagates: bool) -> tuple[Array, Batch]:
    """Say which rows' advantages a non-finite number reaches, and return the other valid steps.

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
    usable = steps["valid"] & ~spoiled
    if usable.all():
        return spoiled, steps
    # A step whose successor is left out now ends its path.
    ends = steps["ends"] | ~np.append(usable[1:], False)
    return spoiled, steps.select(np.flatnonzero(usable)).with_columns(ends=ends[usable])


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
