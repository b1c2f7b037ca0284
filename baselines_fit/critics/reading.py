"""From a caller's arrays or paths to transitions, with clear errors.

The leading axes of arrays, the *grid*, are (steps, envs) or (steps,).
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..baselines.episodes import pieces_of
from ..checks import Array
from ..data.batch import Batch, joined, rounding_of
from ..data.path import Path, entry, is_terminated, place_in, require_one_episode, rewards_of
from ..envs import spaces
from ..envs.nested import concatenated, map_nested, named_leaves, stacked
from .order import Carry, Rows, read_order
from .transitions import NewSteps, no_transitions, transitions

Grid = tuple[int, ...]
Read = Callable[[str, Any, Grid], Any]  # It takes a name, a value and its grid, and gives arrays.


class Arrays(NamedTuple):
    """The arguments of a critic's `update`, as the caller gave them."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminated: Any
    truncated: Any
    valid: Any


class Reader(NamedTuple):
    space: spaces.Space
    heads: int
    autoreset_mode: str | None
    read_actions: Read = lambda name, actions, grid: stacked(name, actions)

    def arrays(self, given: Arrays, carry: Carry) -> tuple[NewSteps, Grid]:
        """An environment's last row is not marked as an end: the next call may go on from it."""
        grid, rewards = self._rewards(given.rewards)
        terminated = _flags(grid, "terminated", given.terminated)
        ends = truncated = _flags(grid, "truncated", given.truncated)
        has_valid = given.valid is not None
        valid = _flags(grid, "valid", given.valid) if has_valid else np.ones(len(rewards), bool)

        def rows(name: str, copy: bool = False) -> Any:
            arrays = spaces.as_arrays(self.space, getattr(given, name), name)
            return map_nested(partial(_rows_of, grid, name, copy=copy), arrays)

        # The next observations are copied, since `transitions` writes to them.
        observations, following = rows("observations"), rows("next_observations", copy=True)
        flat = self._flat("observations", observations, valid)
        try:
            following = self._flat("next_observations", following, valid)
        except ValueError:  # What follows a termination need not lie in the space.
            following = self._flat("next_observations", following, valid & ~terminated)
        actions = given.actions
        if actions is not None:
            actions = self.read_actions("actions", actions, grid)
            actions = map_nested(partial(_rows_of, grid, "actions"), actions)

        envs, times = math.prod(grid[1:]), np.zeros(0, np.int64)
        if len(rewards):
            columns = flat, following, terminated, truncated, valid
            by_env = Rows(*(a.reshape(envs, grid[0], *a.shape[1:]) for a in columns))
            with np.errstate(over="ignore"):
                order = read_order(by_env, carry.last_row, self.autoreset_mode, has_valid)
            times, episodes = carry.episodes.timed(order.pieces)
            carry = carry._replace(last_row=order.last_row, episodes=episodes)
            ends, valid = order.ends.ravel(), order.valid.ravel()
        steps = transitions(flat, following, rewards, terminated, ends, valid)
        place = partial(_place_in, grid)
        return NewSteps(steps, envs, place, times, carry, observations, actions), grid

    def paths(self, paths: list[Path], carry: Carry, with_actions: bool) -> NewSteps:
        named = {f"paths[{number}]": path for number, path in enumerate(paths)}
        parts = {name: self._steps_of(path, name) for name, path in named.items()}
        lengths = list(map(len, parts.values()))
        filled = {name: path for name, path in named.items() if len(parts[name])}

        observations = actions = None
        if with_actions and filled:
            observations = _joined(
                "observations",
                filled,
                lambda name, given, _: spaces.as_arrays(self.space, given, name),
            )
            actions = _joined("actions", filled, self.read_actions)
        steps = joined([no_transitions(spaces.width_of(self.space), self.heads), *parts.values()])
        steps.rounding = rounding_of(steps["observations"].dtype)
        if len(steps) and not steps["valid"].any():
            raise ValueError(
                "each path is one step that did not terminate, so it needs its 'final_observation'"
            )
        times, episodes = carry.episodes.timed(pieces_of(paths, lengths))
        carry = carry._replace(episodes=episodes)
        return NewSteps(steps, 1, partial(place_in, lengths), times, carry, observations, actions)

    def _rewards(self, given: Any) -> tuple[Grid, Array]:
        """Return the grid, and the rewards with a column for each head."""
        rewards = checks.numeric("rewards", given)
        last_axis = () if self.heads == 1 else (self.heads,)
        grid = rewards.shape[: rewards.ndim - len(last_axis)]
        if len(grid) not in (1, 2) or rewards.shape != grid + last_axis:
            ending = f", and then an axis of the {self.heads} heads" if last_axis else ""
            raise ValueError(
                f"rewards must have the axes (steps, envs) or (steps,){ending}, "
                f"got shape {rewards.shape}"
            )
        return grid, _rows_of(grid, "rewards", rewards).reshape(-1, self.heads)

    def _flat(self, name: str, observations: Any, used: Array) -> Array:
        """Flat rows. Those that are not used may hold padding from outside a discrete space."""
        if "box" in self.space or used.all():
            return spaces.flatten(self.space, observations, name)
        rows = spaces.flatten(self.space, map_nested(lambda a: a[used], observations), name)
        flat = np.zeros((len(used), rows.shape[1]), rows.dtype)
        flat[used] = rows
        return flat

    def _steps_of(self, path: Path, name: str) -> Batch:
        space = self.space
        rewards = rewards_of(path, name, self.heads)
        given = entry(path, "observations", name)
        observations = spaces.flatten(space, given, f"{name}['observations']")
        if len(observations) != len(rewards):
            raise ValueError(
                f"{name} has {len(rewards)} rewards, but {len(observations)} observations"
            )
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
        return transitions(observations, following, rewards, ends & terminated, ends, valid)


def arranged(grid: Grid, rows: Array) -> Array:
    """Give rows that lie end to end the grid's axes again."""
    if len(grid) == 1:
        return rows
    return np.ascontiguousarray(rows.reshape(*grid[::-1], *rows.shape[1:]).swapaxes(0, 1))


def _rows_of(grid: Grid, name: str, array: Array, copy: bool = False) -> Array:
    if array.shape[: len(grid)] != grid:
        raise ValueError(
            f"{name} must begin with the axes {grid}, as rewards does, got shape {array.shape}"
        )
    by_env = array.swapaxes(0, len(grid) - 1)
    return (by_env.copy() if copy else by_env).reshape(math.prod(grid), *array.shape[len(grid) :])


def _flags(grid: Grid, name: str, given: Any) -> Array:
    array = checks.numeric(name, given)
    if array.shape != grid:
        raise ValueError(
            f"{name} must have the shape {grid}, with which rewards begins, got {array.shape}"
        )
    return array.T.ravel() != 0


def _place_in(grid: Grid, row: int) -> str:
    env, step = divmod(row, grid[0])
    return f"at step {step}" if len(grid) == 1 else f"at step {step} of environment {env}"


def _joined(key: str, paths: Mapping[str, Path], read: Read) -> Any:
    """One entry of all the paths, end to end and nested as each path has it."""
    parts = []
    for name, path in paths.items():
        label = f"{name}[{key!r}]"
        steps = len(path["rewards"])
        parts.append(read(label, entry(path, key, name), (steps,)))
        expected = {k: (steps, *a.shape[1:]) for k, a in named_leaves(parts[0], key).items()}
        shapes = {k: a.shape for k, a in named_leaves(parts[-1], key).items()}
        if shapes != expected:
            raise ValueError(f"{label} must have the shapes {expected}, got {shapes}")
    return concatenated(parts)
