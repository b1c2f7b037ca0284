"""Networks as frozen settings. Their parameters live elsewhere, in one flat vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, Protocol

import numpy as np

from .. import checks, symbolic
from ..checks import Array

Shape = tuple[int, ...]
StdKind = Literal["none", "vector", "network", "shared"]

# The likelihood of constant targets has no maximum; this keeps 1/σ² within float32.
MIN_LOG_STD = -30.0


class Tower(Protocol):
    """A function of rows and parameter arrays."""

    @property
    def shapes(self) -> list[Shape]: ...

    @property
    def values_per_row(self) -> int:
        """Roughly how many activations one row makes."""
        ...

    def initial_params(self, rng: np.random.Generator) -> list[Array]: ...

    def build(self, x: Any, params: Sequence[Any], library: symbolic.Library) -> Any: ...


@dataclass(frozen=True)
class UsersNetwork:
    """A ``mean_network``: an object with ``initial_params(rng)`` and ``build(x, params)``."""

    network: Any
    input_shape: Shape

    def __post_init__(self) -> None:
        if not all(callable(getattr(self.network, m, None)) for m in ("initial_params", "build")):
            raise TypeError(
                "mean_network must have the methods initial_params(rng) and build(x, params), "
                f"got {self.network!r}"
            )

    @cached_property
    def shapes(self) -> list[Shape]:
        return [array.shape for array in self.initial_params(np.random.default_rng(0))]

    @property
    def values_per_row(self) -> int:
        return sum(shape[-1] for shape in self.shapes if shape)

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        name = "each of mean_network.initial_params(rng)"
        return [checks.numeric(name, array) for array in self.network.initial_params(rng)]

    def build(self, x: Any, params: Sequence[Any], library: symbolic.Library) -> Any:
        output = self.network.build(x.reshape((x.shape[0], *self.input_shape)), list(params))
        if getattr(output, "ndim", None) != 2:
            raise ValueError("mean_network.build must return a variable of shape (N, output_dim)")
        return output


@dataclass(frozen=True)
class Network:
    """Maps normalised rows to a mean and a log std.

    The flat vector holds the mean tower, then the std: a vector, a tower of its own, or nothing
    when the mean tower gives both ("shared"). The trainable parameters are always a prefix.
    """

    inputs: int
    outputs: int
    mean: Tower
    std_kind: StdKind
    std: Tower | None = None
    learn_std: bool = True
    init_std: float = 1.0

    @property
    def towers(self) -> list[Tower]:
        return [self.mean] if self.std is None else [self.mean, self.std]

    @cached_property
    def shapes(self) -> list[Shape]:
        vector = [(self.outputs,)] if self.std_kind == "vector" else []
        return [shape for tower in self.towers for shape in tower.shapes] + vector

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @cached_property
    def trainable(self) -> int:
        return self.size if self.learn_std else sum(map(math.prod, self.mean.shapes))

    @property
    def std_per_row(self) -> bool:
        return self.std_kind in ("network", "shared")

    def split(self, flat: Any) -> list[Any]:
        """Views of each parameter array, of a NumPy vector or a graph variable."""
        edges = np.cumsum([0, *map(math.prod, self.shapes)]).tolist()
        spans = zip(pairwise(edges), self.shapes, strict=True)
        return [flat[start:stop].reshape(shape) for (start, stop), shape in spans]

    def initial_params(self, rng: np.random.Generator) -> Array:
        flat = np.zeros(self.size)
        drawn = [array for tower in self.towers for array in tower.initial_params(rng)]
        for view, array in zip(self.split(flat), drawn, strict=False):
            view[...] = array
        if self.std_kind != "none":
            flat[-self.outputs :] = math.log(self.init_std)  # A vector, or a last layer's biases.
        return flat

    def build(self, x: Any, params: Sequence[Any], library: symbolic.Library) -> tuple[Any, Any]:
        """The graphs of the mean and the log std, each of shape (N, outputs)."""
        own = len(self.mean.shapes)
        mean = self.mean.build(x, params[:own], library)
        if self.std_kind == "shared":
            mean, log_std = mean[:, : self.outputs], mean[:, self.outputs :]
        elif self.std is not None:
            log_std = self.std.build(x, params[own:], library)
        else:
            log_std = library.tensor.zeros_like(mean) + (params[-1] if params[own:] else 0)
        floor = np.asarray(MIN_LOG_STD, log_std.dtype)
        return mean, library.tensor.switch(library.tensor.lt(log_std, floor), floor, log_std)
