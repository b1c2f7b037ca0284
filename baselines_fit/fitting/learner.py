"""A learner is a model's frozen settings and arithmetic. It keeps no state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from ..checks import Array
from ..engines.base import Engine, Predictor
from ..networks.network import Network
from ..parallel.group import Group
from .rows import Rows

# A state is replaced as a whole and never edited, so rolling back is keeping the old one.
State = Mapping[str, Array]
# The ranks of a group share a state, except for the entries whose names begin with this.
OWN_PREFIX = "own."


def shared_part(state: State) -> dict[str, Array]:
    return {name: array for name, array in state.items() if not name.startswith(OWN_PREFIX)}


def own_part(state: State) -> dict[str, Array]:
    return {name: array for name, array in state.items() if name.startswith(OWN_PREFIX)}


class Context(NamedTuple):
    """What a fit lends to its learner.

    ``watcher`` is None except in a replay, where it wraps an engine to see what passes through.
    """

    group: Group
    rng: np.random.Generator
    threads: int
    watcher: Callable[[Engine, Network], Engine] | None = None

    def watched(self, engine: Engine, network: Network) -> Engine:
        """Return the engine to train with, given the learner's own."""
        return engine if self.watcher is None else self.watcher(engine, network)


class Portion(NamedTuple):
    """This rank's rows of one batch.

    ``counts`` holds each rank's number of rows. ``progress`` says from where to where in the fit
    the batch lies, on a scale from 0 to 1.
    """

    rows: Rows
    counts: Array
    progress: tuple[float, float] = (0.0, 1.0)


class Step(NamedTuple):
    """The outcome of training on one batch. It has stalled if the trust region allowed no move."""

    state: State
    loss_before: float
    loss_after: float
    kl: float = math.nan
    stalled: bool = False
    evaluations: int = 1


class DivergedError(ArithmeticError):
    """A batch of finite rows failed. Every rank raises it together."""


class LossRoseError(DivergedError):
    """The state stayed finite, but the loss ended far above its start or was not finite."""


class Learner(ABC):
    """The part of a model that differs between models. Its methods return new states."""

    # This is the number of columns that `candidates` gives.
    candidate_count: ClassVar[int] = 1

    @property
    def trust_region(self) -> bool:
        """Whether each batch's KL is limited."""
        return False

    @property
    def reads_in_order(self) -> bool:
        """Whether batches are consecutive rows, because the rows are too many to shuffle."""
        return False

    @property
    def batching(self) -> tuple[int | None, float]:
        """The rows in a batch (None for all), and the share of the rows that a fit draws."""
        return None, 1.0

    @abstractmethod
    def initial_state(self, rng: np.random.Generator | None) -> State:
        """Return a new model's state. Without a generator, only its shapes and dtypes count."""

    @abstractmethod
    def predictor(self, state: State, threads: int) -> Predictor:
        """Return a function that predicts raw rows from this state."""

    @abstractmethod
    def train(self, state: State, portion: Portion, context: Context) -> Step:
        """Fit one batch of finite rows, or raise `DivergedError`."""

    def candidates(self, state: State, threads: int) -> Callable[[Array], Array]:
        """Return a function whose columns are a baseline's values and those of its parts."""
        predict = self.predictor(state, threads)
        return lambda xs: predict(xs, False).mean

    def scored(self, state: State, means: Array, variances: Array) -> State:
        """Take in each candidate's residuals on rows that it has not been fitted to."""
        return state

    def begin(self, state: State, rows: Rows, context: Context) -> State:
        """Adapt to all of a fit's rows, before its first batch."""
        return state

    def divergence(self, old: State, new: State, rows: Rows, context: Context) -> float:
        """Return the mean KL between two states' predictions, or NaN without a trust region."""
        return math.nan

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        """Return how many leading values of which entries make up the flat parameter vector."""
        return {name: array.size for name, array in state.items()}


def non_finite_entries(state: State) -> list[str]:
    return [name for name, array in state.items() if not np.isfinite(array).all()]
