"""Rollout files: episodes end to end in one .npz."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..storage.files import MAX_BYTES, PathLike, as_path, check_version, read_npz, write_npz
from .nested import leaf_names, map_nested, named_leaves
from .path import Path, entry, is_terminated, listed, series

FORMAT_VERSION = 2  # It adds nested entries. A file without any is still written as version 1.
_NESTED = "nested/keys"
# A file's key for each of the entries that a path has once.
_PER_PATH = {
    "terminated": "terminated",
    "final_observation": "final_observations",
    "cut": "cut",
    "grid": "grid",
}
_STRUCTURE = ("format_version", "lengths", "iteration", "iterations", "has_final_observation")
_FLAT_KEYS = ("terminals", "timeouts", "next_observations")


def read_rollouts(file: PathLike, *, max_bytes: int = MAX_BYTES) -> list[list[Path]]:
    """One list of paths per iteration. A file that declares over ``max_bytes`` is refused."""
    source = as_path("file", file)
    arrays = read_npz(source, max_bytes)
    if "model" in arrays and "settings" in arrays:
        raise ValueError(f"{source} holds a saved model, not rollouts")
    check_version(source, arrays, FORMAT_VERSION)
    try:
        return _iterations(arrays)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{source}: {error}") from None


def _iterations(arrays: dict[str, Array]) -> list[list[Path]]:
    observations = checks.numeric("'observations'", _required(arrays, "observations"))
    rows = len(observations) if observations.ndim else 0
    arrays["rewards"] = _vector(arrays, "rewards", rows, "row of 'observations'")
    if "lengths" not in arrays and arrays.keys() & set(_FLAT_KEYS):
        arrays = _from_flags(arrays, rows)
    lengths = _whole_numbers(arrays, "lengths", None)
    if (lengths < 1).any() or sum(lengths.tolist()) != rows:
        raise ValueError(
            f"'lengths' must be positive and add up to the {rows} rows of 'observations', "
            f"but they add up to {sum(lengths.tolist())}, "
            f"and the least is {lengths.min(initial=rows)}"
        )
    iteration = _whole_numbers(arrays, "iteration", len(lengths))
    arrays["terminated"] = _flags(arrays, "terminated", len(lengths))
    once = {key: arrays[stored] for key, stored in _PER_PATH.items() if stored in arrays}
    if "cut" in once:
        once["cut"] = _flags(arrays, "cut", len(lengths))
    if "grid" in once and once["grid"].shape != (len(lengths), 4):
        raise ValueError(f"'grid' must have shape ({len(lengths)}, 4), got {once['grid'].shape}")
    finals = once.get("final_observation")
    if finals is not None and finals.shape != (expected := (len(lengths), *observations.shape[1:])):
        raise ValueError(f"'final_observations' must have shape {expected}, got {finals.shape}")
    known = np.ones(len(lengths), bool)
    if "has_final_observation" in arrays:
        known = _flags(arrays, "has_final_observation", len(lengths))
    reserved = (*_STRUCTURE, *_PER_PATH.values())
    per_step = {k: a for k, a in arrays.items() if k not in reserved and a.shape[:1] == (rows,)}
    layout = _layout(arrays, per_step)
    # Iterations without paths exist only where the file lists them.
    numbers = _whole_numbers(arrays, "iterations", None) if "iterations" in arrays else iteration
    iterations: dict[int, list[Path]] = {n: [] for n in np.union1d(numbers, iteration).tolist()}
    for i, (stop, length) in enumerate(zip(np.cumsum(lengths), lengths, strict=True)):
        own = {key: array[stop - length : stop] for key, array in per_step.items()}
        path: Path = map_nested(own.__getitem__, layout)
        path.update(
            {k: bool(a[i]) if k in ("terminated", "cut") else a[i] for k, a in once.items()}
        )
        if not known[i]:
            path.pop("final_observation", None)
        iterations[int(iteration[i])].append(path)
    return list(iterations.values())


def _layout(arrays: Mapping[str, Array], per_step: Mapping[str, Array]) -> dict[str, Any]:
    """A path's per-step entries, with the file's key in the place of each array."""
    flat = {key: key for key in per_step if key != _NESTED}
    if _NESTED not in arrays:
        return flat
    try:
        nested = dict(json.loads(str(arrays[_NESTED])))
        map_nested(flat.pop, nested)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"{_NESTED!r} is damaged: it must name arrays of the file") from None
    return flat | nested


def _from_flags(arrays: dict[str, Array], rows: int) -> dict[str, Array]:
    """Episodes from D4RL's flat arrays, in which a flag on a row ends its episode."""
    terminals, timeouts = (
        _flags(arrays, key, rows, "row") if key in arrays else np.zeros(rows, bool)
        for key in ("terminals", "timeouts")
    )
    following = arrays.get("next_observations")
    if following is not None:
        if following.shape != (shape := arrays["observations"].shape):
            raise ValueError(f"'next_observations' must have shape {shape}, got {following.shape}")
        if "timeouts" not in arrays:
            timeouts = _jumps(
                arrays["observations"], checks.numeric("'next_observations'", following)
            )
    ends = terminals | timeouts
    last = np.flatnonzero(ends | (np.arange(rows) == rows - 1))
    episodes = {"lengths": np.diff(last, prepend=-1), "terminated": terminals[last]}
    iteration = arrays.get("iteration", np.zeros(len(last), np.int64))
    episodes["iteration"] = iteration[last] if iteration.shape[:1] == (rows,) else iteration
    if rows and not ends[-1]:
        episodes["cut"] = ~ends[last]
    if following is not None:
        episodes["final_observations"] = following[last]
    return {key: array for key, array in arrays.items() if key not in _FLAT_KEYS} | episodes


def _jumps(observations: Array, following: Array) -> Array:
    """The rows whose next observation is not the following row's, so that an episode ends there."""
    # The two may have been stored in different precisions.
    coarser = min(observations.dtype, following.dtype, key=lambda dtype: dtype.itemsize)
    after = following[:-1].astype(coarser, copy=False)
    before = observations[1:].astype(coarser, copy=False)
    same = (after == before) | (np.isnan(after) & np.isnan(before))
    jumps = np.zeros(len(observations), bool)
    jumps[:-1] = ~same.all(axis=tuple(range(1, same.ndim)))
    return jumps


def _required(arrays: Mapping[str, Array], key: str) -> Array:
    if key not in arrays:
        raise ValueError(f"the key {key!r} is missing; the file has {sorted(arrays)[:20]}")
    return arrays[key]


def _vector(
    arrays: Mapping[str, Array], key: str, length: int | None, per: str = "episode"
) -> Array:
    values = checks.numeric(repr(key), _required(arrays, key))
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.ndim != 1 or length not in (None, len(values)):
        count = "" if length is None else f", {length} in all"
        raise ValueError(f"{key!r} must have one number per {per}{count}, got shape {values.shape}")
    return values


def _whole_numbers(arrays: Mapping[str, Array], key: str, length: int | None) -> Array:
    values = _vector(arrays, key, length)
    if (
        wrong := ~(np.abs(values.astype(np.float64)) < 2**53) | (values != np.round(values + 0))
    ).any():
        raise ValueError(f"{key!r} must hold whole numbers, got {values[wrong][0]}")
    return values.astype(np.int64)


def _flags(arrays: Mapping[str, Array], key: str, length: int, per: str = "episode") -> Array:
    values = _vector(arrays, key, length, per)
    if (wrong := (values != 0) & (values != 1)).any():
        raise ValueError(f"{key!r} must hold true or false, got {values[wrong][0]}")
    return values.astype(bool)


def write_rollouts(file: PathLike, iterations: Iterable[Any]) -> None:
    """Write one list of paths per iteration, atomically, with all their per-step arrays."""
    target, iterations = as_path("file", file), list(iterations)
    if any(isinstance(paths, Mapping) for paths in iterations):
        raise TypeError(
            "iterations must be a list of lists of paths; for one iteration pass [paths]"
        )
    found = [
        (number, f"iterations[{number}][{i}]", path)
        for number, paths in enumerate(iterations)
        for i, path in enumerate(listed(paths))
    ]
    if not found:
        raise ValueError("iterations holds no paths")
    _, first_name, first_path = found[0]
    nested = _nested_keys(first_path, first_name)
    named = {name: _unnested(path, name, nested) for _, name, path in found}
    lengths = [len(series(path, "rewards", name)) for name, path in named.items()]
    arrays = {
        "format_version": np.array(FORMAT_VERSION if nested else 1),
        "lengths": np.array(lengths),
        "iteration": np.array([number for number, _, _ in found]),
        "terminated": np.array([is_terminated(path, name) for name, path in named.items()]),
    }
    if nested:
        arrays[_NESTED] = np.array(json.dumps(nested))
    if not all(iterations):
        arrays["iterations"] = np.arange(len(iterations))
    if any("cut" in path for path in named.values()):
        arrays["cut"] = np.array([bool(path.get("cut")) for path in named.values()])
    if all("grid" in path for path in named.values()):
        arrays["grid"] = np.array([path["grid"] for path in named.values()])
    keys = dict.fromkeys(["observations", *(key for path in named.values() for key in path)])
    for key in (key for key in keys if key not in _PER_PATH):
        arrays |= _joined(key, named, lengths)
    arrays |= _final_observations(list(named.values()), arrays["observations"])
    _iterations(dict(arrays))  # What cannot be read back is not written.
    write_npz(target, arrays, compress=True)


def _nested_keys(path: Any, name: str) -> dict[str, Any]:
    """The path's dicts, such as rllab's env_infos, with the file's key in place of each array."""
    entry(path, "observations", name)
    return {
        key: leaf_names(value, key)
        for key, value in path.items()
        if isinstance(value, Mapping) and key not in ("observations", "final_observation")
    }


def _unnested(path: Any, name: str, nested: Mapping[str, Any]) -> Path:
    entry(path, "observations", name)
    flat = {key: value for key, value in path.items() if key not in nested}
    for key, names in nested.items():
        value = entry(path, key, name)
        if leaf_names(value, key) != names:
            raise ValueError(f"{name}[{key!r}] must have the same keys as the first path's")
        if json.loads(json.dumps(names, skipkeys=True)) != names:
            raise TypeError(f"{name}[{key!r}] must hold only dicts and arrays, under text keys")
        leaves = named_leaves(value, key)
        if clashes := leaves.keys() & flat.keys():
            raise ValueError(f"{name} has two entries that would be stored as {min(clashes)!r}")
        flat |= leaves
    return flat


def _joined(key: str, named: Mapping[str, Path], lengths: list[int]) -> dict[str, Array]:
    if key in (*_STRUCTURE, *_PER_PATH.values(), _NESTED):
        raise ValueError(f"a path's key {key!r} is one that the file keeps for itself; rename it")
    parts: list[Array] = []
    for (name, path), length in zip(named.items(), lengths, strict=True):
        value = path.get(key, np.arange(length)) if key == "steps" else entry(path, key, name)
        if isinstance(value, Mapping | tuple):
            raise TypeError(f"{name}[{key!r}] must be one array; flatten or remove it")
        part = checks.numeric(f"{name}[{key!r}]", value)
        expected = (length, *(parts[0] if parts else part).shape[1:])
        if part.shape != expected or length == 0:
            raise ValueError(
                f"{name}[{key!r}] must have shape {expected}, and a step, got {part.shape}"
            )
        parts.append(part)
    return {key: np.concatenate(parts)}


def _final_observations(paths: list[Path], observations: Array) -> dict[str, Array]:
    known = np.array([path.get("final_observation") is not None for path in paths])
    if not known.any():
        return {}
    finals = [
        path["final_observation"] if has else np.zeros_like(observations[0])
        for path, has in zip(paths, known, strict=True)
    ]
    stacked = {"final_observations": checks.numeric("final_observation", finals)}
    return stacked if known.all() else {**stacked, "has_final_observation": known}
