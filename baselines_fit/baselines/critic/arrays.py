"""Checks a trainer's arrays, and lays each environment's steps end to end.

Their leading axes, the *grid*, are (steps, envs) or (steps,).
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ...paths import spaces
from ...paths.nested import leaf_names, map_nested, stacked
from .carry import Carry
from .order import read_order
from .transitions import SAMPLING, Given, transitions

Grid = tuple[int, ...]


def read_arrays(
    arrays: Mapping[str, Any], space: spaces.Space, heads: int, mode: str | None, carry: Carry
) -> tuple[Given, Grid]:
    """``arrays`` holds the arguments of `update` by their names.

    An environment's last row is not marked as an end, since the next call may go on from it.
    """
    grid, read, observations = _read_columns(arrays, space, heads)
    actions = arrays["actions"]
    if actions is not None:
        actions = map_nested(partial(rows_of, grid, "actions"), stacked("actions", actions))
    columns, forms = sampling_columns(space, observations, actions)

    ends, times = read["truncated"], np.zeros(0, np.int64)
    if len(ends):
        by_env = {name: a.reshape(-1, grid[0], *a.shape[1:]) for name, a in read.items()}
        with np.errstate(over="ignore"):
            order = read_order(by_env, carry.last_row, mode, arrays["valid"] is not None)
        times, episodes = carry.episodes.timed(order.pieces)
        carry = Carry(order.last_row, episodes)
        ends, columns["valid"] = order.ends.ravel(), order.valid.ravel()
    names = ("observations", "next_observations", "rewards", "terminated")
    flat, following, rewards, terminated = (read[name] for name in names)
    steps = transitions(flat, following, rewards, terminated, ends, columns)
    return Given(steps, partial(_place_in, grid), times, carry, *forms), grid


def _read_columns(
    arrays: Mapping[str, Any], space: spaces.Space, heads: int
) -> tuple[Grid, dict[str, Array], Any]:
    """Return the grid, the flat columns, and the observations before flattening."""
    rewards = checks.numeric("rewards", arrays["rewards"])
    last_axis = () if heads == 1 else (heads,)
    grid = rewards.shape[: rewards.ndim - len(last_axis)]
    if len(grid) not in (1, 2) or rewards.shape != grid + last_axis:
        ending = f", and then an axis of the {heads} heads" if last_axis else ""
        raise ValueError(
            f"rewards must have the axes (steps, envs) or (steps,){ending}, "
            f"got shape {rewards.shape}"
        )
    rewards = rows_of(grid, "rewards", rewards).reshape(-1, heads)
    terminated = _flags(grid, "terminated", arrays["terminated"])
    truncated = _flags(grid, "truncated", arrays["truncated"])
    finds_valid = arrays["valid"] is None
    valid = np.ones(len(rewards), bool) if finds_valid else _flags(grid, "valid", arrays["valid"])

    # The next observations are copied, since `transitions` writes to them.
    observations, following = (
        map_nested(
            partial(rows_of, grid, name, copy=copy), spaces.as_arrays(space, arrays[name], name)
        )
        for name, copy in [("observations", False), ("next_observations", True)]
    )
    flat = _flat(space, "observations", observations, valid)
    try:
        flat_following = _flat(space, "next_observations", following, valid)
    except ValueError:  # What follows a termination need not lie in the space.
        flat_following = _flat(space, "next_observations", following, valid & ~terminated)
    columns = {
        "observations": flat,
        "next_observations": flat_following,
        "rewards": rewards,
        "terminated": terminated,
        "truncated": truncated,
        "valid": valid,
    }
    return grid, columns, observations


def sampling_columns(
    space: spaces.Space, observations: Any, actions: Any
) -> tuple[dict[str, Array], tuple[Any, Any]]:
    """Return what the policy is asked with as columns, and the two forms that `Given` holds."""
    columns: dict[str, Array] = {}
    if actions is None:
        return columns, (None, None)
    action_names = leaf_names(actions, SAMPLING + "actions")
    map_nested(columns.__setitem__, action_names, actions)
    if "box" in space:
        return columns, (observations[:0], action_names)
    observation_names = leaf_names(observations, SAMPLING + "observations")
    map_nested(columns.__setitem__, observation_names, observations)
    return columns, (observation_names, action_names)


def arranged(grid: Grid, rows: Array) -> Array:
    """Give rows that lie end to end the grid's axes again."""
    if len(grid) == 1:
        return rows
    return np.ascontiguousarray(rows.reshape(*grid[::-1], *rows.shape[1:]).swapaxes(0, 1))


def rows_of(grid: Grid, name: str, array: Array, copy: bool = False) -> Array:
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


def _flat(space: spaces.Space, name: str, observations: Any, used: Array) -> Array:
    """Flat rows. Those that are not used may hold padding from outside a discrete space."""
    if "box" in space or used.all():
        return spaces.flatten(space, observations, name)
    rows = spaces.flatten(space, map_nested(lambda a: a[used], observations), name)
    flat = np.zeros((len(used), rows.shape[1]), rows.dtype)
    flat[used] = rows
    return flat


def _place_in(grid: Grid, row: int) -> str:
    env, step = divmod(row, grid[0])
    return f"at step {step}" if len(grid) == 1 else f"at step {step} of environment {env}"
