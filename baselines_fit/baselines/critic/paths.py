"""Checks the paths that a critic is given, and lays their steps end to end."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ...batch import Batch, joined, rounding_of
from ...paths import spaces
from ...paths.nested import map_nested, named_leaves, stacked
from ...paths.path import Path, entry, is_terminated, place_in, require_one_episode, rewards_of
from ..episodes import pieces_of
from .arrays import sampling_columns
from .carry import Carry
from .transitions import Given, no_transitions, transitions


def read_paths(
    paths: list[Path], space: spaces.Space, heads: int, with_actions: bool, carry: Carry
) -> Given:
    named = {f"paths[{number}]": path for number, path in enumerate(paths)}
    parts = {name: _steps_of(path, name, space, heads) for name, path in named.items()}
    lengths = list(map(len, parts.values()))
    filled = {name: path for name, path in named.items() if len(parts[name])}
    observations = actions = None
    if with_actions and filled:
        observations = _joined("observations", filled, lambda n, o: spaces.as_arrays(space, o, n))
        actions = _joined("actions", filled, stacked)
    columns, forms = sampling_columns(space, observations, actions)
    steps = joined([no_transitions(spaces.width_of(space), heads), *parts.values()])
    if len(steps) and not steps["valid"].any():
        raise ValueError(
            "each path is one step that did not terminate, so it needs its 'final_observation'"
        )
    rounding = rounding_of(steps["observations"].dtype)
    steps = Batch({**steps.columns, **columns}, rounding=rounding)
    times, episodes = carry.episodes.timed(pieces_of(paths, lengths))
    carry = carry._replace(episodes=episodes)
    return Given(steps, partial(place_in, lengths), times, carry, *forms)


def _steps_of(path: Path, name: str, space: spaces.Space, heads: int) -> Batch:
    rewards = rewards_of(path, name, heads)
    given = entry(path, "observations", name)
    observations = spaces.flatten(space, given, f"{name}['observations']")
    if len(observations) != len(rewards):
        raise ValueError(f"{name} has {len(rewards)} rewards, but {len(observations)} observations")
    require_one_episode(path, name)
    terminated = is_terminated(path, name)
    ends = np.arange(len(rewards)) == len(rewards) - 1
    final, valid = observations[-1:], np.ones(len(rewards), bool)
    if len(rewards) and not terminated:
        if path.get("final_observation") is None:
            valid[-1] = False  # Nothing says where this step led.
        else:
            label = f"{name}['final_observation']"
            one = spaces.as_arrays(space, path["final_observation"], label)
            final = spaces.flatten(space, map_nested(lambda array: array[None], one), label)
    following = np.concatenate([observations[1:], final])
    return transitions(observations, following, rewards, ends & terminated, ends, {"valid": valid})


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
