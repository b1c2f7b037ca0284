"""Layers as frozen settings, whose arithmetic is in the engines. A *tower* is a tuple of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array

Shape = tuple[int, ...]
Nonlinearity = str | Callable[[Any], Any]

NONLINEARITIES = ("identity", "relu", "tanh", "sigmoid")
RMS_EPSILON = 1e-6


class Layer:
    """Maps flat rows to rows of ``outputs`` numbers, and then applies ``activation`` to each.

    A layer that changes the rows' width also has ``inputs``.
    """

    outputs: int
    activation: Nonlinearity = "identity"

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each parameter array."""
        return []

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        return []


Tower = tuple[Layer, ...]


@dataclass(frozen=True)
class Dense(Layer):
    """``x @ weights + bias``."""

    inputs: int
    outputs: int
    activation: Nonlinearity = "identity"

    @property
    def shapes(self) -> list[Shape]:
        return [(self.inputs, self.outputs), (self.outputs,)]

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        return [glorot(rng, self.shapes[0], self.outputs), np.zeros(self.outputs)]


@dataclass(frozen=True)
class RMSNorm(Layer):
    """``x / √(mean(x²) + ε)`` along each row (Zhang and Sennrich, 2019), without a gain."""

    outputs: int
    activation: Nonlinearity = "identity"


@dataclass(frozen=True)
class Branches(Layer):
    """Begins a tower. Each of its own towers reads the next few inputs, and their outputs add up.

    They end in linear dense layers, so this is one dense layer on all their features.
    """

    towers: tuple[Tower, ...]
    outputs: int
    activation: Nonlinearity = "identity"

    @cached_property
    def spans(self) -> list[slice]:
        """The inputs of each tower."""
        widths = (getattr(tower[0], "inputs", tower[0].outputs) for tower in self.towers)
        return [slice(*pair) for pair in pairwise(accumulate(widths, initial=0))]

    @property
    def inputs(self) -> int:
        return self.spans[-1].stop

    @property
    def shapes(self) -> list[Shape]:
        return [shape for layer in chain(*self.towers) for shape in layer.shapes]

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        return [array for layer in chain(*self.towers) for array in layer.initial_params(rng)]


@dataclass(frozen=True)
class UsersNetwork(Layer):
    """A ``mean_network``, which has the methods ``initial_params`` and ``build``."""

    network: Any
    input_shape: Shape
    outputs: int

    def __post_init__(self) -> None:
        methods = ("initial_params", "build")
        if not all(callable(getattr(self.network, name, None)) for name in methods):
            raise TypeError(
                "mean_network must have the methods initial_params(rng) and build(x, params), "
                f"got {self.network!r}"
            )

    @property
    def inputs(self) -> int:
        return math.prod(self.input_shape)

    @cached_property
    def shapes(self) -> list[Shape]:
        return [array.shape for array in self.initial_params(np.random.default_rng(0))]

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        name = "each of mean_network.initial_params(rng)"
        return [checks.numeric(name, array) for array in self.network.initial_params(rng)]


def mlp(sizes: Sequence[int], activation: Nonlinearity) -> Tower:
    """Return dense layers whose ``sizes`` run from the input to the output. The last is linear."""
    *hidden, last = pairwise(sizes)
    return (*(Dense(*pair, activation) for pair in hidden), Dense(*last))


def glorot(rng: np.random.Generator, shape: Shape, fan_out: int) -> Array:
    """Draw uniform initial weights (Glorot and Bengio, 2010), with a row for each input."""
    limit = math.sqrt(6 / (shape[0] + fan_out))
    return rng.uniform(-limit, limit, shape)


def checked_nonlinearity(name: str, value: Any) -> Nonlinearity:
    """Return a function or one of `NONLINEARITIES`. "rectify" is rllab's name for "relu"."""
    if callable(value):
        return value
    checks.choice(f"{name}, if not a function,", value, (*NONLINEARITIES, "rectify"))
    return "relu" if value == "rectify" else value
