"""Action spaces, and the way from a policy's outputs to what an environment takes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checks import Array
from ..networks.gaussian import log_density

_LARGEST_BOUND = 1e6  # A Box that is wider stands for an unbounded one.


def describe_actions(space: Any) -> dict[str, Any]:
    """Give the space as JSON, so that a saved policy needs no Gymnasium."""
    if isinstance(space, dict):
        return space
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Discrete" in kinds:
        return {"choices": int(space.n), "start": int(space.start)}
    if "Box" in kinds and space.dtype.kind == "f":
        return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    raise ValueError(
        f"the action space {space} is not supported; wrap the environment so that it takes a "
        "Discrete or a Box of floats, as gymnasium.wrappers.TransformAction can"
    )


@dataclass(frozen=True)
class CategoricalActions:
    """A categorical policy. An action is kept one-hot."""

    width: int
    start: int

    def noise(self, rng: np.random.Generator) -> Array:
        # The greatest of logits plus Gumbel noise is a draw from their softmax.
        return rng.gumbel(size=self.width)

    def draw(self, logits: Array, log_std: Array, noise: Any) -> Array:
        action = np.zeros(self.width)
        action[(logits + noise).argmax()] = 1
        return action

    def for_environment(self, action: Array) -> Any:
        return self.start + int(action.argmax())

    def entropy(self, logits: Array, log_std: Array) -> Array:
        log_p = _log_softmax(logits)
        return -(np.exp(log_p) * log_p).sum(axis=1)

    def log_prob(self, logits: Array, log_std: Array, actions: Array) -> Array:
        return (_log_softmax(logits) * actions).sum(axis=1)


def _log_softmax(logits: Array) -> Array:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


class GaussianActions:
    """A Gaussian policy. An action is kept unclipped, in units in which the bounds are ±1."""

    def __init__(self, low: Any, high: Any, dtype: str) -> None:
        self._shape = np.shape(low)
        self._dtype = dtype
        self._low = np.ravel(low)
        self._high = np.ravel(high)
        self.width = math.prod(self._shape)
        # An unbounded action is kept in the environment's own units.
        bounded = np.maximum(np.abs(self._low), np.abs(self._high)) < _LARGEST_BOUND
        low = np.where(bounded, self._low, -1)
        high = np.where(bounded, self._high, 1)
        self._centre = (high + low) / 2
        self._half_range = (high - low) / 2

    def noise(self, rng: np.random.Generator) -> Array:
        return rng.standard_normal(self.width)

    def draw(self, mean: Array, log_std: Array, noise: Any) -> Array:
        return mean + np.exp(log_std) * noise

    def for_environment(self, action: Array) -> Any:
        scaled = self._centre + self._half_range * action
        # On arrays this small, np.clip takes several times as long.
        clipped = np.minimum(np.maximum(scaled, self._low), self._high)
        return clipped.astype(self._dtype).reshape(self._shape)

    def entropy(self, mean: Array, log_std: Array) -> Array:
        return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(axis=1)

    def log_prob(self, mean: Array, log_std: Array, actions: Array) -> Array:
        return log_density(actions, mean, log_std).sum(axis=1)


def actions_for(space: dict[str, Any]) -> CategoricalActions | GaussianActions:
    if "choices" in space:
        return CategoricalActions(space["choices"], space["start"])
    return GaussianActions(**space)
