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
    """Return finite copies of ``given``, which must have the template's names and shapes.

    The copies have the template's order and dtypes.
    """
    given = checked_mapping(given)
    missing = sorted(template.keys() - given.keys())
    extra = sorted(given.keys() - template.keys())
    problems = []
    if missing:
        problems.append(f"lacks {missing}")
    if extra:
        problems.append(f"has no place for {extra}")
    if problems:
        raise ValueError(f"state is from another kind of object: it {' and '.join(problems)}")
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
    """Return the entries whose names begin with ``prefix``, and take it off their names."""
    return {
        name.removeprefix(prefix): array for name, array in state.items() if name.startswith(prefix)
    }


def without(state: Mapping[str, Any], *prefixes: str) -> dict[str, Any]:
    """Return the entries whose names begin with none of the prefixes."""
    return {name: array for name, array in state.items() if not name.startswith(prefixes)}


def prefixed(prefix: str, state: Mapping[str, Array]) -> dict[str, Array]:
    """Return the entries with ``prefix`` before their names. `under` undoes this."""
    return {prefix + name: array for name, array in state.items()}
