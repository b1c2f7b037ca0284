"""A path is a dict of arrays with time first. These read its entries, with clear errors."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array

Path = MutableMapping[str, Any]


def listed(paths: Any) -> list[Path]:
    """Return the paths as a list. A single path stands for a list of one."""
    if isinstance(paths, Mapping):
        paths = [paths]
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        raise TypeError(f"paths must be a list of dicts of arrays, got {type(paths).__name__}")
    return list(paths)


def entry(path: Any, key: str, name: str) -> Any:
    """Return ``path[key]``. Errors call the path by ``name``."""
    if not isinstance(path, dict | Mapping):
        raise TypeError(f"{name} must be a dict of arrays, got {type(path).__name__}")
    if key not in path:
        advice = "; add_returns or add_advantages writes it" if key == "returns" else ""
        raise ValueError(f"{name} has no {key!r}, only {list(path)}{advice}")
    return path[key]


def series(path: Any, key: str, name: str, length: int | None = None) -> Array:
    """Return an entry that has one number per step, with shape (steps,)."""
    values = checks.numeric(f"{name}[{key!r}]", entry(path, key, name))
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or length not in (None, len(values)):
        expected = "(steps,)" if length is None else f"({length},), the path's length"
        raise ValueError(f"{name}[{key!r}] must have shape {expected}, got {values.shape}")
    return values


def rewards_of(path: Any, name: str, heads: int) -> Array:
    """Return the rewards, with a column for each head."""
    if heads == 1:
        return series(path, "rewards", name)[:, None]
    rewards = checks.numeric(f"{name}['rewards']", entry(path, "rewards", name))
    if rewards.shape[1:] != (heads,) and rewards.shape != (0,):
        raise ValueError(
            f"{name}['rewards'] must have shape (steps, {heads}), with a column for each head, "
            f"got {rewards.shape}"
        )
    return rewards.reshape(-1, heads)


def steps_of(path: Path, name: str, length: int) -> Array:
    """Return each row's step number in its episode. By default they count from 0."""
    if "steps" in path:
        return series(path, "steps", name, length)
    if "rewards" not in path:
        raise ValueError(
            f"{name} has no 'steps', and no 'rewards' to show that its rows are in order; this "
            "baseline needs each row's step number in its episode"
        )
    return np.arange(length)


def is_terminated(path: Path, name: str) -> bool:
    """Return whether the path ends in a terminal state, as it does unless it says otherwise.

    It says so by ``terminated``, or without that by ``cut`` or ``truncated``. Each may be one flag,
    or one for each step.
    """
    if "terminated" in path:
        flags = _flags(path, "terminated", name)
        return bool(flags.size == 0 or flags[-1])
    return not any(_flags(path, key, name)[-1:].any() for key in ("cut", "truncated"))


def require_one_episode(path: Path, name: str) -> None:
    """Raise if an episode ends inside the path, since sums of its rewards would run past that."""
    for key in ("terminated", "truncated"):
        flags = _flags(path, key, name)
        # Flags that are all set are the path's own flag, repeated.
        if flags.size > 1 and flags[:-1].any() and not flags.all():
            raise ValueError(
                f"{name}[{key!r}] is set at step {flags.astype(bool).argmax()}, before the path's "
                "last; give each episode a path of its own"
            )


def path_number(lengths: list[int], row: int) -> int:
    """Return the path that a row lies in, among paths of these lengths that are laid end to end."""
    return int(np.searchsorted(np.cumsum(lengths), row, side="right"))


def place_in(lengths: list[int], row: int) -> str:
    number = path_number(lengths, row)
    return f"in path {number} at step {row - sum(lengths[:number])}"


def _flags(path: Path, key: str, name: str) -> Array:
    return checks.numeric(f"{name}[{key!r}]", path.get(key, False)).ravel()
