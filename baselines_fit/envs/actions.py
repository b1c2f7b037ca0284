"""Action spaces, and the way between a draw of a policy's distribution and an environment's action.

A space is kept as JSON, so that a saved policy needs no Gymnasium: {"low", "high", "dtype"} for
numbers, {"choices", "start"} for choices, and {"dict": {key: space}} or {"tuple": spaces}.

A policy keeps an action as one row: its numbers, and then its choices as one-hot vectors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .. import checks, limits
from ..checks import Array
from ..compiling.deferred import deferred_kernel
from . import spaces
from .wrappers import is_a

ActionSpace = dict[str, Any]

# Bounds of ± the first, or any bound past the second, are how people write that there is none.
_NO_BOUNDS = 1e9
_NO_BOUND = 1e30


def describe_actions(space: Any) -> ActionSpace:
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
    if is_a(space, "Box") and space.dtype.kind in "fiu":
        return {"low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    if is_a(space, "Tuple") and space.spaces:
        return {"tuple": list(map(describe_actions, space.spaces))}
    if is_a(space, "Dict") and space.spaces and all(isinstance(key, str) for key in space.spaces):
        return {"dict": {key: describe_actions(part) for key, part in space.spaces.items()}}
    raise ValueError(
        f"the action space {space} is not supported; wrap the environment so that it takes a Box, "
        "a Discrete, a MultiDiscrete or a MultiBinary, or a Tuple of those or a Dict with text "
        "keys, as gymnasium.wrappers.TransformAction can"
    )


def _width_of(space: Any) -> int:
    if is_a(space, "Dict", "Tuple"):
        return sum(map(_width_of, space.values() if is_a(space, "Dict") else space))
    if is_a(space, "Discrete", "MultiDiscrete"):
        return sum(np.ravel(space.n if is_a(space, "Discrete") else space.nvec).tolist())
    return math.prod(getattr(space, "shape", None) or ())


class Actions(ABC):
    """The methods take and give arrays with a row for each action, nested as the space is."""

    width: int  # This counts the columns of a kept action.
    numbers: int  # So many of those are numbers.
    sizes: tuple[int, ...]  # Each independent choice is among so many.

    @abstractmethod
    def for_environment(self, actions: Array) -> Any:
        """Return kept actions as an environment takes them."""

    @abstractmethod
    def kept(self, actions: Any, name: str) -> Array:
        """Undo `for_environment`, for actions that are `checked`."""

    @abstractmethod
    def checked(self, given: Any, leading: tuple[int, ...], name: str) -> Any:
        """Return a caller's actions, which have these leading axes, as rows of the right shape."""

    @abstractmethod
    def separated(self, actions: Any) -> list[Any]:
        """Return the rows of `for_environment` as single actions."""

    @abstractmethod
    def exported(self, graph: Any, outputs: str, name: str) -> None:
        """Give an ONNX graph the most likely actions as outputs, from the means and the logits."""


class _ArrayActions(Actions):
    shape: tuple[int, ...]
    dtype: str

    def checked(self, given: Any, leading: tuple[int, ...], name: str) -> Array:
        """An action of a single number may lack its axis, or have one."""
        array = checks.numeric(name, given)
        is_single = math.prod(self.shape) == 1 and array.shape in (leading, (*leading, 1))
        if array.shape != leading + self.shape and not is_single:
            raise ValueError(f"{name} must have shape {leading + self.shape}, got {array.shape}")
        return array.reshape(math.prod(leading), *self.shape)


class CategoricalActions(_ArrayActions):
    """Independent categorical choices."""

    def __init__(self, choices: Any, start: Any, dtype: str = "int64") -> None:
        self.shape = np.shape(choices)
        self.dtype = dtype
        self.sizes = tuple(np.ravel(choices).tolist())
        self.starts = np.ravel(start).astype(np.int64)
        self.width, self.numbers = sum(self.sizes), 0
        # This is the number that each column stands for in the environment.
        self._values = np.concatenate(list(map(np.arange, self.starts, self.starts + self.sizes)))

    def for_environment(self, actions: Array) -> Array:
        _, columns = actions.nonzero()
        return self._values[columns].astype(self.dtype).reshape(len(actions), *self.shape)

    def kept(self, actions: Array, name: str) -> Array:
        space = {"discrete": list(self.sizes), "start": self.starts.tolist()}
        return spaces.one_hot(space, actions.reshape(len(actions), len(self.sizes)), name)

    def separated(self, actions: Array) -> list[Any]:
        """A Discrete action is an int."""
        return list(actions) if self.shape else actions.tolist()

    def exported(self, graph: Any, outputs: str, name: str) -> None:
        edges = pairwise(accumulate(self.sizes, initial=0))
        runs = (graph.add("Gather", outputs, np.arange(*edge), axis=1) for edge in edges)
        chosen = graph.add("Concat", *(graph.add("ArgMax", run, axis=1) for run in runs), axis=1)
        graph.output(graph.add("Add", chosen, self.starts), name, self.dtype, self.shape)


class GaussianActions(_ArrayActions):
    """Numbers, which are kept unclipped and unrounded, as distances from ``centre`` in ``unit``.

    `units_of` gives those two, and puts the bounds at ±1.
    """

    def __init__(self, low: Any, high: Any, dtype: str, units: Any) -> None:
        self.shape = np.shape(low)
        self.dtype = dtype
        self.low, self.high = np.ravel(low).astype(np.float64), np.ravel(high).astype(np.float64)
        self.width = self.numbers = math.prod(self.shape)
        self.sizes = ()
        self.centre, self.unit = np.array(units, np.float64)
        self._constants = np.array([self.centre, self.unit, self.low, self.high], np.float64)
        self._is_whole = np.dtype(dtype).kind != "f"
        self._scaled_as = np.dtype(np.float32 if dtype == "float32" else np.float64)
        self._is_plain = dtype in ("float32", "float64") and len(self.shape) == 1

    def for_environment(self, actions: Array) -> Array:
        scaled = np.empty((len(actions), self.width), self._scaled_as)
        _scale_and_clip(scaled, np.ascontiguousarray(actions, np.float64), self._constants)
        if self._is_plain:
            return scaled
        scaled = np.rint(scaled) if self._is_whole else scaled
        return scaled.astype(self.dtype, copy=False).reshape(len(actions), *self.shape)

    def kept(self, actions: Array, name: str) -> Array:
        rows = actions.reshape(len(actions), self.width)
        return (rows - self.centre) / np.where(self.unit > 0, self.unit, 1)

    def separated(self, actions: Array) -> list[Any]:
        """Each is an array, even without axes."""
        return list(actions) if self.shape else list(map(np.asarray, actions))

    def exported(self, graph: Any, outputs: str, name: str) -> None:
        actions = graph.add("Cast", outputs, to=graph.type_of("float64"))
        scaled = graph.add("Add", graph.add("Mul", actions, self.unit), self.centre)
        clipped = graph.add("Min", graph.add("Max", scaled, self.low), self.high)
        result = graph.add("Round", clipped) if self._is_whole else clipped
        graph.output(result, name, self.dtype, self.shape)


@deferred_kernel
def _scale_and_clip(scaled: Array, actions: Array, constants: Array) -> None:
    """NumPy takes several times as long on narrow rows. NaN stays NaN."""
    for part in range(constants.shape[1]):
        low, high = constants[2, part], constants[3, part]
        for row in range(len(actions)):
            value = constants[0, part] + constants[1, part] * actions[row, part]
            scaled[row, part] = low if value < low else high if value > high else value


class NestedActions(Actions):
    """A Dict or a Tuple. The numbers of all its ``parts`` come first, and then their choices."""

    def __init__(self, space: ActionSpace, units: Any) -> None:
        self._is_tuple = "tuple" in space
        self.parts: dict[Any, Actions] = {}
        self._columns: dict[Any, Array] = {}
        self.numbers, self.sizes = len(bounds_of(space)[0]), ()
        parts = spaces.parts_of(space)
        edges = accumulate((len(bounds_of(own)[0]) for own in parts.values()), initial=0)
        for (key, own), (start, stop) in zip(parts.items(), pairwise(edges), strict=True):
            span = np.arange(start, stop)
            own_units = np.array(units)[:, span].tolist() if len(span) else None
            self.parts[key] = part = actions_for(own, own_units)
            choices = self.numbers + sum(self.sizes) + np.arange(sum(part.sizes))
            self._columns[key] = np.append(span, choices)
            self.sizes += part.sizes
        self.width = self.numbers + sum(self.sizes)

    def for_environment(self, actions: Array) -> Any:
        parts = self.parts.items()
        return self._nested(part.for_environment(actions[:, self._columns[k]]) for k, part in parts)

    def kept(self, actions: Any, name: str) -> Array:
        parts = [part.kept(actions[key], f"{name}[{key!r}]") for key, part in self.parts.items()]
        return np.hstack(parts)[:, np.concatenate(list(self._columns.values())).argsort()]

    def checked(self, given: Any, leading: tuple[int, ...], name: str) -> Any:
        given = tuple(given) if isinstance(given, list) and not leading else given
        if not (isinstance(given, Mapping | tuple) and len(given) == len(self.parts)):
            raise ValueError(f"{name} must have the parts {list(self.parts)}")
        try:
            own = {key: spaces.part_at(given, key) for key in self.parts}
        except (KeyError, TypeError):
            raise ValueError(f"{name} must have the parts {list(self.parts)}") from None
        parts = self.parts.items()
        return self._nested(part.checked(own[k], leading, f"{name}[{k!r}]") for k, part in parts)

    def separated(self, actions: Any) -> list[Any]:
        columns = (part.separated(actions[key]) for key, part in self.parts.items())
        return list(map(self._nested, zip(*columns, strict=True)))

    def exported(self, graph: Any, outputs: str, name: str) -> None:
        for key, part in self.parts.items():
            own = graph.add("Gather", outputs, self._columns[key], axis=1)
            part.exported(graph, own, f"{name}/{key}")

    def _nested(self, values: Iterable[Any]) -> Any:
        return tuple(values) if self._is_tuple else dict(zip(self.parts, values, strict=True))


def actions_for(space: ActionSpace, units: Any = None) -> Actions:
    units = units or units_of(space)
    if "choices" in space:
        return CategoricalActions(**space)
    if "low" in space:
        return GaussianActions(**space, units=units)
    return NestedActions(space, units)


def bounds_of(space: ActionSpace) -> Array:
    """Return the lower and the upper bounds of all of an action's numbers, as two rows."""
    if "choices" in space:
        return np.zeros((2, 0))
    if "low" in space:
        return np.array([np.ravel(space["low"]), np.ravel(space["high"])], np.float64)
    return np.hstack(list(map(bounds_of, spaces.parts_of(space).values())))


def is_box_of_floats(space: ActionSpace) -> bool:
    return "low" in space and np.dtype(space["dtype"]).kind == "f"


def units_of(space: ActionSpace, open_unit: float = 1.0) -> list[list[float]] | None:
    """Return the centre and the unit of each of an action's numbers, if it has any.

    One that lacks a bound has the unit that is given, and starts at 0 or one unit inside its other
    bound.
    """
    low, high = bounds_of(space)
    if len(low) == 0:
        return None
    start = np.clip(0, low + open_unit, high - open_unit)
    low, high = np.where(open_parts(space), [start - open_unit, start + open_unit], [low, high])
    return [((high + low) / 2).tolist(), ((high - low) / 2).tolist()]


def open_parts(space: ActionSpace) -> Array:
    """Whether each of an action's numbers lacks a bound, so that its scale is unknown."""
    low, high = bounds_of(space)
    return (np.minimum(-low, high) >= _NO_BOUNDS) | (np.maximum(-low, high) >= _NO_BOUND)
