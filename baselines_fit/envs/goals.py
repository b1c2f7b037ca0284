"""Goal environments, which can say what any pair of an achieved and a desired goal would pay."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import warn
from ..parallel.group import Group, together
from . import spaces
from .base import Envs
from .collector import Rollout
from .nested import map_nested
from .wrappers import Members, layers_of

_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"
_is_close = partial(np.isclose, rtol=1e-3, atol=1e-5)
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
        self.is_trusted = True  # Whether it has always given the rewards that were paid.
        self._whole_space = envs.space

        # A number of rows that no goal has among its axes shows whether a method takes batches.
        first = spaces.flatten(envs.space, envs.observations, "observations")[0]
        rows = np.tile(first, (len(self.desired) + 1, 1))
        achieved, desired = rows[:, self.achieved], rows[:, self.desired]
        self._takes_batches: dict[str, bool] = {}
        self._try(_REWARD, achieved, desired)
        if self._members.map(partial(_has, _TERMINATED), [0])[0]:
            try:
                self._try(_TERMINATED, achieved, desired)
            except NotImplementedError:  # A base class only declares it.
                del self._takes_batches[_TERMINATED]
        self.best_reward = self.rewards(achieved, achieved)[0]

    def rewards(self, achieved: Array, desired: Array) -> Array:
        return self._computed(_REWARD, achieved, desired)

    def terminated(self, achieved: Array, desired: Array) -> Array:
        if _TERMINATED not in self._takes_batches:
            return np.zeros(len(achieved), bool)
        return self._computed(_TERMINATED, achieved, desired) != 0

    def check(self, steps: Rollout, group: Group) -> None:
        """Stop trusting it once a step pays something else, as under a wrapper of the rewards."""
        if not self.is_trusted:
            return
        if group.allreduce(int(together(group, partial(self._differs, steps)))):
            self.is_trusted = False
            warn(
                f"{_REWARD} does not give the rewards that were paid, so goals are no longer "
                "relabelled; apply any wrapper of the rewards to it too, or pass hindsight=False "
                "(--no-hindsight)"
            )

    def state_dict(self) -> dict[str, Array]:
        return {"is_trusted": np.array(self.is_trusted)}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self.is_trusted = bool(state["is_trusted"])

    def _differs(self, steps: Rollout) -> bool:
        following = map_nested(lambda part: part[steps.valid], steps.next_observations)
        rows = spaces.flatten(self._whole_space, following, "observations")
        paid = steps.rewards[steps.valid]
        finite = np.isfinite(rows).all(axis=1) & np.isfinite(paid)
        if not finite.any():
            return False
        own = self.rewards(rows[finite][:, self.achieved], rows[finite][:, self.desired])
        others = paid[finite][~_is_close(paid[finite], own)]
        # Rounding may put one step on the other side of a goal's edge.
        is_edge = len(others) == 1 and _is_close(others, np.append(own, self.best_reward)).any()
        return len(others) > 0 and not is_edge

    def _try(self, name: str, achieved: Array, desired: Array) -> None:
        self._takes_batches[name] = True
        try:
            self._computed(name, achieved, desired)
        except Exception:  # Row by row, it raises again unless the batch was the cause.
            self._takes_batches[name] = False
            self._computed(name, achieved, desired)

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
