"""Networks as frozen settings. Their parameters live elsewhere, in one flat vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, Protocol

import numpy as np

from .. import checks, symbolic
from ..checks import Array

Shape = tuple[int, ...]
StdKind = Literal["none", "vector", "network", "shared"]

# The likelihood of constant targets has no maximum; this keeps 1/σ² within float32.
MIN_LOG_STD = -30.0


class Tower(Protocol):
    """A stack of layers, as a function of rows and parameter arrays."""

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each parameter array."""
        ...

    @property
    def values_per_row(self) -> int:
        """Roughly how many activations one row makes."""
        ...

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        """Draw the parameter arrays of a new model."""
        ...

    def build(self, x: Any, params: Sequence[Any], library: symbolic.Library) -> Any:
        """Return the graph of the outputs, from variables for the rows and the parameters."""
        ...


@dataclass(frozen=True)
class UsersNetwork:
    """The tower of a ``mean_network``, which has the methods ``initial_params`` and ``build``."""

    network: Any
    input_shape: Shape

    def __post_init__(self) -> None:
        methods = ("initial_params", "build")
        if not all(callable(getattr(self.network, name, None)) for name in methods):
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
        x = x.reshape((x.shape[0], *self.input_shape))
        output = self.network.build(x, list(params))
        if getattr(output, "ndim", None) != 2:
            raise ValueError("mean_network.build must return a variable of shape (N, output_dim)")
        return output


@dataclass(frozen=True)
class Network:
    """Maps normalised rows to a mean and a log std.

    The flat vector holds the mean tower's parameters, and then the std's. The trainable parameters
    are always a prefix of it. ``std_kind`` says where the log std comes from:

    - "vector": it is one parameter for each output, the same for all rows.
    - "network": the tower ``std`` gives it.
    - "shared": the mean tower has twice the outputs, and the second half is the log std.
    - "none": there is none, and the mean holds the logits of a categorical distribution. With
      ``choices``, it holds those of several independent ones, which have these sizes.
    """

    inputs: int
    outputs: int
    mean: Tower
    std_kind: StdKind
    std: Tower | None = None
    learn_std: bool = True
    init_std: float = 1.0
    choices: tuple[int, ...] = ()

    @property
    def towers(self) -> list[Tower]:
        return [self.mean] if self.std is None else [self.mean, self.std]

    @cached_property
    def shapes(self) -> list[Shape]:
        shapes = [shape for tower in self.towers for shape in tower.shapes]
        if self.std_kind == "vector":
            shapes.append((self.outputs,))
        return shapes

    @cached_property
    def size(self) -> int:
        """The number of parameters."""
        return sum(map(math.prod, self.shapes))

    @cached_property
    def trainable(self) -> int:
        """The number of parameters that an optimiser moves."""
        return self.size if self.learn_std else sum(map(math.prod, self.mean.shapes))

    @property
    def std_per_row(self) -> bool:
        return self.std_kind in ("network", "shared")

    @property
    def convolutional(self) -> bool:
        """Whether it begins with the library's convolutions."""
        return hasattr(self.mean, "map_shapes")

    @property
    def categorical(self) -> bool:
        return self.std_kind == "none"

    @property
    def choice_edges(self) -> list[int]:
        """The output at which each categorical distribution begins, and where the last ends."""
        return list(accumulate(self.choices or (self.outputs,), initial=0))

    def split(self, flat: Any) -> list[Any]:
        """Return a view of each parameter array, from a NumPy vector or a graph variable."""
        arrays = []
        start = 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            arrays.append(flat[start:stop].reshape(shape))
            start = stop
        return arrays

    def initial_params(self, rng: np.random.Generator) -> Array:
        """Draw the flat vector of a new model, in float64."""
        flat = np.zeros(self.size)
        drawn = [array for tower in self.towers for array in tower.initial_params(rng)]
        for view, array in zip(self.split(flat), drawn, strict=False):
            view[...] = array
        if not self.categorical:
            # The flat vector ends in the log std itself, or in the biases of the layer giving it.
            flat[-self.outputs :] = math.log(self.init_std)
        return flat

    def build(self, x: Any, params: Sequence[Any], library: symbolic.Library) -> tuple[Any, Any]:
        """Return the graphs of the mean and the log std, each of shape (N, outputs)."""
        tensor = library.tensor
        mean_arrays = len(self.mean.shapes)
        mean = self.mean.build(x, params[:mean_arrays], library)
        if self.std_kind == "shared":
            log_std = mean[:, self.outputs :]
            mean = mean[:, : self.outputs]
        elif self.std is not None:
            log_std = self.std.build(x, params[mean_arrays:], library)
        elif self.std_kind == "vector":
            log_std = tensor.zeros_like(mean) + params[-1]
        else:
            log_std = tensor.zeros_like(mean)
        floor = np.asarray(MIN_LOG_STD, log_std.dtype)
        return mean, tensor.switch(tensor.lt(log_std, floor), floor, log_std)
