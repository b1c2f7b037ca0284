"""The keys of a rollout file, and checked access to the arrays under them."""

from collections.abc import Mapping

import numpy as np

from ... import checks
from ...checks import Array

FORMAT_VERSION = 2  # It adds nested entries. A file without any is still written as version 1.

# This key holds JSON, which gives the structure of the paths' dicts.
NESTED_KEY = "nested/keys"
# This gives the file's key for each of the entries that a path has once, and not at each step.
PER_PATH_KEYS = {
    "terminated": "terminated",
    "final_observation": "final_observations",
    "cut": "cut",
    "grid": "grid",
}
# An array under one of these keys is never an entry with a value for each step.
RESERVED_KEYS = (
    "format_version",
    "lengths",
    "iteration",
    "iterations",
    "has_final_observation",
    *PER_PATH_KEYS.values(),
)


def required(arrays: Mapping[str, Array], key: str) -> Array:
    if key not in arrays:
        raise ValueError(f"the key {key!r} is missing; the file has {sorted(arrays)[:20]}")
    return arrays[key]


def vector(
    arrays: Mapping[str, Array], key: str, length: int | None, per: str = "episode"
) -> Array:
    """Return an array of one axis, with this length if one is given. A column counts as one."""
    values = checks.numeric(repr(key), required(arrays, key))
    if values.shape[1:] == (1,):
        values = values[:, 0]
    if values.ndim != 1 or length not in (None, len(values)):
        count = "" if length is None else f", {length} in all"
        raise ValueError(f"{key!r} must have one number per {per}{count}, got shape {values.shape}")
    return values


def whole_numbers(arrays: Mapping[str, Array], key: str, length: int | None) -> Array:
    values = vector(arrays, key, length)
    floats = values.astype(np.float64)
    is_whole = (np.abs(floats) < 2**53) & (floats == np.round(floats))
    if not is_whole.all():
        raise ValueError(f"{key!r} must hold whole numbers, got {values[~is_whole][0]}")
    return values.astype(np.int64)


def flags(arrays: Mapping[str, Array], key: str, length: int, per: str = "episode") -> Array:
    values = vector(arrays, key, length, per)
    wrong = (values != 0) & (values != 1)
    if wrong.any():
        raise ValueError(f"{key!r} must hold true or false, got {values[wrong][0]}")
    return values.astype(bool)
