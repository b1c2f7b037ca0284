"""Goal environments, which can say what any pair of an achieved and a desired goal would pay."""

from functools import partial
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import warn
from . import spaces
from .base import Envs
from .wrappers import Members, layers_of

_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"


def has_goals(envs: Envs) -> bool:
    parts = envs.space.get("dict", {})
    is_array = bool(parts.get(_ACHIEVED, {}).keys() & {"box", "discrete"})
    has_both = is_array and parts[_ACHIEVED] == parts.get(_DESIRED)
    return has_both and _asked(envs).map(partial(_has, _REWARD), [0])[0]


class Goals:
    """Goals are rows of flat numbers here. No step's ``info`` is kept, so each is empty."""

    def __init__(self, envs: Envs) -> None:
        self.achieved = spaces.columns_of(envs.space, [_ACHIEVED])
        self.desired = spaces.columns_of(envs.space, [_DESIRED])
        self._space = envs.space["dict"][_DESIRED]
        self._members = _asked(envs)
        self._has_warned = False

        # A number of rows that no goal has among its axes shows whether a method takes batches.
        first = spaces.flatten(envs.space, envs.observations, "observations")[0]
        rows = np.tile(first, (len(self.desired) + 1, 1))
        achieved, desired = rows[:, self.achieved], rows[:, self.desired]
        self._takes_batches = {_REWARD: True}
        if self._members.map(partial(_has, _TERMINATED), [0])[0]:
            self._takes_batches[_TERMINATED] = True
        for name in self._takes_batches:
            try:
                self._computed(name, achieved, desired)
            except Exception:  # Row by row, it raises again unless that was the cause.
                self._takes_batches[name] = False
                self._computed(name, achieved, desired)
        self.best_reward = self.rewards(achieved, achieved)[0]

    def rewards(self, achieved: Array, desired: Array) -> Array:
        return self._computed(_REWARD, achieved, desired)

    def terminated(self, achieved: Array, desired: Array) -> Array:
        if _TERMINATED not in self._takes_batches:
            return np.zeros(len(achieved), bool)
        return self._computed(_TERMINATED, achieved, desired) != 0

    def gives(self, achieved: Array, desired: Array, paid: Array) -> bool:
        """Say whether it gives the rewards that were paid. A wrapper may have changed either."""
        agrees = np.isclose(self.rewards(achieved, desired), paid, rtol=1e-3, atol=1e-5)
        # Rounding may put a step on the other side of a goal's edge.
        if (is_true := agrees.mean() > 0.99) or self._has_warned:
            return bool(is_true)
        self._has_warned = True
        warn(
            f"{_REWARD} does not give the rewards that were paid, so goals are not relabelled; "
            "apply any wrapper of the rewards to it too, or pass hindsight=False (--no-hindsight)"
        )
        return False

    def _computed(self, name: str, *goals: Array) -> Array:
        achieved, desired = (spaces.unflatten(self._space, rows, iter(())) for rows in goals)
        call = partial(_call, name, self._takes_batches[name], achieved, desired)
        (result,) = self._members.map(call, [0])
        return checks.numeric(name, result).reshape(len(goals[0]))


def _asked(envs: Envs) -> Members:
    """A batched simulator has no members, and answers itself."""
    return envs.members if envs.members.count else Members([envs.env])


def _has(name: str, env: Any) -> bool:
    return any(callable(getattr(layer, name, None)) for layer in layers_of(env))


def _call(name: str, takes_batches: bool, achieved: Array, desired: Array, env: Any) -> Any:
    method = next(getattr(layer, name) for layer in layers_of(env) if hasattr(layer, name))
    infos = np.array([{} for _ in achieved])
    if takes_batches:
        return method(achieved, desired, infos)
    return list(map(method, achieved, desired, infos))
