"""Reads the episodes that a run learns from, and checks them against its spaces."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path as FilePath
from typing import Any

import numpy as np

from ..checks import Array
from ..critics.order import Carry, no_last_row
from ..critics.reading import Reader
from ..critics.transitions import NewSteps, Screened
from ..data.path import Path, listed
from ..data.rollouts import read_rollouts, write_rollouts
from ..data.rollouts.d4rl import is_d4rl
from ..data.rollouts.reading import split_into_iterations
from ..envs import spaces
from ..envs.actions import ActionSpace, actions_for, bounds_of, units_of
from ..envs.nested import stacked
from ..storage.files import as_path

KEPT_FILE = "checkpoints/demonstrations.npz"
_IN_MEMORY = "paths in memory"
_ROUNDING = 1e-3  # An action may lie beyond its bounds by this share of their distance.


def name_of_demonstrations(given: Any) -> str | None:
    """Return them as a run records them. A name that is no file may be one of Minari's ids."""
    if not isinstance(given, str | PathLike):
        return None if given is None else _IN_MEMORY
    path = as_path("demonstrations", given)
    return str(path.resolve() if path.exists() or path.suffix else given)


def paths_in(given: Any) -> list[Path]:
    """Return the paths of a file, of a list, or of a list for each iteration."""
    if isinstance(given, str) and given == _IN_MEMORY:
        raise ValueError("the run has no copy of its demonstrations; pass them again")
    if isinstance(given, str | PathLike):
        given = read_rollouts(given)
    elif isinstance(given, Mapping) and is_d4rl(given):
        given = split_into_iterations({key: np.asarray(value) for key, value in given.items()})
    items: Any = listed(given)
    paths = [path for item in items for path in (item if isinstance(item, list) else [item])]
    for kind in (type(path).__name__ for path in paths if not isinstance(path, Mapping)):
        raise TypeError(
            f"expected paths, which are dicts of arrays, or one file's name, and got a {kind}"
        )
    return paths


def checked_steps(given: Any, observed: spaces.Space, taken: ActionSpace) -> NewSteps:
    """Return the paths' steps, whose ``actions`` are as an environment takes them."""
    actions = actions_for(taken)

    def read_actions(name: str, values: Any, leading: tuple[int, ...]) -> Any:
        rows = actions.checked(stacked(name, values), leading, name)
        actions.kept(rows, name)  # This refuses a choice that the space lacks.
        return rows

    paths = paths_in(given)
    try:
        if not any(len(path.get("rewards", [0])) for path in paths):
            raise ValueError("there is no path with a step")
        reader = Reader(observed, 1, None, read_actions)
        new = reader.paths(paths, Carry(no_last_row(0, 0)), with_actions=True)
        kept = actions.kept(new.actions, "actions")
        screened = Screened(new, {"actions": kept}, propagates=False)
        if len(screened.bad) and screened.steps.locate:
            raise ValueError(screened.steps.locate(screened.bad[0]))
        _require_bounds(kept[:, : actions.numbers], taken, new)
    except (ValueError, TypeError) as error:
        name = name_of_demonstrations(given)
        raise type(error)(f"the demonstrations ({name}) do not fit this run: {error}") from None
    return new


def _require_bounds(kept: Array, space: ActionSpace, new: NewSteps) -> None:
    low, high = bounds_of(space)
    centre, unit = np.array(units_of(space) or [[], []])
    numbers = centre + np.where(unit > 0, unit, 1) * kept
    beyond = np.maximum(low - numbers, numbers - high) > _ROUNDING * unit
    for row, part in np.argwhere(beyond)[:1]:
        raise ValueError(
            f"the action {new.place(row)} has {numbers[row, part]:.6g}, outside its bounds of "
            f"{low[part]:g} and {high[part]:g}; if the environment clipped them, clip them too"
        )


def keep_copy(file: FilePath, shown: NewSteps) -> None:
    """Write checked steps as a rollouts file, which gives the same steps again."""
    steps, paths = shown.steps, []
    for rows in np.split(np.arange(len(steps)), np.flatnonzero(steps["ends"])[:-1] + 1):
        own = steps.select(rows)
        path = {name: own[name] for name in ("observations", "rewards")}
        path |= {"actions": shown.actions[rows], "terminated": own["terminated"][-1]}
        if own["valid"][-1]:
            path["final_observation"] = own["next_observations"][-1]
        paths.append(path)
    write_rollouts(file, [paths])
