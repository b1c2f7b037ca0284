"""L-BFGS inside a trust region, by a search for the KL's penalty."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .. import checks
from ..checks import Array
from .base import Optimizer
from .context import OPTIMIZER_PREFIX, State
from .lbfgs import lbfgs
from .objective import Objective

_PENALTY = OPTIMIZER_PREFIX + "penalty"


@dataclass(frozen=True)
class PenaltyLbfgsOptimizer(Optimizer):
    """L-BFGS inside a trust region, as in rllab. It is the regressors' default.

    Each try minimises loss + penalty × KL from the batch's start. The penalty is then raised if the
    KL was past the model's ``step_size``, or lowered if it was not, until the KL crosses that
    limit. The last try inside the trust region wins; with none, the parameters stay. The next
    batch starts from the last penalty. The model must have a trust region.

    Args:
        max_opt_itr: The most iterations of L-BFGS in one try.
        initial_penalty: The penalty of a new model's first try.
        min_penalty: The penalty is not lowered below this.
        max_penalty: The penalty is not raised above this.
        increase_penalty_factor: The factor that raises the penalty.
        decrease_penalty_factor: The factor that lowers the penalty.
        max_penalty_itr: The most tries for one batch.
        adapt_penalty: Whether to search at all. If False, each batch gets one try.
    """

    max_opt_itr: int = 20
    initial_penalty: float = 1.0
    min_penalty: float = 1e-2
    max_penalty: float = 1e6
    increase_penalty_factor: float = 2
    decrease_penalty_factor: float = 0.5
    max_penalty_itr: int = 10
    adapt_penalty: bool = True

    kind = "penalty_lbfgs"
    trust_region = True

    def __post_init__(self) -> None:
        self._check("max_opt_itr", checks.integer)
        self._check("initial_penalty", checks.number, closed="[")
        self._check("min_penalty", checks.number, closed="[")
        self._check("max_penalty", checks.number, self.min_penalty, closed="[")
        self._check("increase_penalty_factor", checks.number, 1)
        self._check("decrease_penalty_factor", checks.number, 0, 1)
        self._check("max_penalty_itr", checks.integer)
        self._check("adapt_penalty", checks.flag)

    def initial_state(self, size: int, dtype: str) -> State:
        """Return the first penalty, which is all that carries over between fits."""
        return {_PENALTY: np.array(self.initial_penalty)}

    def minimize(self, objective: Objective, state: State) -> tuple[Array, State]:
        """Search on one batch, and return the new trainable parameters and the last penalty."""
        max_kl = objective.step_size or math.inf
        penalty = self._bounded(float(state[_PENALTY]))
        best = objective.origin
        increasing = None  # The first try decides which way the penalty moves.
        for _ in range(self.max_penalty_itr):
            loss = replace(objective.loss, kl_penalty=penalty)
            point = lbfgs(objective, loss, self.max_opt_itr)
            kl = objective.measure(point).kl
            inside = kl < max_kl
            if inside:
                best = point
            if increasing is None or math.isnan(kl):
                increasing = not inside
            crossed = inside if increasing else not inside
            at_bound = penalty == (self.max_penalty if increasing else self.min_penalty)
            if not self.adapt_penalty or crossed or at_bound:
                break
            factor = self.increase_penalty_factor if increasing else self.decrease_penalty_factor
            penalty = self._bounded(penalty * factor)
        return best, {_PENALTY: np.array(penalty)}

    def _bounded(self, penalty: float) -> float:
        return min(max(penalty, self.min_penalty), self.max_penalty)
