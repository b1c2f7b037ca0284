"""D4RL's HDF5 files and their flat arrays, in which a flag on a row ends its episode."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ...storage.files import require_within
from .keys import flags

_D4RL_KEYS = ("terminals", "timeouts", "next_observations")
_USUAL_TIME_LIMIT = 1000  # Few tasks allow more, so a longer path is probably several episodes.
_RESET_FACTOR = 5  # A reset moves at least so many times as far as a step, or as noise.
_ROUNDING = 1e-6
_MOST_NOISE = 0.5  # In standard deviations. Two unrelated observations are 1.4 apart.
_MOST_CHECKED_VALUES = 2**22


def is_d4rl(arrays: Mapping[str, Array]) -> bool:
    return "lengths" not in arrays and any(key in arrays for key in _D4RL_KEYS)


def from_d4rl(arrays: dict[str, Array], rows: int, time_limit: int | None) -> dict[str, Array]:
    """Return the arrays with a rollout file's keys in the place of D4RL's."""
    terminals = _row_flags(arrays, "terminals", rows)
    timeouts = _row_flags(arrays, "timeouts", rows)
    observations = arrays["observations"]
    next_observations = arrays.get("next_observations")
    jumps = np.zeros(rows, bool)
    if next_observations is not None:
        if next_observations.shape != observations.shape:
            raise ValueError(
                f"'next_observations' must have shape {observations.shape}, "
                f"got {next_observations.shape}"
            )
        checks.numeric("'next_observations'", next_observations)
        jumps = _jumps(observations, next_observations)
    elif not timeouts.any() and time_limit is None:
        _require_whole_episodes(observations, terminals)
    elif not timeouts.any():
        timeouts = _steps_taken(terminals) % time_limit == 0

    ends = terminals | timeouts | jumps
    last_rows = np.flatnonzero(ends | (np.arange(rows) == rows - 1))
    iteration = arrays.get("iteration", np.zeros(len(last_rows), np.int64))
    if iteration.shape[:1] == (rows,):
        iteration = iteration[last_rows]

    converted = {key: array for key, array in arrays.items() if key not in _D4RL_KEYS}
    converted["lengths"] = np.diff(last_rows, prepend=-1)
    converted["terminated"] = terminals[last_rows]
    converted["iteration"] = iteration
    # Where most rows jump, the steps are shuffled, and a jump is no end of an episode.
    is_over = terminals | timeouts if 2 * jumps.sum() > rows else ends
    if not is_over[last_rows].all():
        converted["cut"] = ~is_over[last_rows]
    if next_observations is not None:
        converted["final_observations"] = next_observations[last_rows]
    return converted


def _row_flags(arrays: dict[str, Array], key: str, rows: int) -> Array:
    return flags(arrays, key, rows, per="row") if key in arrays else np.zeros(rows, bool)


def _steps_taken(ends: Array) -> Array:
    """Count the steps of each row's path, up to and with that row."""
    numbers = np.arange(len(ends))
    starts = np.where(np.roll(ends, 1), numbers, 0)
    return numbers - np.maximum.accumulate(starts) + 1


def _require_whole_episodes(observations: Array, terminals: Array) -> None:
    """Raise if a time limit seems to have ended episodes, at which nothing is flagged."""
    longest = _steps_taken(terminals).max(initial=0)
    if longest > _USUAL_TIME_LIMIT or (longest and not terminals.any()):
        sign = f"give a path of {longest:,} steps"
    elif (row := _unflagged_reset(observations, terminals)) is not None:
        sign = f"miss what looks like a reset after row {row}"
    else:
        return
    raise ValueError(
        f"there are no 'timeouts' or 'next_observations', and 'terminals' alone {sign}; give the "
        "episodes' time limit with --time-limit (time_limit in Python), or a larger number if "
        "they had none"
    )


def _unflagged_reset(observations: Array, terminals: Array) -> int | None:
    """Find a step that is as long as the known resets, and ends among the states that they do."""
    flat = observations.reshape(len(observations), -1)
    flat = flat[: _MOST_CHECKED_VALUES // max(flat.shape[1], 1)].astype(np.float64)
    resets = terminals[: len(flat)][:-1]
    if resets.all() or not resets.any():
        return None
    with np.errstate(all="ignore"):
        flat = np.nan_to_num(flat / flat.std(axis=0), posinf=0, neginf=0)
        moves = np.linalg.norm(np.diff(flat, axis=0), axis=1)
        from_start = np.linalg.norm(flat[1:] - flat[1:][resets].mean(axis=0), axis=1)
    usual = np.quantile(moves[~resets], 0.9)
    is_long = moves > max(_RESET_FACTOR * usual, np.median(moves[resets]) / 4)
    is_at_start = from_start <= np.maximum(1.5 * from_start[resets].max(), moves / 4)
    found = is_long & is_at_start & ~resets & (usual > 0)
    return int(found.argmax()) if found.any() else None


def _jumps(observations: Array, next_observations: Array) -> Array:
    """Mark the rows whose next observation is not the following row's: an episode ends there."""
    # The two may have been stored in different precisions.
    coarser = min(observations.dtype, next_observations.dtype, key=lambda dtype: dtype.itemsize)
    reached = next_observations[:-1].astype(coarser, copy=False)
    following = observations[1:].astype(coarser, copy=False)
    same = reached == following
    if coarser.kind == "f":
        typical = np.abs(np.nan_to_num(observations[:1000], posinf=0, neginf=0)).sum(dtype=float)
        least = _ROUNDING * typical / max(observations[:1000].size, 1)
        same[~same] = np.isclose(reached[~same], following[~same], _ROUNDING, least, equal_nan=True)
    jumps = np.zeros(len(observations), bool)
    jumps[:-1] = ~same.all(axis=tuple(range(1, same.ndim)))
    if 2 * jumps.sum() > len(jumps):  # The two were noised apart, or are shuffled.
        with np.errstate(all="ignore"):
            stds = np.nanstd(observations, axis=0, dtype=np.float64)
            errors = np.subtract(reached, following, dtype=np.float32) / stds.astype(np.float32)
        errors = np.nan_to_num(errors, copy=False, posinf=0, neginf=0).reshape(len(errors), -1)
        distances = np.sqrt(np.square(errors).mean(axis=1))
        if np.median(distances) < _MOST_NOISE:
            jumps[:-1] = distances > _RESET_FACTOR * np.median(distances)
    return jumps


SUFFIXES = (".hdf5", ".h5", ".hdf")


def read_hdf5(file: Path, max_bytes: int) -> dict[str, Array]:
    """Return the file's arrays of numbers by their paths, such as ``infos/qpos``."""
    try:
        import h5py
    except ImportError:
        raise ValueError(
            f'{file} is HDF5, which needs the extra: pip install ".[offline]" in a clone'
        ) from None

    found = {}

    def note(name: str, item: Any) -> None:
        # D4RL keeps the weights of the policy that collected the data under metadata.
        is_array = isinstance(item, h5py.Dataset) and item.shape and item.dtype.kind in "fiub"
        if is_array and not name.startswith("metadata/"):
            if item.external or item.is_virtual:
                raise ValueError(f"{file}: {name!r} lies in other files, which are never opened")
            found[name] = item

    with file.open("rb") as stream:
        try:
            with h5py.File(stream, "r") as archive:
                archive.visititems(note)
                require_within(file, sum(item.nbytes for item in found.values()), max_bytes)
                return {name: item[()] for name, item in found.items()}
        except (OSError, RuntimeError, KeyError, OverflowError) as error:
            raise ValueError(f"{file} is damaged, or is not HDF5: {error}") from None
