"""Reads a rollout file, and splits its arrays into paths."""

import json
from collections.abc import Mapping
from pathlib import Path as FilePath
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ...envs.nested import map_nested
from ...storage.files import MAX_BYTES, PathLike, as_path, check_version, read_npz
from ..path import Path
from .d4rl import SUFFIXES, from_d4rl, is_d4rl, read_hdf5
from .keys import FORMAT_VERSION, NESTED_KEY, RESERVED_KEYS, flags, required, vector, whole_numbers
from .minari import minari_folder, read_minari


def read_rollouts(
    file: PathLike, *, time_limit: int | None = None, max_bytes: int = MAX_BYTES
) -> list[list[Path]]:
    """Read the paths in a rollout file.

    Args:
        file: An .npz file, as `write_rollouts` writes it. It may instead hold D4RL's arrays:
            ``observations``, ``rewards``, and ``terminals``, ``timeouts`` or both. With the extra
            "offline" it may also be one of D4RL's .hdf5 files, or a Minari data set: its folder,
            or its id if it has been downloaded.
        time_limit: The most steps in an episode, which splits D4RL's arrays if nothing else
            marks their time-outs.
        max_bytes: A file that declares more data than this is refused before any is read.

    Returns:
        A list of paths for each iteration. Every array of the file that has an entry for each
        row becomes a key of the paths.

    Raises:
        ValueError: The file is damaged, too large, from a later release, or not of rollouts.
    """
    source = as_path("file", file)
    max_bytes = checks.integer("max_bytes", max_bytes)
    time_limit = checks.optional_integer("time_limit", time_limit)
    folder = minari_folder(source)
    if folder is None:
        iterations = _read_arrays(source, time_limit, max_bytes)
    else:
        iterations = [read_minari(folder, max_bytes)]
    longest = max((len(path["rewards"]) for paths in iterations for path in paths), default=0)
    if time_limit is not None and longest > time_limit:
        raise ValueError(f"{source} has an episode of {longest:,} steps, over the time limit")
    return iterations


def _read_arrays(source: FilePath, time_limit: int | None, max_bytes: int) -> list[list[Path]]:
    read = read_hdf5 if source.suffix.lower() in SUFFIXES else read_npz
    arrays = read(source, max_bytes)
    if "model" in arrays and "settings" in arrays:
        raise ValueError(f"{source} holds a saved model, not rollouts")
    check_version(source, arrays, FORMAT_VERSION)
    try:
        return split_into_iterations(arrays, time_limit)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{source}: {error}") from None


def split_into_iterations(
    stored: Mapping[str, Array], time_limit: int | None = None
) -> list[list[Path]]:
    """Check a file's arrays, and return their paths, in a list for each iteration."""
    arrays = dict(stored)
    observations = checks.numeric("'observations'", required(arrays, "observations"))
    rows = len(observations) if observations.ndim else 0
    arrays["rewards"] = vector(arrays, "rewards", rows, per="row of 'observations'")
    if is_d4rl(arrays):
        arrays = from_d4rl(arrays, rows, time_limit)

    lengths = _lengths(arrays, rows)
    iteration_of_path = whole_numbers(arrays, "iteration", len(lengths))
    paths = _paths(arrays, lengths, rows)

    numbers = iteration_of_path
    if "iterations" in arrays:  # An iteration without paths exists only if it is listed here.
        numbers = np.append(numbers, whole_numbers(arrays, "iterations", None))
    iterations: dict[int, list[Path]] = {number: [] for number in np.unique(numbers).tolist()}
    for number, path in zip(iteration_of_path.tolist(), paths, strict=True):
        iterations[number].append(path)
    return list(iterations.values())


def _lengths(arrays: Mapping[str, Array], rows: int) -> Array:
    lengths = whole_numbers(arrays, "lengths", None)
    total = sum(lengths.tolist())  # Python's integers cannot overflow.
    if (lengths < 1).any() or total != rows:
        raise ValueError(
            f"'lengths' must be positive and add up to the {rows} rows of 'observations', "
            f"but they add up to {total}, and the least is {lengths.min(initial=rows)}"
        )
    return lengths


def _paths(arrays: Mapping[str, Array], lengths: Array, rows: int) -> list[Path]:
    per_path = _per_path_entries(arrays, len(lengths))
    has_final = np.ones(len(lengths), bool)
    if "has_final_observation" in arrays:
        has_final = flags(arrays, "has_final_observation", len(lengths))
    per_step = {
        key: array
        for key, array in arrays.items()
        if key not in RESERVED_KEYS and array.shape[:1] == (rows,)
    }
    layout = _layout(arrays, per_step)

    paths = []
    for index, (stop, length) in enumerate(zip(np.cumsum(lengths), lengths, strict=True)):
        own_rows = {key: array[stop - length : stop] for key, array in per_step.items()}
        path: Path = map_nested(own_rows.__getitem__, layout)
        for key, values in per_path.items():
            path[key] = values[index]
        if not has_final[index]:
            path.pop("final_observation", None)
        paths.append(path)
    return paths


def _per_path_entries(arrays: Mapping[str, Array], episodes: int) -> dict[str, Any]:
    """Return the entries that a path has once, each with a value for every episode."""
    entries = {"terminated": flags(arrays, "terminated", episodes).tolist()}
    if "final_observations" in arrays:
        shape = (episodes, *arrays["observations"].shape[1:])
        entries["final_observation"] = _with_shape(arrays, "final_observations", shape)
    if "cut" in arrays:
        entries["cut"] = flags(arrays, "cut", episodes).tolist()
    if "grid" in arrays:
        entries["grid"] = _with_shape(arrays, "grid", (episodes, 4))
    return entries


def _with_shape(arrays: Mapping[str, Array], key: str, shape: tuple[int, ...]) -> Array:
    if arrays[key].shape != shape:
        raise ValueError(f"{key!r} must have shape {shape}, got {arrays[key].shape}")
    return arrays[key]


def _layout(arrays: Mapping[str, Array], per_step: Mapping[str, Array]) -> dict[str, Any]:
    """Return a path's per-step entries, with the file's key in the place of each array."""
    flat = {key: key for key in per_step if key != NESTED_KEY}
    if NESTED_KEY not in arrays:
        return flat
    try:
        nested = dict(json.loads(str(arrays[NESTED_KEY])))
        map_nested(flat.pop, nested)  # An array that lies within a dict is no entry of its own.
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"{NESTED_KEY!r} is damaged: it must name arrays of the file") from None
    return flat | nested
