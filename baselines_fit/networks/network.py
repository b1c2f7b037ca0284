"""Networks as frozen settings. Their parameters live elsewhere, in one flat vector."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from .. import limits
from ..checks import Array
from .categorical import Categorical
from .convolution import Image
from .gaussian import Gaussian
from .layers import Branches, Shape, Tower
from .mixed import Mixed

Distribution = Gaussian | Categorical | Mixed
StdKind = Literal["none", "vector", "network", "shared"]

# The likelihood of constant targets has no maximum; this keeps 1/σ² within float32.
MIN_LOG_STD = -30.0


@dataclass(frozen=True)
class Network:
    """Maps normalised rows to their *outputs*: the means, and then as many log stds if it has any.

    The flat vector holds the mean tower's parameters, and then the std's. The trainable parameters
    are always a prefix of it. ``std_kind`` says where the log std comes from:

    - "vector": it is one parameter for each output, the same for all rows.
    - "network": the tower ``std`` gives it.
    - "shared": the mean tower has twice the outputs, and the second half is the log std.
    - "none": there is none. As a distribution, the outputs are the logits of a categorical one, or
      with ``choices`` of several independent ones that have these sizes.

    With both a std and ``choices``, the last of the means are logits, as `Mixed` says.
    """

    inputs: int
    outputs: int
    mean: Tower
    std_kind: StdKind = "none"
    std: Tower = ()
    learn_std: bool = True
    init_std: float = 1.0
    choices: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        # The kernels check no bounds, so layers that do not fit would give wrong numbers.
        means = self.width if self.std_kind == "shared" else self.outputs
        for tower, outputs in ((self.mean, means), (self.std, self.outputs)):
            given = [self.inputs, *(layer.outputs for layer in tower)]
            taken = [*(getattr(layer, "inputs", layer.outputs) for layer in tower), outputs]
            if tower and given != taken:
                raise ValueError(f"the layers get rows of the widths {given}, and need {taken}")
        advice = "choose smaller hidden_sizes, or smaller observations"
        limits.require("a network's parameters", self.size, limits.PARAMETERS, advice)

    @cached_property
    def width(self) -> int:
        """The number of columns of the outputs."""
        return self.outputs if self.std_kind == "none" else 2 * self.outputs

    @cached_property
    def distribution(self) -> Distribution:
        if self.std_kind == "none":
            return Categorical(self.choices or (self.outputs,))
        numbers = Gaussian(self.outputs - sum(self.choices))
        return Mixed(numbers, Categorical(self.choices)) if self.choices else numbers

    @cached_property
    def shapes(self) -> list[Shape]:
        shapes = [shape for layer in self.mean + self.std for shape in layer.shapes]
        return [*shapes, (self.outputs,)] if self.std_kind == "vector" else shapes

    @cached_property
    def mean_arrays(self) -> int:
        """How many of the parameter arrays are the mean tower's."""
        return sum(len(layer.shapes) for layer in self.mean)

    @cached_property
    def size(self) -> int:
        """The number of parameters."""
        return self._edges[-1]

    @cached_property
    def trainable(self) -> int:
        """The number of parameters that an optimiser moves."""
        return self.size if self.learn_std else self._edges[self.mean_arrays]

    @property
    def std_per_row(self) -> bool:
        return self.std_kind in ("network", "shared")

    @cached_property
    def image(self) -> Image | None:
        """The layer that the mean tower begins with, if it is convolutional."""
        return self.mean[0] if isinstance(self.mean[0], Image) else None

    @cached_property
    def branches(self) -> list[tuple[slice, "Network"]]:
        """The inputs and the network of each tower in the `Branches` that it may begin with."""
        if not isinstance(first := self.mean[0], Branches):
            return []
        pairs = zip(first.spans, first.towers, strict=True)
        return [(s, Network(s.stop - s.start, first.outputs, tower)) for s, tower in pairs]

    @cached_property
    def channels(self) -> list[Array]:
        """For each image among the inputs, a matrix whose rows list each channel's inputs."""
        if self.image is not None:
            return [self.image.channels]
        return [span.start + each for span, branch in self.branches for each in branch.channels]

    @cached_property
    def _edges(self) -> list[int]:
        return list(accumulate(map(math.prod, self.shapes), initial=0))

    def split(self, flat: Any) -> list[Any]:
        """Return a view of each parameter array, from a NumPy vector or a graph variable."""
        spans = zip(pairwise(self._edges), self.shapes, strict=True)
        return [flat[start:stop].reshape(shape) for (start, stop), shape in spans]

    def initial_params(
        self, rng: np.random.Generator | None, dtype: str, last_scale: float = 1.0
    ) -> Array:
        """Draw the flat vector of a new model, or give zeros without a generator.

        ``last_scale`` multiplies the weights of the mean's last layer.
        """
        flat = np.zeros(self.size, dtype)
        if rng is None:
            return flat
        drawn = [array for layer in self.mean + self.std for array in layer.initial_params(rng)]
        arrays = self.split(flat)
        for view, array in zip(arrays, drawn, strict=False):
            view[...] = array
        if last_scale != 1:
            weights = arrays[self.mean_arrays - 2]
            weights[...] = weights * last_scale if last_scale else 0
        if self.std_kind != "none":
            # The flat vector ends in the log std itself, or in the biases of the layer giving it.
            flat[-self.outputs :] = math.log(self.init_std)
        return flat
