"""Any function of an observation, in the form that a collector takes a policy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..checks import Array
from ..envs.actions import Actions
from ..envs.collector import Draw
from ..envs.nested import concatenated, map_nested, named_leaves

_NAME = "the policy's action"


class _AsGiven:
    """A rule's actions are neither scaled nor clipped. They are kept as a list of single rows."""

    def __init__(self, space: Actions) -> None:
        self.separated = space.separated

    def for_environment(self, actions: list[Any]) -> Any:
        return concatenated(actions)


class Rule:
    takes_masks = False

    def __init__(self, function: Callable[[Any], Any], space: Actions, envs: int) -> None:
        self._function = function
        self._space = space
        self._envs = envs
        self.actions: Any = _AsGiven(space)
        # This stands in after an observation that is not finite, and shows the space's dtypes.
        first_choices = [np.eye(1, size) for size in space.sizes]
        centres = np.zeros((1, space.numbers))
        self._plain = space.for_environment(np.hstack([centres, *first_choices]))

    def sampler(self, rng: Any) -> Draw:
        return self._draw

    def _draw(self, observations: Any, masks: Array | None) -> tuple[Any, list[int]]:
        actions, non_finite = [], []
        for env in range(self._envs):
            own = map_nested(lambda rows, env=env: rows[env].copy(), observations)
            if all(np.isfinite(part).all() for part in named_leaves(own, "").values()):
                given = self._space.checked(self._function(own), (), _NAME)
                self._space.kept(given, _NAME)  # This refuses a choice that the space lacks.
                actions.append(map_nested(_cast, given, self._plain))
            else:
                actions.append(self._plain)
                non_finite.append(env)
        return actions, non_finite


def _cast(given: Array, like: Array) -> Array:
    with np.errstate(all="ignore"):
        cast = given.astype(like.dtype)
    if not (np.isfinite(cast) if like.dtype.kind == "f" else cast == given).all():
        raise ValueError(f"{_NAME} must be finite, and fit its {like.dtype}, got {given[0]}")
    return cast
