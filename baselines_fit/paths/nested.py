"""Observations and actions may be arrays, or dicts and tuples of them."""

from collections.abc import Callable, Mapping
from typing import Any


def map_nested(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply a function to the corresponding arrays of values with one structure."""
    if isinstance(first, Mapping):
        return {key: map_nested(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_nested(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)
