"""From the arguments of one call to steps with the columns of a sweep."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...batch import Batch
from ...checks import Array
from ...optimizers.context import State
from ...paths import spaces
from ...paths.path import Path, entry
from ..critic.arrays import read_arrays, rows_of
from ..critic.paths import read_paths
from ..critic.transitions import Given
from .form import Form
from .memory import ReplayMemory

# These are the steps, the number of environments that share them, and the observations' dtypes.
Intake = tuple[Given, int, State]


def from_arrays(
    arrays: Mapping[str, Any], form: Form, mode: str | None, memory: ReplayMemory
) -> Intake:
    """``arrays`` holds the arguments of `QCritic.update` by their names."""
    given, grid = read_arrays({**arrays, "actions": None}, form.space, 1, mode, memory.carry)
    actions = form.flat_actions("actions", arrays["actions"], grid)
    actions = rows_of(grid, "actions", actions.reshape(*grid, actions.shape[1]))
    notes = memory.notes
    if len(actions):
        observations = spaces.as_arrays(form.space, arrays["observations"], "observations")
        notes = form.dtypes_of(observations, notes)
    return _with_actions(given, actions), grid[1] if len(grid) == 2 else 1, notes


def from_paths(paths: list[Path], form: Form, memory: ReplayMemory) -> Intake:
    given = read_paths(paths, form.space, heads=1, with_actions=False, carry=memory.carry)
    actions = [form.flat_actions("actions", np.zeros((0, *form.action_shape), np.float32), (0,))]
    notes = memory.notes
    for number, path in enumerate(paths):
        name = f"paths[{number}]"
        if steps := len(path["rewards"]):
            own = entry(path, "actions", name)
            actions.append(form.flat_actions(f"{name}['actions']", own, (steps,)))
            notes = form.dtypes_of(spaces.as_arrays(form.space, path["observations"], name), notes)
    return _with_actions(given, np.concatenate(actions)), 1, notes


def _with_actions(given: Given, actions: Array) -> Given:
    """The policy has not been asked yet, and a failure's record needs its columns."""
    unasked = {"next_actions": np.zeros_like(actions), "bonus": np.zeros(len(actions))}
    columns = {**given.steps.columns, "actions": actions, **unasked}
    del columns["ratios"]
    return given._replace(steps=Batch(columns, rounding=given.steps.rounding))
