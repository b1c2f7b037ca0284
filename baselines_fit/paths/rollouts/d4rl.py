"""Finds the episodes in D4RL's flat arrays, in which a flag on a row ends its episode."""

import numpy as np

from ... import checks
from ...checks import Array
from .keys import flags

_D4RL_KEYS = ("terminals", "timeouts", "next_observations")


def is_d4rl(arrays: dict[str, Array]) -> bool:
    return "lengths" not in arrays and any(key in arrays for key in _D4RL_KEYS)


def from_d4rl(arrays: dict[str, Array], rows: int) -> dict[str, Array]:
    """Return the arrays with a rollout file's keys in the place of D4RL's."""
    terminals = _row_flags(arrays, "terminals", rows)
    timeouts = _row_flags(arrays, "timeouts", rows)
    observations = arrays["observations"]
    next_observations = arrays.get("next_observations")
    if next_observations is not None:
        if next_observations.shape != observations.shape:
            raise ValueError(
                f"'next_observations' must have shape {observations.shape}, "
                f"got {next_observations.shape}"
            )
        if "timeouts" not in arrays:
            checks.numeric("'next_observations'", next_observations)
            timeouts = _jumps(observations, next_observations)

    ends = terminals | timeouts
    last_rows = np.flatnonzero(ends | (np.arange(rows) == rows - 1))
    iteration = arrays.get("iteration", np.zeros(len(last_rows), np.int64))
    if iteration.shape[:1] == (rows,):
        iteration = iteration[last_rows]

    converted = {key: array for key, array in arrays.items() if key not in _D4RL_KEYS}
    converted["lengths"] = np.diff(last_rows, prepend=-1)
    converted["terminated"] = terminals[last_rows]
    converted["iteration"] = iteration
    if rows and not ends[-1]:
        converted["cut"] = ~ends[last_rows]
    if next_observations is not None:
        converted["final_observations"] = next_observations[last_rows]
    return converted


def _row_flags(arrays: dict[str, Array], key: str, rows: int) -> Array:
    return flags(arrays, key, rows, per="row") if key in arrays else np.zeros(rows, bool)


def _jumps(observations: Array, next_observations: Array) -> Array:
    """Mark the rows whose next observation is not the following row's: an episode ends there."""
    # The two may have been stored in different precisions.
    coarser = min(observations.dtype, next_observations.dtype, key=lambda dtype: dtype.itemsize)
    reached = next_observations[:-1].astype(coarser, copy=False)
    following = observations[1:].astype(coarser, copy=False)
    same = (reached == following) | (np.isnan(reached) & np.isnan(following))
    jumps = np.zeros(len(observations), bool)
    jumps[:-1] = ~same.all(axis=tuple(range(1, same.ndim)))
    return jumps
