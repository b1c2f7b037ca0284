"""A learner is a model's frozen settings and arithmetic. It keeps no state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..engines.base import Predictor
from ..optimizers.base import Optimizer
from ..optimizers.context import Context, State
from ..optimizers.objective import Objective


class Step(NamedTuple):
    """The outcome of training on one batch. It has stalled if the trust region allowed no move."""

    state: State
    loss_before: float
    loss_after: float
    kl: float = math.nan
    stalled: bool = False
    evaluations: int = 1


class Learner(ABC):
    """The part of a model that differs between models. Its methods return new states."""

    trust_region = False  # Whether the KL is limited, and `divergence` measures it.
    batchsize: int | None = None  # The most rows in a batch. None takes all of a fit's.
    subsample_factor = 1.0  # The share of the rows that a fit draws.
    reads_in_order = False  # Whether the rows are too many to shuffle between batches.
    uses_blas = True

    @abstractmethod
    def initial_state(self, rng: np.random.Generator | None) -> State:
        """Return a new model's state. Without a generator, only its shapes and dtypes count."""

    @abstractmethod
    def predictor(self, state: State, threads: int) -> Predictor:
        """Return a function that predicts raw rows from this state."""

    def matching(self, state: Mapping[str, Any]) -> Self:
        """Return the learner that a state belongs to, which is about to be loaded."""
        return self

    def rows_to_predict(self, batch: Batch) -> Array:
        """Return what the predictor takes for a batch."""
        return batch[next(iter(batch.columns))]

    def begin(self, state: State, batch: Batch, context: Context) -> State:
        """Adapt to all of a fit's rows, before its first batch."""
        return state

    @abstractmethod
    def train(self, state: State, batch: Batch, context: Context) -> Step:
        """Fit one batch of finite rows, or raise `DivergedError`."""

    def divergence(self, old: State, new: State, batch: Batch, context: Context) -> float:
        """Return the mean KL between two states' predictions."""
        return math.nan

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        """Return how many leading values of which entries make up the flat parameter vector."""
        return {name: array.size for name, array in state.items()}


def optimize(optimizer: Optimizer, objective: Objective, state: State) -> Step:
    """Run an optimiser on one batch, from the state's parameters and the optimiser's entries."""
    point, entries = optimizer.minimize(objective, state)
    # The start is measured only now, since most optimisers will have done it on their way.
    before = objective.measure(objective.origin)
    after = objective.measure(point)
    params = objective.params_at(point)
    has_trust_region = objective.step_size is not None
    return Step(
        state={**state, **entries, "params": params},
        loss_before=before.loss,
        loss_after=after.loss,
        kl=after.kl if has_trust_region else math.nan,
        stalled=has_trust_region and np.array_equal(params, objective.start),
        evaluations=objective.evaluations,
    )
