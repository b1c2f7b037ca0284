"""The one form of both critics' data: a batch of transitions, laid end to end.

The columns are these.

- ``observations`` and ``next_observations`` are flat, and ``rewards`` has a column for each head.
- ``terminated`` says that nothing follows a step, and ``valid`` that it takes part.
- ``ends`` cuts a λ-return's trace: the next row is not this step's successor, for any reason.
- ``new`` says that no fit has seen it.

Each critic adds columns for the actions, in the form that it needs.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..baselines.outliers import Place, warn_of_observations, warn_of_rewards, with_rewards_seen
from ..checks import Array
from ..data.batch import Batch, rounding_of
from ..data.returns import reached_by
from ..optimizers.context import State
from ..parallel.group import Group
from .order import Carry

SAMPLING = "sampling."  # The `Critic`'s columns that begin so are for its importance ratios.
SEEN_ROWS = 4096  # Demonstrations weigh as so many rows in the inputs' statistics.


def transitions(
    observations: Array,
    next_observations: Array,
    rewards: Array,
    terminated: Array,
    ends: Array,
    valid: Array,
) -> Batch:
    """Return new steps. It writes to ``next_observations``, since a copy may be very large."""
    dtype = np.result_type(observations, next_observations)
    following = next_observations.astype(dtype, copy=False)
    # Nothing follows a termination, so whatever the simulator gave there must not matter.
    following[terminated] = observations[terminated]
    columns = {
        "observations": observations,
        "next_observations": following,
        "rewards": rewards.astype(np.float64),
        "terminated": terminated,
        "ends": ends,
        "valid": valid,
        "new": np.ones(len(rewards), bool),
    }
    return Batch(columns, rounding=rounding_of(observations.dtype))


def no_transitions(width: int, heads: int) -> Batch:
    observations, flags = np.zeros((0, width)), np.zeros(0, bool)
    return transitions(observations, observations, np.zeros((0, heads)), flags, flags, flags)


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


class NewSteps(NamedTuple):
    """One call's steps, including those that are not valid or not finite."""

    steps: Batch
    envs: int  # The steps of so many environments lie end to end, in equal shares.
    place: Place
    times: Array  # These tell the rows' episodes apart, as `Episodes` gives them.
    carry: Carry
    # If the caller gave actions, these two are nested as it has them, with a row for each step.
    observations: Any = None
    actions: Any = None


class Screened:
    """A call's steps with a critic's own ``columns``, sorted into the bad ones and the good.

    A non-finite number spoils its step. It spoils the earlier steps of its episode too if it
    ``propagates``, as it does through advantages unless γλ = 0.
    """

    def __init__(self, new: NewSteps, columns: Mapping[str, Array], propagates: bool) -> None:
        self._new = new
        self.steps = steps = Batch({**new.steps.columns, **columns}, rounding=new.steps.rounding)
        valid = steps["valid"]
        spoiled = valid & ~steps.finite()
        steps.locate = partial(_origin, steps.columns, spoiled, new.place)
        if propagates and spoiled.any():
            spoiled = reached_by(spoiled, steps["ends"] | ~valid)
        self.bad = np.flatnonzero(spoiled)
        self.rows = np.flatnonzero(valid & ~spoiled)
        self.good = steps if len(self.rows) == len(steps) else steps.select(self.rows)

    def good_runs(self) -> Batch:
        """Return the good steps. One whose successor is left out now ends its run."""
        if self.good is self.steps:
            return self.good
        return self.good.with_columns(ends=self.good["ends"] | (np.diff(self.rows, append=-1) != 1))

    def with_rewards_seen(self, state: State, group: Group) -> State:
        return with_rewards_seen(state, self.good["rewards"], self._new.times[self.rows], group)

    def warn_of_outliers(self, name: str, state: State) -> None:
        def place(row: int) -> str:
            return self._new.place(self.rows[row])

        warn_of_rewards(name, state, self.good["rewards"], place)
        warn_of_observations(name, state, self.good["observations"], place)


def _origin(columns: Mapping[str, Array], non_finite: Array, place: Place, row: int) -> str:
    """Say where the number is that spoiled this row."""
    origin = row + int(non_finite[row:].argmax())
    name, value = next(
        (name.removeprefix(SAMPLING), value)
        for name, column in columns.items()
        for value in np.ravel(column[origin])
        if not np.isfinite(value)
    )
    return f"{name} has {value} {place(origin)}"
