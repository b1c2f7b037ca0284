"""Checks the paths that a critic is given, and lays their steps end to end."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...batch import Batch, joined, rounding_of
from ...paths import spaces
from ...paths.nested import map_nested, named_leaves, stacked
from ...paths.path import Path, entry, is_terminated, require_one_episode, rewards_of
from .arrays import sampling_columns
from .transitions import Given, no_transitions, transitions


def read_paths(paths: list[Path], space: spaces.Space, heads: int, with_actions: bool) -> Given:
    named = {f"paths[{number}]": path for number, path in enumerate(paths)}
    parts = {name: _steps_of(path, name, space, heads) for name, path in named.items()}
    starts = np.cumsum([0, *map(len, parts.values())])

    def place(row: int) -> str:
        number = int(np.searchsorted(starts, row, side="right")) - 1
        return f"in path {number} at step {row - starts[number]}"

    filled = {name: path for name, path in named.items() if len(parts[name])}
    observations = actions = None
    if with_actions and filled:
        observations = _joined("observations", filled, lambda n, o: spaces.as_arrays(space, o, n))
        actions = _joined("actions", filled, stacked)
    columns, forms = sampling_columns(space, observations, actions)
    steps = joined([no_transitions(spaces.width_of(space), heads), *parts.values()])
    rounding = rounding_of(steps["observations"].dtype)
    return Given(Batch({**steps.columns, **columns}, rounding=rounding), place, *forms)


def _steps_of(path: Path, name: str, space: spaces.Space, heads: int) -> Batch:
    rewards = rewards_of(path, name, heads)
    given = entry(path, "observations", name)
    observations = spaces.flatten(space, given, f"{name}['observations']")
    if len(observations) != len(rewards):
        raise ValueError(f"{name} has {len(rewards)} rewards, but {len(observations)} observations")
    require_one_episode(path, name)
    terminated = is_terminated(path, name)
    final = observations[-1:]
    if len(rewards) and not terminated and path.get("final_observation") is not None:
        label = f"{name}['final_observation']"
        one = spaces.as_arrays(space, path["final_observation"], label)
        final = spaces.flatten(space, map_nested(lambda array: array[None], one), label)
    ends = np.arange(len(rewards)) == len(rewards) - 1
    following = np.concatenate([observations[1:], final])
    return transitions(observations, following, rewards, ends & terminated, ends)


def _joined(key: str, paths: Mapping[str, Path], as_arrays: Callable[[str, Any], Any]) -> Any:
    """One entry of all the paths, end to end and nested as each path has it."""
    parts = []
    for name, path in paths.items():
        label = f"{name}[{key!r}]"
        parts.append(as_arrays(label, entry(path, key, name)))
        steps = len(path["rewards"])
        expected = {k: (steps, *a.shape[1:]) for k, a in named_leaves(parts[0], key).items()}
        shapes = {k: a.shape for k, a in named_leaves(parts[-1], key).items()}
        if shapes != expected:
            raise ValueError(f"{label} must have the shapes {expected}, got {shapes}")
    return map_nested(lambda *arrays: np.concatenate(arrays), *parts)
