"""Any function of an observation, in the form that a collector takes a policy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks import Array
from ..envs.actions import Actions
from ..envs.base import Envs
from ..envs.collector import Draw
from ..envs.nested import map_nested, named_leaves


class Rule:
    """Its actions are neither scaled nor clipped, so it stands in for its `Actions` too."""

    takes_masks = False

    def __init__(self, function: Callable[[Any], Any], space: Actions, envs: Envs) -> None:
        self._function = function
        self._space = space
        self._count = envs.count
        self.actions: Any = self

    def sampler(self, rng: Any) -> Draw:
        return self._draw

    def for_environment(self, actions: list[Any]) -> Any:
        return map_nested(lambda *rows: np.concatenate(rows), *actions)

    def separated(self, actions: Any) -> list[Any]:
        return self._space.separated(actions)

    def _draw(self, observations: Any, masks: Array | None) -> tuple[Any, list[int]]:
        actions, non_finite = [], []
        for env in range(self._count):
            own = map_nested(lambda rows, env=env: rows[env].copy(), observations)
            if not all(np.isfinite(part).all() for part in named_leaves(own, "").values()):
                non_finite.append(env)
            actions.append(self._checked(self._function(own)))
        return actions, non_finite

    def _checked(self, action: Any) -> Any:
        """Return it as one row, in the space's dtypes."""
        name = "the policy's action"
        given = self._space.checked(action, (), name)
        like = self._space.for_environment(self._space.kept(given, name))
        return map_nested(_cast, given, like)


def _cast(given: Array, like: Array) -> Array:
    if like.dtype.kind != "f" and (given != np.round(given)).any():
        raise ValueError(f"the policy's action must be in whole numbers, got {given[0]}")
    return given.astype(like.dtype)
