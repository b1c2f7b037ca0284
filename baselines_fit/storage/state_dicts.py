"""Flat dicts of arrays, the form in which everything gives and takes its state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array


def checked_mapping(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"state must be a dict as state_dict() gives it, got {type(given).__name__}"
        )
    return {str(name): value for name, value in given.items()}


def checked_state(given: Any, template: Mapping[str, Array]) -> dict[str, Array]:
    """Finite copies of ``given``, with the template's names, shapes and dtypes."""
    given = checked_mapping(given)
    missing = sorted(template.keys() - given.keys())
    extra = sorted(given.keys() - template.keys())
    if missing or extra:
        found = [
            f"{what} {names}"
            for what, names in (("lacks", missing), ("has no place for", extra))
            if names
        ]
        raise ValueError(f"state is from another kind of object: it {' and '.join(found)}")
    state = {}
    for name, expected in template.items():
        array = checks.numeric(f"state[{name!r}]", given[name])
        if array.shape != expected.shape:
            raise ValueError(f"state[{name!r}] must have shape {expected.shape}, got {array.shape}")
        with np.errstate(all="ignore"):
            state[name] = array.astype(expected.dtype, order="C")
        if not (np.isfinite(array).all() and np.isfinite(state[name]).all()):
            raise ValueError(f"state[{name!r}] must be finite in {expected.dtype}")
    return state


def under(prefix: str, state: Mapping[str, Array]) -> dict[str, Array]:
    """The entries whose names begin with ``prefix``, without it."""
    return {n.removeprefix(prefix): array for n, array in state.items() if n.startswith(prefix)}


def prefixed(prefix: str, state: Mapping[str, Array]) -> dict[str, Array]:
    return {prefix + name: array for name, array in state.items()}
