"""Adam on minibatches."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from .. import checks
from ..checks import Array
from ..engines.base import ADAM_BETAS, AdamState, Descent, Minibatches
from .base import Optimizer, OptimizerState
from .minibatches import epochs
from .objective import Objective

EPSILON = 1e-8
# Backing off halves the step at most this often.
_MAX_HALVINGS = 20
# Once a point lies inside the trust region, this many more halvings move it towards the edge.
_REFINEMENTS = 3
# Epochs are run together up to this many rows, since each return to Python costs several steps.
_ROWS_TOGETHER = 2**14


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

    def initial_state(self, size: int, dtype: str) -> OptimizerState:
        """Return zero moments for ``size`` trainable parameters, and a step count of 0."""
        zeros = np.zeros(size, dtype)
        return _optimizer_state(zeros, zeros, steps=0)

    def minimize(self, objective: Objective, state: OptimizerState) -> tuple[Array, OptimizerState]:
        """Run the epochs on one batch, and return the new trainable parameters and moments."""
        adam = AdamState(objective.start, state["first_moment"], state["second_moment"])
        max_norm = self.max_grad_norm or math.inf
        descent = objective.engine.descent(adam, objective.loss, max_norm, objective.threads)
        max_kl = objective.step_size
        steps_taken = int(state["steps"])
        point = objective.origin
        loss = objective.measure(point).loss if self.tolerance else math.nan

        together = max(1, _ROWS_TOGETHER // int(objective.counts.sum()))
        if max_kl is not None or self.tolerance:
            together = 1

        for first in range(0, self.max_epochs, together):
            numbers = range(first, min(first + together, self.max_epochs))
            steps_taken += self._run_epochs(objective, descent, numbers, steps_taken)
            adam = descent.result()
            previous_point = point
            point = adam.params[: len(point)].astype(np.float64)
            if not (np.isfinite(point).all() and np.isfinite(adam.second_moment).all()):
                break  # The fit will see these values, and roll the batch back.
            if max_kl is not None and not _is_inside(objective, point, max_kl):
                point = _back_off(objective, previous_point, point, max_kl)
                if np.array_equal(objective.params_at(point), objective.start):
                    return point, state
                break
            if self.tolerance:
                previous_loss = loss
                loss = objective.measure(point).loss
                if abs(previous_loss - loss) < self.tolerance:
                    break
        return point, _optimizer_state(adam.first_moment, adam.second_moment, steps_taken)

    def _run_epochs(
        self, objective: Objective, descent: Descent, epoch_numbers: range, earlier_steps: int
    ) -> int:
        """Take these epochs' steps, and return how many they were."""
        group = objective.group
        reduce = group.allreduce if group.size > 1 else None
        rows = int(objective.counts.sum())
        steps = math.ceil(rows / (self.batch_size or rows))
        least_size, larger_steps = divmod(rows, steps)
        begin, end = objective.progress

        done = 0
        replacement = self.sampling == "replacement"
        for piece in epochs(objective, len(epoch_numbers), steps, replacement, self.shuffle_buffer):
            numbers = done + np.arange(len(piece.edges) - 1)
            done += len(numbers)
            whole_epochs, within_epoch = np.divmod(numbers, steps)
            rates = np.full(len(numbers), self.learning_rate)
            if self.decay == "linear":
                # The rate falls over the whole fit, of which this batch is begin to end.
                epochs_done = epoch_numbers.start + whole_epochs + within_epoch / steps
                rates *= 1 - begin - (end - begin) * epochs_done / self.max_epochs
            sizes = np.where(within_epoch < larger_steps, least_size + 1, least_size)
            schedule = step_schedule(sizes, rates, earlier_steps + numbers)
            descent.run(Minibatches(piece.block, piece.order, piece.edges, schedule), reduce)
        objective.evaluations += done
        return done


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


def step_schedule(sizes: Array, rates: Array, earlier_steps: Array) -> Array:
    """Return the schedule of `Minibatches`, from each step's rows, rate and steps before it."""
    first_correction = 1 - ADAM_BETAS[0] ** (earlier_steps + 1.0)
    second_correction = 1 - ADAM_BETAS[1] ** (earlier_steps + 1.0)
    corrected_rates = rates * np.sqrt(second_correction) / first_correction
    epsilons = EPSILON * np.sqrt(second_correction)
    return np.stack([sizes, corrected_rates, epsilons], axis=1)


def _optimizer_state(first_moment: Array, second_moment: Array, steps: int) -> OptimizerState:
    return {
        "first_moment": first_moment,
        "second_moment": second_moment,
        "steps": np.array(steps, np.int64),
    }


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
