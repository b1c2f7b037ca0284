"""Keeps the episodes of an evaluation, and writes them as a rollouts file."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path as FilePath
from typing import Any

import numpy as np

from ..data.path import Path
from ..data.rollouts.writing import file_arrays
from ..envs import spaces
from ..envs.collector import Actor, Row
from ..envs.nested import concatenated, map_nested
from ..storage.files import MARK, write_npz


class Recording:
    def __init__(self, space: spaces.Space, policy: Actor) -> None:
        self._space = space
        self._actions = policy.actions
        self._running: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
        self._paths: list[Path] = []

    def add(self, row: Row, envs: Collection[int]) -> None:
        """Keep the steps of these environments."""
        following, rewards, ended, idle = row.outcome
        actions = self._actions.for_environment(row.actions)
        for env in (env for env in envs if env not in idle):
            reward = np.array([rewards[env]], np.float64)
            step = self._observation(row.observations, env), _row(actions, env), reward
            self._running[env].append(step)
            if env not in ended:
                continue
            columns = concatenated(self._running.pop(env))
            path = dict(zip(("observations", "actions", "rewards"), columns, strict=True))
            path |= {"actions": _as_dicts(path["actions"]), "terminated": ended[env].terminated}
            with suppress(ValueError):  # What follows a termination need not lie in the space.
                path["final_observation"] = self._observation(following, env)[0]
            self._paths.append(path)

    def write(self, file: FilePath) -> None:
        """The mark tells the command that it may replace the file."""
        write_npz(file, file_arrays([self._paths]) | {MARK: np.array(True)}, compress=True)

    def _observation(self, observations: Any, env: int) -> Any:
        """A file has one array of observations, so those with parts are flattened."""
        own = _row(observations, env)
        has_parts = not isinstance(own, np.ndarray)
        return spaces.flatten(self._space, own, "observations") if has_parts else own


def _row(batch: Any, env: int) -> Any:
    return map_nested(lambda rows: rows[[env]], batch)


def _as_dicts(actions: Any) -> Any:
    """A file has no tuples, so their parts get their numbers as keys."""
    if isinstance(actions, Mapping | tuple):
        parts = actions.items() if isinstance(actions, Mapping) else enumerate(actions)
        return {str(key): _as_dicts(part) for key, part in parts}
    return actions
