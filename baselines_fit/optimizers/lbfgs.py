"""L-BFGS on the whole batch."""

from dataclasses import dataclass

import numpy as np

from .. import checks
from ..checks import Array
from ..parallel.group import solve_on_rank_zero
from .base import Optimizer, OptimizerState, require_finite
from .objective import Objective


@dataclass(frozen=True)
class LbfgsOptimizer(Optimizer):
    """SciPy's L-BFGS-B for at most ``max_opt_itr`` iterations. It has no trust region."""

    max_opt_itr: int = 20

    kind = "lbfgs"
    trust_region = False

    def __post_init__(self) -> None:
        self._check("max_opt_itr", checks.integer)

    def minimize(self, objective: Objective, state: OptimizerState) -> tuple[Array, OptimizerState]:
        return lbfgs(objective, 0.0, self.max_opt_itr), state


def lbfgs(objective: Objective, penalty: float, iterations: int) -> Array:
    """Minimise loss + penalty × KL from the objective's origin."""
    from scipy.optimize import fmin_l_bfgs_b

    first: list[tuple[float, Array]] = []

    def evaluate(point: Array) -> tuple[float, Array]:
        value, gradient = objective.differentiate(point, penalty)
        if not first:
            first.append((value, gradient))
        if np.isfinite(value) and np.isfinite(gradient).all():
            return value, gradient
        # At a NaN SciPy gives up. Above the start, it shortens the step and goes on.
        return first[0][0] + max(1.0, abs(first[0][0])), np.zeros_like(gradient)

    def solve(function: object) -> Array:
        return fmin_l_bfgs_b(function, objective.origin, maxiter=iterations)[0]

    point = solve_on_rank_zero(objective.group, solve, evaluate, len(objective.origin))
    require_finite(*first[0])
    return point
