"""A learner is a model's frozen settings and arithmetic. It keeps no state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from ..checks import Array
from ..engines.base import Predictor
from ..parallel.group import Group
from .rows import Rows

# Replaced as a whole, never edited: rolling back is keeping the old one.
State = Mapping[str, Array]
# The ranks of a group share a state, except for the entries whose names begin with this.
OWN_PREFIX = "own."


def shared_part(state: State) -> dict[str, Array]:
    return {name: array for name, array in state.items() if not name.startswith(OWN_PREFIX)}


def own_part(state: State) -> dict[str, Array]:
    return {name: array for name, array in state.items() if name.startswith(OWN_PREFIX)}


class Context(NamedTuple):
    group: Group
    rng: np.random.Generator
    threads: int


class Portion(NamedTuple):
    """This rank's rows of one batch, each rank's count, and the part of the fit that it is."""

    rows: Rows
    counts: Array
    progress: tuple[float, float] = (0.0, 1.0)


class Step(NamedTuple):
    state: State
    loss_before: float
    loss_after: float
    kl: float = math.nan
    stalled: bool = False
    evaluations: int = 1


class DivergedError(ArithmeticError):
    """A batch of finite rows failed. Every rank raises it together."""


class Learner(ABC):
    candidate_count: ClassVar[int] = 1

    @property
    def trust_region(self) -> bool:
        return False

    @property
    def reads_in_order(self) -> bool:
        return False

    @property
    def batching(self) -> tuple[int | None, float]:
        """The rows in a batch, and the share of the rows that a fit draws."""
        return None, 1.0

    @abstractmethod
    def initial_state(self, rng: np.random.Generator | None) -> State:
        """Without a generator, only the shapes and dtypes count."""

    @abstractmethod
    def predictor(self, state: State, threads: int) -> Predictor: ...

    @abstractmethod
    def train(self, state: State, portion: Portion, context: Context) -> Step:
        """Fit one batch of finite rows."""

    def candidates(self, state: State, threads: int) -> Callable[[Array], Array]:
        """A baseline's predictions as columns: its own, then those of any parts that it blends."""
        predict = self.predictor(state, threads)
        return lambda xs: predict(xs, False).mean

    def scored(self, state: State, means: Array, variances: Array) -> State:
        """Take in each candidate's residuals on rows that it has not been fitted to."""
        return state

    def begin(self, state: State, rows: Rows, context: Context) -> State:
        """Adapt to all of a fit's rows, before its first batch."""
        return state

    def divergence(self, old: State, new: State, rows: Rows, context: Context) -> float:
        """The mean KL between two states' predictions, where there is a trust region."""
        return math.nan

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        """How much of which arrays, joined, makes the flat parameter vector."""
        return {name: array.size for name, array in state.items()}


def non_finite_entries(state: State) -> list[str]:
    return [name for name, array in state.items() if not np.isfinite(array).all()]
