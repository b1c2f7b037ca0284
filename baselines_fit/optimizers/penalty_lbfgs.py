"""L-BFGS inside a trust region, by a search for the KL's penalty."""

import math
from dataclasses import dataclass

import numpy as np

from .. import checks
from ..checks import Array
from .base import Optimizer, OptimizerState
from .lbfgs import lbfgs
from .objective import Objective


@dataclass(frozen=True)
class PenaltyLbfgsOptimizer(Optimizer):
    """Minimises loss + penalty × KL, scaling the penalty until the KL crosses the step size.

    The last try inside the trust region wins, and the next batch starts from the last penalty.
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

    def initial_state(self, size: int, dtype: str) -> OptimizerState:
        return {"penalty": np.array(self.initial_penalty)}

    def minimize(self, objective: Objective, state: OptimizerState) -> tuple[Array, OptimizerState]:
        limit = objective.step_size or math.inf
        penalty, best, growing = self._bounded(float(state["penalty"])), objective.origin, None
        for _ in range(self.max_penalty_itr):
            point = lbfgs(objective, penalty, self.max_opt_itr)
            kl = objective.measure(point).kl
            inside = kl < limit
            if inside:
                best = point
            if growing is None or math.isnan(kl):
                growing = not inside
            at_bound = penalty == (self.max_penalty if growing else self.min_penalty)
            if not self.adapt_penalty or inside == growing or at_bound:
                break
            factor = self.increase_penalty_factor if growing else self.decrease_penalty_factor
            penalty = self._bounded(penalty * factor)
        return best, {"penalty": np.array(penalty)}

    def _bounded(self, penalty: float) -> float:
        return min(max(penalty, self.min_penalty), self.max_penalty)
