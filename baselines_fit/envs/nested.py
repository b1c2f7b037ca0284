"""Observations and actions may be arrays, or dicts and tuples of them."""

from collections.abc import Callable, Iterable, KeysView, Mapping
from typing import Any

import numpy as np

from .. import checks


def keys_of(mapping: Mapping[Any, Any]) -> KeysView[Any]:
    """Iterating over a TensorDict would give its rows."""
    return mapping.keys()


def map_nested(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply a function to the corresponding arrays of values with one structure."""
    if isinstance(first, Mapping):
        return {
            key: map_nested(function, first[key], *(other[key] for other in others))
            for key in keys_of(first)
        }
    if isinstance(first, tuple):
        return tuple(map_nested(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def concatenated(values: Iterable[Any]) -> Any:
    """Join the corresponding arrays of values with one structure, along their first axes."""
    return map_nested(lambda *arrays: np.concatenate(arrays), *values)


def stacked(name: str, value: Any) -> Any:
    """Return the value with an array at each leaf. A list of dicts or tuples becomes one."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping | tuple):
        try:
            value = map_nested(lambda *steps: list(steps), *value)
        except (KeyError, IndexError, TypeError, ValueError):
            raise ValueError(f"{name} must have the same parts at every step") from None
    return map_nested(lambda leaf: checks.numeric(name, leaf), value)


def leaf_names(value: Any, name: str) -> Any:
    """Return the value's structure, with a name like ``name/key/0`` in the place of each array."""
    if isinstance(value, Mapping):
        return {key: leaf_names(part, f"{name}/{key}") for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(leaf_names(part, f"{name}/{i}") for i, part in enumerate(value))
    return name


def named_leaves(value: Any, name: str) -> dict[str, Any]:
    """Return the value's arrays in one flat dict, under their `leaf_names`."""
    leaves: dict[str, Any] = {}
    map_nested(leaves.__setitem__, leaf_names(value, name), value)
    return leaves
