"""Adam on minibatches."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from .. import checks
from ..checks import Array
from ..engines.base import ADAM_BETAS, Descent, Minibatches
from .base import Optimizer, OptimizerState
from .minibatches import epoch
from .objective import Objective

EPSILON = 1e-8
_HALVINGS, _REFINEMENTS = 20, 3


@dataclass(frozen=True)
class AdamOptimizer(Optimizer):
    """Adam (Kingma and Ba, Algorithm 1). Its moments carry over from one fit to the next.

    It stops early once an epoch changes the loss by less than ``tolerance``, or leaves the trust
    region; then it backs off along that epoch's step.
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
        return self.shuffle_buffer is not None

    def initial_state(self, size: int, dtype: str) -> OptimizerState:
        zeros = np.zeros(size, dtype)
        return {"first_moment": zeros, "second_moment": zeros, "steps": np.array(0, np.int64)}

    def minimize(self, objective: Objective, state: OptimizerState) -> tuple[Array, OptimizerState]:
        start = (objective.start, state["first_moment"], state["second_moment"])
        max_norm = self.max_grad_norm or math.inf
        descent = objective.engine.descent(start, objective.head, max_norm, objective.threads)
        point, limit, taken = objective.origin, objective.step_size, int(state["steps"])
        loss = objective.measure(point).loss if self.tolerance else math.nan
        for number in range(self.max_epochs):
            taken += self._run_epoch(objective, descent, number, taken)
            params, first, second = descent.result()
            previous, point = point, params[: len(point)].astype(np.float64)
            if not (np.isfinite(point).all() and np.isfinite(second).all()):
                break
            if limit is not None and not objective.measure(point).kl <= limit:
                point = _back_off(objective, previous, point, limit)
                if np.array_equal(objective.params_at(point), objective.start):
                    return point, state
                break
            if self.tolerance:
                last_loss, loss = loss, objective.measure(point).loss
                if abs(last_loss - loss) < self.tolerance:
                    break
        steps = np.array(taken, np.int64)
        return point, {"first_moment": first, "second_moment": second, "steps": steps}

    def _run_epoch(self, objective: Objective, descent: Descent, number: int, taken: int) -> int:
        rows, group = int(objective.counts.sum()), objective.group
        steps = math.ceil(rows / (self.batch_size or rows))
        begin, end = objective.progress
        done = 0
        for block, order, edges in epoch(
            objective, steps, self.sampling == "replacement", self.shuffle_buffer
        ):
            step = np.arange(done, done := done + len(edges) - 1)
            rate = np.full(len(step), self.learning_rate)
            if self.decay == "linear":
                rate *= 1 - begin - (end - begin) * (number + step / steps) / self.max_epochs
            sizes = rows // steps + (step < rows % steps)
            schedule = step_schedule(sizes, rate, taken + step)
            reduce = group.allreduce if group.size > 1 else None
            descent.run(Minibatches(block, order, edges, schedule), reduce)
        objective.evaluations += steps
        return steps


@dataclass(frozen=True)
class FirstOrderOptimizer(AdamOptimizer):
    """Adam with rllab's defaults."""

    max_epochs: int = 1000
    batch_size: int | None = 32
    _: KW_ONLY
    tolerance: float = 1e-6


def step_schedule(sizes: Array, rates: Array, earlier_steps: Array) -> Array:
    """The schedule of `Minibatches`, from each step's rows, rate and count of steps before it."""
    first, second = (1 - beta ** (earlier_steps + 1.0) for beta in ADAM_BETAS)
    return np.stack([sizes, rates * np.sqrt(second) / first, EPSILON * np.sqrt(second)], axis=1)


def _back_off(objective: Objective, inside: Array, outside: Array, limit: float) -> Array:
    """Bisect towards the edge of the trust region, and stay inside it."""
    found = 0
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        within = objective.measure(middle).kl <= limit
        inside, outside = (middle, outside) if within else (inside, middle)
        found += within or found > 0
        if found > _REFINEMENTS:
            break
    return inside
