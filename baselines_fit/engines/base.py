"""The interface that both engines implement."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from ..checks import Array
from ..stats.normalization import Normalization

ADAM_BETAS = (0.9, 0.999)
# Adam's moments below this become 0: dead units decay into denormals, which are very slow.
ADAM_FLOOR = 1e-30


def input_limit(clip: float | None, dtype: np.dtype) -> float:
    """Where prediction clips normalised inputs; a finite row must not overflow on the way."""
    return min(math.inf if clip is None else clip, float(np.finfo(dtype).max) / 1e8)


class Head(IntEnum):
    """The loss of one row, given the network's outputs."""

    LIKELIHOOD = 0  # -log N(y; mean, std)
    GAUSSIAN_SURROGATE = 1  # -advantage * p(y) / p_old(y)
    CATEGORICAL_SURROGATE = 2  # The same, with the mean as logits and y one-hot.


@dataclass(frozen=True)
class Block:
    """Normalised rows in the working dtype and C order."""

    x: Array
    y: Array
    weights: Array | None = None
    advantages: Array | None = None
    old_mean: Array | None = None
    old_log_std: Array | None = None  # One row, where the std does not depend on the input.

    def rows(self, positions: slice | Array) -> "Block":
        per_row = {k: a for k, a in vars(self).items() if a is not None and len(a) == len(self.x)}
        return replace(self, **{name: array[positions] for name, array in per_row.items()})


class Sums(NamedTuple):
    """Weighted sums over rows. The gradient is of loss + penalty × KL, in the trainable prefix."""

    loss: float
    kl: float
    gradient: Array | None


class Prediction(NamedTuple):
    """Float64, in the targets' units. Rows that were not finite are NaN, and counted."""

    mean: Array
    log_std: Array  # No rows, unless asked for.
    bad_rows: int


class Minibatches(NamedTuple):
    """Step k trains on the rows ``order[edges[k]:edges[k + 1]]`` of the block.

    ``schedule[k]`` holds the divisor of the gradient's sum, the step size and epsilon, the last
    two with Adam's bias corrections folded in.
    """

    block: Block
    order: Array
    edges: Array
    schedule: Array


Predictor = Callable[[Array, bool], Prediction]
Reduce = Callable[[Array], Array]


class Descent(Protocol):
    """Adam's working copy of the parameters and both moments."""

    def run(self, minibatches: Minibatches, reduce: Reduce | None) -> None:
        """Take the steps, with ``reduce`` between each gradient and its update."""
        ...

    def result(self) -> tuple[Array, Array, Array]: ...


class Engine(Protocol):
    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        """A function of raw rows, and of whether to give the log std."""
        ...

    def sums(
        self, params: Array, block: Block, head: Head, penalty: float | None, threads: int
    ) -> Sums:
        """With ``penalty=None``, no gradient. The KL is 0 for a block with no old outputs."""
        ...

    def fisher_product(
        self, params: Array, block: Block, head: Head, vector: Array, threads: int
    ) -> Array:
        """The weighted sum of each row's Fisher matrix, times a vector of the trainable length."""
        ...

    def descent(
        self, start: tuple[Array, Array, Array], head: Head, max_norm: float, threads: int
    ) -> Descent: ...
