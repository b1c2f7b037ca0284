"""Action spaces, and the way from a draw of a policy's distribution to what an environment takes.

Each method here takes and gives arrays with a row for each action.
"""

import math
from typing import Any

import numpy as np

from .. import limits
from ..checks import Array
from ..compiling.deferred import deferred_kernel
from .wrappers import is_a

# Bounds of ± the first, or any bound past the second, are how people write that there is none.
_NO_BOUNDS = 1e9
_NO_BOUND = 1e30


def describe_actions(space: Any) -> dict[str, Any]:
    """Give the space as JSON, so that a saved policy needs no Gymnasium."""
    if isinstance(space, dict):
        return space
    limits.require("an action's numbers or choices", _width_of(space), limits.CHOICES)
    if is_a(space, "Discrete"):
        return {"choices": int(space.n), "start": int(space.start)}
    if is_a(space, "MultiDiscrete"):
        sizes = space.nvec.tolist()
        return {"choices": sizes, "start": space.start.tolist(), "dtype": space.dtype.name}
    if is_a(space, "MultiBinary"):
        zeros = np.zeros(space.shape, int)
        return {"choices": (zeros + 2).tolist(), "start": zeros.tolist(), "dtype": space.dtype.name}
    if is_a(space, "Box") and space.dtype.kind == "f":
        return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    raise ValueError(
        f"the action space {space} is not supported; wrap the environment so that it takes a "
        "Discrete or a Box of floats, a MultiDiscrete or a MultiBinary, as "
        "gymnasium.wrappers.TransformAction can"
    )


def _width_of(space: Any) -> int:
    if is_a(space, "Discrete", "MultiDiscrete"):
        return sum(np.ravel(space.n if is_a(space, "Discrete") else space.nvec).tolist())
    return math.prod(getattr(space, "shape", None) or ())


class CategoricalActions:
    """Independent categorical choices. An action is kept as their one-hot vectors, end to end."""

    def __init__(self, choices: Any, start: Any, dtype: str = "int64") -> None:
        self.shape = np.shape(choices)
        self.dtype = dtype
        self.sizes = tuple(np.ravel(choices).tolist())
        self.starts = np.ravel(start).astype(np.int64)
        self.width = sum(self.sizes)
        self.first_columns = np.cumsum([0, *self.sizes[:-1]])
        # This is the number that each column stands for in the environment.
        self._numbers = np.concatenate(list(map(np.arange, self.starts, self.starts + self.sizes)))

    def for_environment(self, actions: Array) -> Array:
        _, columns = actions.nonzero()
        return self._numbers[columns].astype(self.dtype).reshape(len(actions), *self.shape)

    def separated(self, actions: Array) -> list[Any]:
        """Return the rows of `for_environment` as single actions. A Discrete one is an int."""
        return list(actions) if self.shape else actions.tolist()

    def exported(self, graph: Any, choices: str) -> str:
        """Do as `for_environment` in an ONNX graph."""
        return graph.add("Add", choices, self.starts)


class GaussianActions:
    """A Gaussian policy. An action is kept unclipped, as its distance from ``centre`` in ``unit``.

    `units_of` gives those two, and puts the bounds at ±1.
    """

    def __init__(self, low: Any, high: Any, dtype: str, units: Any) -> None:
        self.shape = np.shape(low)
        self.dtype = dtype
        self.low = np.ravel(low)
        self.high = np.ravel(high)
        self.width = math.prod(self.shape)
        self.centre, self.unit = np.array(units, np.float64)
        self._constants = np.array([self.centre, self.unit, self.low, self.high], np.float64)

    def for_environment(self, actions: Array) -> Array:
        scaled = np.array(actions, np.float64, order="C")
        _scale_and_clip(scaled, self._constants)
        return scaled.astype(self.dtype, copy=False).reshape(len(actions), *self.shape)

    def separated(self, actions: Array) -> list[Any]:
        """Return the rows of `for_environment` as single actions, each of which is an array."""
        return list(actions) if self.shape else list(map(np.asarray, actions))

    def exported(self, graph: Any, actions: str) -> str:
        """Do as `for_environment` in an ONNX graph."""
        actions = graph.add("Cast", actions, to=graph.type_of("float64"))
        scaled = graph.add("Add", graph.add("Mul", actions, self.unit), self.centre)
        return graph.add("Min", graph.add("Max", scaled, self.low), self.high)


@deferred_kernel
def _scale_and_clip(actions: Array, constants: Array) -> None:
    """NumPy takes several times as long on narrow rows. NaN stays NaN."""
    for part in range(constants.shape[1]):
        low, high = constants[2, part], constants[3, part]
        for row in range(len(actions)):
            value = constants[0, part] + constants[1, part] * actions[row, part]
            actions[row, part] = low if value < low else high if value > high else value


Actions = CategoricalActions | GaussianActions


def actions_for(space: dict[str, Any], units: Any) -> Actions:
    if "choices" in space:
        return CategoricalActions(**space)
    return GaussianActions(**space, units=units)


def units_of(space: dict[str, Any], open_unit: float = 1.0) -> list[list[float]] | None:
    """Return the centre and the unit of each part of an action in a Box.

    A part that lacks a bound has the unit that is given, and starts at 0 or one unit inside its
    other bound.
    """
    if "choices" in space:
        return None
    low, high, is_open = np.ravel(space["low"]), np.ravel(space["high"]), open_parts(space)
    start = np.clip(0, low + open_unit, high - open_unit)
    low, high = np.where(is_open, [start - open_unit, start + open_unit], [low, high])
    return [((high + low) / 2).tolist(), ((high - low) / 2).tolist()]


def open_parts(space: dict[str, Any]) -> Array:
    """Whether each part of an action lacks a bound, so that its scale is unknown."""
    low, high = np.ravel(space.get("low", ())), np.ravel(space.get("high", ()))
    return (np.minimum(-low, high) >= _NO_BOUNDS) | (np.maximum(-low, high) >= _NO_BOUND)
