"""Joins paths end to end, and writes them as a rollout file."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ...envs.nested import leaf_names, named_leaves
from ...storage.files import PathLike, as_path, write_npz
from ..path import Path, entry, is_terminated, listed, series
from .keys import FORMAT_VERSION, NESTED_KEY, PER_PATH_KEYS, RESERVED_KEYS
from .reading import split_into_iterations


def write_rollouts(file: PathLike, iterations: Iterable[Any]) -> None:
    """Write paths to a compressed .npz file, atomically. `read_rollouts` reads them back.

    Args:
        file: Where to write. A file that exists is replaced.
        iterations: A list of paths for each iteration; for a single iteration pass ``[paths]``.
            Each path needs ``rewards``, and ``observations`` as one array. Other entries with a
            value for each step are stored too, as are dicts of them such as rllab's
            ``env_infos``, and every path must have the same ones.
    """
    target = as_path("file", file)
    arrays = file_arrays(list(iterations))
    split_into_iterations(arrays)  # This raises for what could not be read back.
    write_npz(target, arrays, compress=True)


def file_arrays(iterations: list[Any]) -> dict[str, Array]:
    given, iteration_of_path = _named_paths(iterations)
    first_name = next(iter(given))
    nested = _nested_keys(given[first_name], first_name)
    named = {name: _unnested(path, name, nested) for name, path in given.items()}
    paths = list(named.values())
    lengths = [len(series(path, "rewards", name)) for name, path in named.items()]

    arrays = {
        "format_version": np.array(FORMAT_VERSION if nested else 1),
        "lengths": np.array(lengths),
        "iteration": np.array(iteration_of_path),
        "terminated": np.array([is_terminated(path, name) for name, path in named.items()]),
    }
    if nested:
        arrays[NESTED_KEY] = np.array(json.dumps(nested))
    if not all(iterations):
        arrays["iterations"] = np.arange(len(iterations))
    if any("cut" in path for path in paths):
        arrays["cut"] = np.array([bool(path.get("cut")) for path in paths])
    if all("grid" in path for path in paths):
        arrays["grid"] = np.array([path["grid"] for path in paths])

    keys = [key for path in paths for key in path if key not in PER_PATH_KEYS]
    for key in dict.fromkeys(["observations", *keys]):
        arrays[key] = _joined(key, named, lengths)
    return arrays | _final_observations(paths, arrays["observations"])


def _named_paths(iterations: list[Any]) -> tuple[dict[str, Path], list[int]]:
    """Return the paths under the names that errors call them by, and each one's iteration."""
    if any(isinstance(paths, Mapping) for paths in iterations):
        raise TypeError(
            "iterations must be a list of lists of paths; for one iteration pass [paths]"
        )
    named = {}
    numbers = []
    for number, paths in enumerate(iterations):
        for index, path in enumerate(listed(paths)):
            named[f"iterations[{number}][{index}]"] = path
            numbers.append(number)
    if not named:
        raise ValueError("iterations holds no paths")
    return named, numbers


def _nested_keys(path: Any, name: str) -> dict[str, Any]:
    """Return the path's dicts, with the file's key in the place of each array."""
    entry(path, "observations", name)  # This raises for anything but a path.
    return {
        key: leaf_names(value, key)
        for key, value in path.items()
        if isinstance(value, Mapping) and key not in ("observations", "final_observation")
    }


def _unnested(path: Any, name: str, nested: Mapping[str, Any]) -> Path:
    """Return the path with the arrays of its dicts as entries of their own."""
    entry(path, "observations", name)  # This raises for anything but a path.
    flat = {key: value for key, value in path.items() if key not in nested}
    for key, names in nested.items():
        value = entry(path, key, name)
        if leaf_names(value, key) != names:
            raise ValueError(f"{name}[{key!r}] must have the same keys as the first path's")
        if json.loads(json.dumps(names, skipkeys=True)) != names:
            raise TypeError(f"{name}[{key!r}] must hold only dicts and arrays, under text keys")
        leaves = named_leaves(value, key)
        clashes = leaves.keys() & flat.keys()
        if clashes:
            raise ValueError(f"{name} has two entries that would be stored as {min(clashes)!r}")
        flat |= leaves
    return flat


def _joined(key: str, named: Mapping[str, Path], lengths: list[int]) -> Array:
    """Return one entry of all the paths, end to end."""
    if key in RESERVED_KEYS or key == NESTED_KEY:
        raise ValueError(f"a path's key {key!r} is one that the file keeps for itself; rename it")
    parts: list[Array] = []
    for (name, path), length in zip(named.items(), lengths, strict=True):
        value = path.get(key, np.arange(length)) if key == "steps" else entry(path, key, name)
        if isinstance(value, Mapping | tuple):
            raise TypeError(f"{name}[{key!r}] must be one array; flatten or remove it")
        part = checks.numeric(f"{name}[{key!r}]", value)
        parts.append(part)
        expected = (length, *parts[0].shape[1:])
        if part.shape != expected or length == 0:
            raise ValueError(
                f"{name}[{key!r}] must have shape {expected}, and a step, got {part.shape}"
            )
    return np.concatenate(parts)


def _final_observations(paths: list[Path], observations: Array) -> dict[str, Array]:
    known = np.array([path.get("final_observation") is not None for path in paths])
    if not known.any():
        return {}
    finals = [
        path["final_observation"] if is_known else np.zeros_like(observations[0])
        for path, is_known in zip(paths, known, strict=True)
    ]
    arrays = {"final_observations": checks.numeric("final_observation", finals)}
    if not known.all():
        arrays["has_final_observation"] = known
    return arrays
