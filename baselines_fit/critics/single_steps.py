"""Lets the `QCritic`'s calls of one step wait, so that many are read for the price of one.

Only a *plain* step waits: it is finite, follows the last one, and ends no episode. So reading it
later cannot fail, and whatever is wrong with a call is still found in that call.
"""

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch
from .memory import Memory
from .order import Carry
from .reading import Arrays, Reader
from .transitions import NewSteps

_MOST_ROWS = 64  # The rows that wait are neither fitted nor drawn.


def with_step(reader: Reader, memory: Memory, given: Arrays) -> Batch | None:
    """Return the memory's pending rows and then the call's, or None if that has to be read now."""
    buffer, pending, last = memory.buffer, memory.pending, memory.carry.last_row
    envs = len(last.ended)
    rows = envs + len(pending or ())
    may_wait = given.valid is None and "box" in reader.space and not np.count_nonzero(last.ended)
    room = min(_MOST_ROWS, buffer.capacity - buffer.unseen - envs)
    if not may_wait or rows > room or buffer.ring.rows == 0:
        return None
    try:
        columns = _plain_columns(reader, given, envs)
    except (TypeError, ValueError):  # The reader will say what is wrong.
        return None
    reached = pending.columns["next_observations"][-envs:] if pending else last.next_observations
    if columns is None or np.count_nonzero(columns["observations"] != reached):
        return None
    for name, column in columns.items():
        columns[name] = np.concatenate([pending.columns[name], column] if pending else [column])
    no_flags = np.zeros(rows, bool)
    return Batch(columns | {"terminated": no_flags, "ends": no_flags})


def read_pending(reader: Reader, pending: Batch, carry: Carry) -> NewSteps:
    """Read the rows that wait, as if they had come in one call."""
    envs = len(carry.last_row.ended)
    grid = {name: a.reshape(-1, envs, *a.shape[1:]) for name, a in pending.columns.items()}
    steps = len(grid["ends"])
    arrays = Arrays(
        grid["observations"],
        grid["actions"],
        grid["rewards"][..., 0],
        grid["next_observations"],
        grid["terminated"],
        grid["ends"],
        valid=None,
    )

    def place(row: int) -> str:
        env, step = divmod(row, steps)
        return f"of environment {env}, {steps - step} calls ago"

    flat = reader._replace(read_actions=lambda name, actions, grid: actions)
    return flat.arrays(arrays, carry)[0]._replace(place=place)


def _plain_columns(reader: Reader, given: Arrays, envs: int) -> dict[str, Array] | None:
    """Return a row for each environment, if the call has one finite step of each and no flag."""
    observations, _, rewards, following, terminated, truncated, _ = given
    observations, rewards, following, terminated, truncated = (
        checks.numeric("", each)
        for each in (observations, rewards, following, terminated, truncated)
    )
    grid = (1,) if rewards.ndim == envs == 1 else (1, envs)
    is_one_step = rewards.shape == terminated.shape == truncated.shape == grid
    if not (is_one_step and observations.shape == following.shape == (*grid, *reader.space["box"])):
        return None
    if np.count_nonzero(terminated) or np.count_nonzero(truncated):
        return None
    columns = {
        "next_observations": following.reshape(envs, -1),
        "actions": reader.read_actions("actions", given.actions, grid).reshape(envs, -1),
        "rewards": rewards.reshape(envs, 1),
    }
    if any(np.count_nonzero(np.isfinite(each)) < each.size for each in columns.values()):
        return None
    return columns | {"observations": observations.reshape(envs, -1)}
