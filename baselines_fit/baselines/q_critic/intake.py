"""From the arguments of one call to the steps that go into the memory.

Loops for action values often pass one step at a time, and one step cannot show where an environment
was reset. So each call is read behind the last steps of the calls before it. A step that was
truncated at a call's very end waits for the next call, which shows if it led to a reset.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...batch import Batch, rounding_of
from ...checks import Array
from ...optimizers.context import State
from ...paths import spaces
from ...paths.path import Path, entry
from ...storage.state_dicts import prefixed, under
from ..critic.arrays import place_in, read_columns
from ..critic.order import Timeline
from ..critic.paths import read_paths
from ..critic.resets import with_resets_found
from ..critic.transitions import Given, screened
from .form import Form

_EARLIER = "earlier."
_EARLIER_ROWS = 256
_TIMELINE = ("observations", "next_observations", "rewards", "terminated", "truncated", "valid")


class Intake(NamedTuple):
    given: Batch  # These are the caller's steps, for a failure's record.
    bad: Array  # These are its valid rows that are not finite.
    steps: Batch  # These go into the memory.
    per_env: Array
    notes: State


def from_arrays(arrays: Mapping[str, Any], form: Form, mode: str | None, notes: State) -> Intake:
    """``arrays`` holds the arguments of `QCritic.update` by their names."""
    grid, columns, observations = read_columns(arrays, form.space, heads=1)
    actions = form.flat_actions("actions", arrays["actions"], grid)
    envs = grid[1] if len(grid) == 2 else 1
    columns["actions"] = actions.reshape(grid[0], envs, actions.shape[1]).swapaxes(0, 1)
    columns["actions"] = columns["actions"].reshape(actions.shape)
    columns["ends"] = columns["terminated"] | columns["truncated"]
    given, bad = _screened(columns, partial(place_in, grid))
    if len(given) == 0:
        return Intake(given, bad, given, np.zeros(envs, np.int64), notes)
    columns["valid"] = columns["valid"] & ~np.isin(np.arange(len(given)), bad)
    columns["waits"] = np.zeros(len(given), bool)

    # From here on, the arrays begin with the axes (envs, steps).
    new = {name: a.reshape(envs, grid[0], *a.shape[1:]) for name, a in columns.items()}
    whole = _behind(under(_EARLIER, notes), new)
    valid, following = _with_resets_found(whole, mode, finds_valid=arrays["valid"] is None)
    is_new = np.arange(valid.shape[1]) >= valid.shape[1] - grid[0]
    waits = np.zeros_like(valid)
    waits[:, -1] = (whole["truncated"] & ~whole["terminated"])[:, -1]
    taken = valid & (is_new | whole["waits"]) & ~waits

    kept = max(2, _EARLIER_ROWS // envs)
    earlier = {name: _storable(a[:, -kept:]) for name, a in (whole | {"waits": waits}).items()}
    steps = {name: a[taken] for name, a in (whole | {"next_observations": following}).items()}
    notes = {**form.dtypes_of(observations, notes), **prefixed(_EARLIER, earlier)}
    return Intake(given, bad, _ending_in_place(steps), taken.sum(axis=1), notes)


def from_paths(paths: list[Path], form: Form, notes: State) -> Intake:
    read = read_paths(paths, form.space, heads=1, with_actions=False)
    actions = [form.flat_actions("actions", np.zeros((0, *form.action_shape), np.float32), (0,))]
    for number, path in enumerate(paths):
        name = f"paths[{number}]"
        if steps := len(path["rewards"]):
            own = entry(path, "actions", name)
            actions.append(form.flat_actions(f"{name}['actions']", own, (steps,)))
            notes = form.dtypes_of(spaces.as_arrays(form.space, path["observations"], name), notes)
    given, bad = _screened({**read.steps.columns, "actions": np.concatenate(actions)}, read.place)
    good = given.select(np.delete(given.numbers(), bad))
    return Intake(given, bad, good, np.array([len(good)]), notes)


def _screened(columns: Mapping[str, Array], place: Callable[[int], str]) -> tuple[Batch, Array]:
    """Return the steps with the columns of a sweep, and the valid ones that are not finite."""
    rows = len(columns["rewards"])
    unasked = {"next_actions": np.zeros_like(columns["actions"]), "bonus": np.zeros(rows)}
    steps = _ending_in_place({**columns, **unasked, "new": np.ones(rows, bool)})
    spoiled, _ = screened(Given(steps, place), propagates=False)
    return steps, np.flatnonzero(spoiled)


def _ending_in_place(columns: Mapping[str, Array]) -> Batch:
    """Nothing follows a termination, so whatever the simulator gave there must not matter."""
    observations, terminated = columns["observations"], columns["terminated"][:, None]
    following = np.where(terminated, observations, columns["next_observations"])
    changed = {"next_observations": following, "rewards": columns["rewards"].astype(np.float64)}
    return Batch({**columns, **changed}, rounding=rounding_of(observations.dtype))


def _behind(earlier: State, new: Mapping[str, Array]) -> dict[str, Array]:
    """Put the new steps behind the earlier ones, if those are of as many environments."""
    if earlier.keys() != new.keys() or len(earlier["valid"]) != len(new["valid"]):
        return dict(new)
    return {name: np.concatenate([earlier[name], new[name]], axis=1) for name in new}


def _with_resets_found(
    steps: Mapping[str, Array], mode: str | None, finds_valid: bool
) -> tuple[Array, Array]:
    """Return which rows are steps, and the next observations from before any reset."""
    envs, times = steps["valid"].shape
    rows = [steps[name].reshape(envs * times, *steps[name].shape[2:]) for name in _TIMELINE]
    with np.errstate(all="ignore"):
        timeline = Timeline((times, envs) if envs > 1 else (times,), *rows)
        timeline.require_steps_first()
        resets, following = with_resets_found(timeline, None, mode)
    valid = timeline.valid.copy()
    if finds_valid:
        valid[resets] = False
    return valid.reshape(envs, times), following.reshape(envs, times, -1)


def _storable(array: Array) -> Array:
    """Return a finite copy. Only rows that take no part hold anything else."""
    return np.nan_to_num(array, posinf=0, neginf=0)
