"""Checks what a critic is given, as arrays or as paths, and lays it out as transitions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ...fitting.rows import Rows, finite_rows, rounding_of
from ...paths import spaces
from ...paths.nested import map_nested, named_leaves, stacked
from ...paths.path import Path, entry, is_terminated, listed, require_one_episode, rewards_of
from ...paths.returns import discounted
from .order import Timeline
from .resets import LastEnds, last_ends, with_resets_found
from .transitions import Transitions, joined


@dataclass(frozen=True)
class Batch:
    """One call's steps, including those that are not valid or not finite."""

    transitions: Transitions
    valid: Array
    place: Callable[[int], str]  # It says where the caller has a row.
    propagates: bool  # Whether an advantage depends on later steps, which it does unless γλ = 0.
    # These two are nested as the caller has them, with one leading axis.
    observations: Any = None
    actions: Any = None
    last_ends: LastEnds | None = None  # Paths have none, since they hold no resets.

    def _numbers(self) -> dict[str, Array]:
        steps = self.transitions
        actions = {} if self.actions is None else named_leaves(self.actions, "actions")
        return {
            "observations": steps.observations,
            "next_observations": steps.next_observations,
            "rewards": steps.rewards,
            **actions,
        }

    @cached_property
    def non_finite(self) -> Array:
        """Whether each valid row holds a NaN or an infinity."""
        return self.valid & ~finite_rows(list(self._numbers().values()))

    @cached_property
    def spoiled(self) -> Array:
        """Whether a non-finite number reaches each row's advantage."""
        if not (self.propagates and self.non_finite.any()):
            return self.non_finite
        ends = self.transitions.ends | ~self.valid
        return discounted(self.non_finite, 1.0, ends) > 0

    @property
    def usable(self) -> Array:
        return self.valid & ~self.spoiled

    @cached_property
    def usable_steps(self) -> Transitions:
        return self.transitions.where(self.usable)

    def as_rows(self) -> Rows:
        """All the rows, for the screening and for a record of those that are spoiled."""
        # Rows do not hold actions, so a NaN among them shows in the row's ratio.
        steps = replace(self.transitions, ratios=np.where(self.non_finite, np.nan, 1.0))
        rows = steps.as_rows(rounding_of(steps.observations.dtype))
        return replace(rows, locate=self._describe)

    def _describe(self, row: int) -> str:
        """Where the number is that spoiled a row."""
        origin = row + int(self.non_finite[row:].argmax())
        cells = (
            (name, value)
            for name, array in self._numbers().items()
            for value in np.ravel(array[origin])
            if not np.isfinite(value)
        )
        name, value = next(cells)
        return f"{name} has {value} {self.place(origin)}"


def on_policy(
    observations: Array, next_observations: Array, rewards: Array, terminated: Array, ends: Array
) -> Transitions:
    # Nothing follows a termination, so whatever the simulator gave there must not matter.
    next_observations = np.where(terminated[:, None], observations, next_observations)
    ratios = np.ones(len(rewards))
    new = np.ones(len(rewards), bool)
    return Transitions(
        observations, next_observations, rewards.astype(np.float64), terminated, ends, ratios, new
    )


@dataclass(frozen=True)
class Grid:
    """The leading axes of a trainer's arrays, which are (steps, envs) or (steps,)."""

    shape: tuple[int, ...]

    def rows(self, name: str, array: Array) -> Array:
        """The array with each environment's steps laid end to end."""
        if array.shape[: len(self.shape)] != self.shape:
            raise ValueError(
                f"{name} must begin with the axes {self.shape}, as rewards does, "
                f"got shape {array.shape}"
            )
        if len(self.shape) == 1:
            return array
        steps, envs = self.shape
        return array.swapaxes(0, 1).reshape(envs * steps, *array.shape[2:])

    def flags(self, name: str, given: Any) -> Array:
        array = checks.numeric(name, given)
        if array.shape != self.shape:
            raise ValueError(
                f"{name} must have the shape {self.shape}, with which rewards begins, "
                f"got {array.shape}"
            )
        return self.rows(name, array) != 0

    def arranged(self, rows: Array) -> Array:
        """The inverse of `rows`."""
        if len(self.shape) == 1:
            return rows
        steps, envs = self.shape
        return np.ascontiguousarray(rows.reshape(envs, steps, *rows.shape[1:]).swapaxes(0, 1))

    def place(self, row: int) -> str:
        env, step = divmod(row, self.shape[0])
        return f"at step {step}" if len(self.shape) == 1 else f"at step {step} of environment {env}"


@dataclass(frozen=True)
class BatchReader:
    space: spaces.Space
    heads: int
    propagates: bool
    autoreset_mode: str | None
    earlier_ends: LastEnds | None

    def grid_of(self, rewards: Array) -> Grid:
        last_axis = () if self.heads == 1 else (self.heads,)
        leading = rewards.shape[: rewards.ndim - len(last_axis)]
        if len(leading) not in (1, 2) or rewards.shape != leading + last_axis:
            ending = f", and then an axis of the {self.heads} heads" if last_axis else ""
            raise ValueError(
                f"rewards must have the axes (steps, envs) or (steps,){ending}, "
                f"got shape {rewards.shape}"
            )
        return Grid(leading)

    def from_arrays(
        self,
        observations: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        truncated: Any,
        valid: Any,
        actions: Any,
    ) -> tuple[Batch, Grid]:
        rewards = checks.numeric("rewards", rewards)
        grid = self.grid_of(rewards)
        rewards = grid.rows("rewards", rewards).reshape(-1, self.heads)
        terminated = grid.flags("terminated", terminated)
        truncated = grid.flags("truncated", truncated)
        finds_valid = valid is None
        valid = np.ones(len(rewards), bool) if finds_valid else grid.flags("valid", valid)

        def as_rows(name: str, nested: Any) -> Any:
            return map_nested(lambda array: grid.rows(name, array), nested)

        observations = as_rows("observations", self._arrays("observations", observations))
        following = as_rows(
            "next_observations", self._arrays("next_observations", next_observations)
        )
        if actions is not None:
            actions = as_rows("actions", stacked("actions", actions))

        flat = self._flat("observations", observations, valid)
        try:
            flat_following = self._flat("next_observations", following, valid)
        except ValueError:  # What follows a termination need not lie in the space.
            flat_following = self._flat("next_observations", following, valid & ~terminated)
        timeline = Timeline(grid.shape, flat, flat_following, rewards, terminated, truncated, valid)
        batch = self._batch_of(timeline, grid, finds_valid)
        return replace(batch, observations=observations, actions=actions), grid

    def _batch_of(self, given: Timeline, grid: Grid, finds_valid: bool) -> Batch:
        if len(given.valid) == 0:
            return Batch(self._no_steps(), given.valid, grid.place, self.propagates)
        with np.errstate(all="ignore"):
            given.require_steps_first()
            found = with_resets_found(given, self.earlier_ends, self.autoreset_mode, finds_valid)
        ends = given.terminated | given.truncated | given.breaks
        ends[grid.shape[0] - 1 :: grid.shape[0]] = True
        transitions = on_policy(
            found.observations, found.next_observations, found.rewards, found.terminated, ends
        )
        return Batch(
            transitions, found.valid, grid.place, self.propagates, last_ends=last_ends(given)
        )

    def from_paths(self, paths: Any, with_actions: bool) -> Batch:
        named = {f"paths[{number}]": path for number, path in enumerate(listed(paths))}
        parts = {name: self._path(path, name) for name, path in named.items()}
        starts = np.cumsum([0, *map(len, parts.values())])
        transitions = joined([self._no_steps(), *parts.values()])

        def place(row: int) -> str:
            number = int(np.searchsorted(starts, row, side="right")) - 1
            return f"in path {number} at step {row - starts[number]}"

        batch = Batch(transitions, np.ones(len(transitions), bool), place, self.propagates)
        filled = {name: path for name, path in named.items() if len(parts[name])}
        if not (with_actions and filled):
            return batch
        return replace(
            batch,
            observations=_joined_entry("observations", filled, self._arrays),
            actions=_joined_entry("actions", filled, stacked),
        )

    def _no_steps(self) -> Transitions:
        observations = np.zeros((0, spaces.width_of(self.space)))
        flags = np.zeros(0, bool)
        return on_policy(observations, observations, np.zeros((0, self.heads)), flags, flags)

    def _flat(self, name: str, observations: Any, used: Array) -> Array:
        """Flat rows. Those that are not used may hold padding from outside a discrete space."""
        if "box" in self.space or used.all():
            return spaces.flatten(self.space, observations, name)
        rows = spaces.flatten(self.space, map_nested(lambda a: a[used], observations), name)
        flat = np.zeros((len(used), rows.shape[1]), rows.dtype)
        flat[used] = rows
        return flat

    def _arrays(self, name: str, observations: Any) -> Any:
        return spaces.as_arrays(self.space, observations, name)

    def _path(self, path: Path, name: str) -> Transitions:
        rewards = rewards_of(path, name, self.heads)
        given = entry(path, "observations", name)
        observations = spaces.flatten(self.space, given, f"{name}['observations']")
        if len(observations) != len(rewards):
            raise ValueError(
                f"{name} has {len(rewards)} rewards, but {len(observations)} observations"
            )
        require_one_episode(path, name)
        terminated = is_terminated(path, name)
        final = observations[-1:]
        if len(rewards) and not terminated and path.get("final_observation") is not None:
            label = f"{name}['final_observation']"
            one = map_nested(
                lambda array: array[None], self._arrays(label, path["final_observation"])
            )
            final = spaces.flatten(self.space, one, label)
        ends = np.arange(len(rewards)) == len(rewards) - 1
        following = np.concatenate([observations[1:], final])
        return on_policy(observations, following, rewards, ends & terminated, ends)


def _joined_entry(key: str, paths: Mapping[str, Path], as_arrays: Callable[[str, Any], Any]) -> Any:
    """One entry of all the paths, end to end and nested as each path has it."""
    parts = []
    for name, path in paths.items():
        label = f"{name}[{key!r}]"
        parts.append(as_arrays(label, entry(path, key, name)))
        steps = len(path["rewards"])
        leaves = named_leaves(parts[-1], key)
        expected = {k: (steps, *a.shape[1:]) for k, a in named_leaves(parts[0], key).items()}
        shapes = {k: a.shape for k, a in leaves.items()}
        if shapes != expected:
            raise ValueError(f"{label} must have the shapes {expected}, got {shapes}")
    return map_nested(lambda *arrays: np.concatenate(arrays), *parts)
