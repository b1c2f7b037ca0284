"""The multilayer perceptron."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..checks import Array
from ..symbolic import Library
from .activations import Nonlinearity, activate
from .network import Shape


def glorot(rng: np.random.Generator, shape: Shape, fan_in: int, fan_out: int) -> Array:
    """Draw uniform initial weights (Glorot and Bengio, 2010)."""
    limit = math.sqrt(6 / (fan_in + fan_out))
    return rng.uniform(-limit, limit, shape)


@dataclass(frozen=True)
class MLP:
    """A tower of layers ``h @ W + b``, whose last layer is linear.

    ``sizes`` runs from the input to the output. The parameters are each layer's weights and then
    its bias.
    """

    sizes: Shape
    nonlinearity: Nonlinearity

    @property
    def shapes(self) -> list[Shape]:
        shapes: list[Shape] = []
        for inputs, outputs in pairwise(self.sizes):
            shapes.append((inputs, outputs))
            shapes.append((outputs,))
        return shapes

    @property
    def values_per_row(self) -> int:
        return sum(self.sizes[1:])

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        arrays = []
        for inputs, outputs in pairwise(self.sizes):
            arrays.append(glorot(rng, (inputs, outputs), inputs, outputs))
            arrays.append(np.zeros(outputs))
        return arrays

    def build(self, x: Any, params: Sequence[Any], library: Library) -> Any:
        for layer, (weights, bias) in enumerate(zip(params[::2], params[1::2], strict=True)):
            if layer > 0:
                x = activate(self.nonlinearity, x, library.tensor)
            x = library.tensor.dot(x, weights) + bias
        return x
