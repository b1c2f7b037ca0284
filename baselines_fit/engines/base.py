"""The interface that both engines implement."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..checks import Array
from ..stats.normalization import Normalization
from .losses import Loss

ADAM_BETAS = (0.9, 0.999)
# Adam's moments below this become 0: dead units decay into denormals, which are very slow.
ADAM_FLOOR = 1e-30


def input_limit(clip: float | None, dtype: np.dtype) -> float:
    """Return where prediction clips normalised inputs, so that no finite row overflows."""
    largest = float(np.finfo(dtype).max) / 1e8
    return min(math.inf if clip is None else clip, largest)


class InputScaling(NamedTuple):
    """Raw inputs become ``(x - mean) / std``, within ±``clip``. The arrays have a leading axis."""

    mean: Array
    std: Array
    clip: float | None


@dataclass(frozen=True)
class Block:
    """Normalised rows, in the working dtype and in C order.

    With a ``scaling``, ``x`` holds raw images instead, which the engine normalises as it goes.

    The old outputs are the network's from before the update; a KL and a surrogate are measured
    from them. ``old_log_std`` has a single row where the std does not depend on the input.
    """

    x: Array
    y: Array
    weights: Array | None = None
    advantages: Array | None = None
    old_mean: Array | None = None
    old_log_std: Array | None = None
    scaling: InputScaling | None = None

    def rows(self, positions: slice | Array) -> "Block":
        """Return a block of the rows at these positions."""

        def select(array: Array | None) -> Array | None:
            return None if array is None else array[positions]

        std_per_row = self.old_log_std is not None and len(self.old_log_std) == len(self.x)
        return Block(
            x=self.x[positions],
            y=self.y[positions],
            weights=select(self.weights),
            advantages=select(self.advantages),
            old_mean=select(self.old_mean),
            old_log_std=select(self.old_log_std) if std_per_row else self.old_log_std,
            scaling=self.scaling,
        )


class Sums(NamedTuple):
    """Weighted sums over rows.

    ``loss`` leaves out the KL penalty. ``gradient`` includes it, and covers only the trainable
    parameters.
    """

    loss: float
    kl: float
    gradient: Array | None


class Prediction(NamedTuple):
    """Outputs in float64 and in the targets' units.

    Rows that were not finite are NaN, and ``bad_rows`` counts them. ``log_std`` has no rows unless
    it was asked for.
    """

    mean: Array
    log_std: Array
    bad_rows: int


class Minibatches(NamedTuple):
    """Steps of Adam, of which step k trains on the block's rows ``order[edges[k]:edges[k + 1]]``.

    ``schedule[k]`` holds the divisor of the gradient's sum, the step size and epsilon, the last
    two with Adam's bias corrections folded in.
    """

    block: Block
    order: Array
    edges: Array
    schedule: Array

    def positions(self, step: int) -> Array:
        """Return the positions in the block of the rows that a step trains on."""
        return self.order[self.edges[step] : self.edges[step + 1]]


class AdamState(NamedTuple):
    """All of a network's parameters, and Adam's moments for the trainable ones."""

    params: Array
    first_moment: Array
    second_moment: Array


# A predictor takes raw rows, and whether to give the log std too.
Predictor = Callable[[Array, bool], Prediction]
# A reduction adds a gradient up across the ranks of a group.
Reduce = Callable[[Array], Array]


class Descent(Protocol):
    """A run of Adam, which works on its own copy of the parameters and moments."""

    def run(self, minibatches: Minibatches, reduce: Reduce | None) -> None:
        """Take the steps, with ``reduce`` between each gradient and its update."""
        ...

    def result(self) -> AdamState:
        """Return copies of the parameters and moments as they are now."""
        ...


class Engine(Protocol):
    """The arithmetic of one network. An engine keeps no parameters."""

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        """Return a function that normalises raw rows, runs the network and denormalises."""
        ...

    def sums(
        self, params: Array, block: Block, loss: Loss, threads: int, *, with_gradient: bool
    ) -> Sums:
        """Return the block's weighted sums of the loss, the KL and, if asked, the gradient."""
        ...

    def fisher_product(self, params: Array, block: Block, vector: Array, threads: int) -> Array:
        """Multiply the weighted sum of the rows' Fisher matrices by a trainable-length vector."""
        ...

    def descent(self, start: AdamState, loss: Loss, max_norm: float, threads: int) -> Descent:
        """Begin a run of Adam that clips the norm of each gradient to ``max_norm``."""
        ...
