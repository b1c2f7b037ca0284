"""Adam on minibatches."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from .. import checks
from ..checks import Array
from .base import Optimizer
from .context import State
from .descent import SECOND_MOMENT, Schedule, adam_entries, descend
from .minibatches import epochs
from .objective import Objective

# Backing off halves the step at most this often.
_MAX_HALVINGS = 20
# Once a point lies inside the trust region, this many more halvings move it towards the edge.
_REFINEMENTS = 3
# Epochs are run together up to this many rows, since each return to Python costs several steps.
_ROWS_TOGETHER = 2**17


@dataclass(frozen=True)
class AdamOptimizer(Optimizer):
    """Adam on minibatches (Kingma and Ba, 2015, Algorithm 1).

    Its moments carry over from one fit to the next. It works with or without a trust region. With
    one, it measures the KL after each epoch; once that is past the model's ``step_size``, it backs
    off along that epoch's step and stops.

    Args:
        learning_rate: The size of Adam's steps.
        max_epochs: The most passes over each batch of rows.
        batch_size: The most rows in a minibatch, over all workers. None takes all the rows.
        tolerance: Stop once an epoch changes the mean loss by less than this.
        decay: "linear" takes the learning rate to zero within each fit. None keeps it constant.
        max_grad_norm: Scale down any minibatch's gradient whose norm is larger than this.
        sampling: "shuffle" visits each row once in an epoch. "replacement" draws every minibatch
            independently.
        shuffle_buffer: Read the rows in order, and shuffle only within this many of them, so that
            a memory-mapped file trains in constant memory. None shuffles all the rows.
    """

    learning_rate: float = 1e-3
    max_epochs: int = 10
    batch_size: int | None = 256
    _: KW_ONLY
    tolerance: float = 0.0
    decay: str | None = None
    max_grad_norm: float | None = None
    sampling: str = "shuffle"
    shuffle_buffer: int | None = None

    kind = "adam"

    def __post_init__(self) -> None:
        self._check("learning_rate", checks.number, closed="[")
        self._check("max_epochs", checks.integer)
        self._check("batch_size", checks.optional_integer)
        self._check("tolerance", checks.number, closed="[")
        self._check("decay", checks.choice, (None, "linear"))
        self._check("max_grad_norm", checks.optional_number)
        self._check("sampling", checks.choice, ("shuffle", "replacement"))
        self._check("shuffle_buffer", checks.optional_integer)

    @property
    def reads_in_order(self) -> bool:
        """Whether the rows are read in order, which they are with a ``shuffle_buffer``."""
        return self.shuffle_buffer is not None

    def initial_state(self, size: int, dtype: str) -> State:
        """Return zero moments for ``size`` trainable parameters, and a step count of 0."""
        return adam_entries(size, dtype)

    def minimize(self, objective: Objective, state: State) -> tuple[Array, State]:
        """Run the epochs on one batch, and return the new trainable parameters and moments."""
        max_kl = objective.step_size
        point = objective.origin
        loss = objective.measure(point).loss if self.tolerance else math.nan
        together = max(1, _ROWS_TOGETHER // int(objective.context.counts.sum()))
        if max_kl is not None or self.tolerance:
            together = 1

        for first in range(0, self.max_epochs, together):
            state = self._run_epochs(
                objective, state, first, min(first + together, self.max_epochs)
            )
            previous_point = point
            point = state["params"][: len(point)].astype(np.float64)
            if not (np.isfinite(point).all() and np.isfinite(state[SECOND_MOMENT]).all()):
                break  # The fit will see these values, and roll the batch back.

            if max_kl is not None and not _is_inside(objective, point, max_kl):
                point = _back_off(objective, previous_point, point, max_kl)
                if np.array_equal(objective.params_at(point), objective.start):
                    return point, {}
                break

            if self.tolerance:
                previous_loss = loss
                loss = objective.measure(point).loss
                if abs(previous_loss - loss) < self.tolerance:
                    break
        return point, state

    def _run_epochs(self, objective: Objective, state: State, first: int, stop: int) -> State:
        context = objective.context
        total = int(context.counts.sum())
        steps = math.ceil(total / (self.batch_size or total))
        rates = np.full(2, self.learning_rate)
        if self.decay == "linear":
            # The rate falls over the whole fit, of which this batch is begin to end.
            begin, end = context.progress
            rates *= 1 - begin - (end - begin) * np.array([first, stop]) / self.max_epochs
        count = stop - first
        schedule = Schedule(steps, count, rates[0], rates[1], self.max_grad_norm or math.inf)
        rows = epochs(objective, count, steps, self.sampling == "replacement", self.shuffle_buffer)
        objective.evaluations += count * steps
        return descend(objective.engine, objective.loss, state, rows, schedule, context)


@dataclass(frozen=True)
class FirstOrderOptimizer(AdamOptimizer):
    """Adam under rllab's name and with rllab's defaults.

    It runs up to 1,000 epochs of 32 rows, and stops once an epoch changes the loss by less than
    1e-6. The arguments, and their order, are those of `AdamOptimizer`.
    """

    max_epochs: int = 1000
    batch_size: int | None = 32
    _: KW_ONLY
    tolerance: float = 1e-6


def _is_inside(objective: Objective, point: Array, max_kl: float) -> bool:
    """Say whether a point is in the trust region. One whose KL is NaN is not."""
    return objective.measure(point).kl <= max_kl


def _back_off(objective: Objective, inside: Array, outside: Array, max_kl: float) -> Array:
    """Bisect towards the edge of the trust region, and stay inside it."""
    found_inside = False
    refinements = 0
    for _ in range(_MAX_HALVINGS):
        if found_inside:
            refinements += 1
        middle = (inside + outside) / 2
        if _is_inside(objective, middle, max_kl):
            inside = middle
            found_inside = True
        else:
            outside = middle
        if refinements == _REFINEMENTS:
            break
    return inside
