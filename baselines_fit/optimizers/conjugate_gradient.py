"""A natural-gradient step to the edge of the trust region, as in TRPO."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .. import checks
from ..checks import Array
from ..parallel.group import solve_on_rank_zero
from .base import Optimizer, OptimizerState, require_finite
from .objective import Objective


@dataclass(frozen=True)
class ConjugateGradientOptimizer(Optimizer):
    """Solves (F + reg_coeff I) d = g, steps by d √(2 step_size / dᵀFd), and backtracks.

    F is the Fisher matrix of ``subsample_factor`` of the rows. A step is taken once it lowers the
    loss within the trust region; with ``accept_violation`` the last try is taken regardless.
    """

    cg_iters: int = 10
    reg_coeff: float = 1e-5
    subsample_factor: float = 1.0
    backtrack_ratio: float = 0.8
    max_backtracks: int = 15
    accept_violation: bool = False

    kind = "conjugate_gradient"
    trust_region = True

    def __post_init__(self) -> None:
        self._check("cg_iters", checks.integer)
        self._check("reg_coeff", checks.number, closed="[")
        self._check("subsample_factor", checks.number, 0, 1, closed="]")
        self._check("backtrack_ratio", checks.number, 0, 1)
        self._check("max_backtracks", checks.integer)
        self._check("accept_violation", checks.flag)

    def minimize(self, objective: Objective, state: OptimizerState) -> tuple[Array, OptimizerState]:
        origin, limit = objective.origin, objective.step_size or math.inf
        start_loss, gradient = objective.differentiate(origin)
        require_finite(start_loss, gradient)
        if not gradient.any():
            return origin, state
        fisher = objective.fisher(self.subsample_factor)

        def product(vector: Array) -> Array:
            objective.evaluations += 1
            return fisher(vector) + self.reg_coeff * vector

        def solve(function: Callable[[Array], Array]) -> Array:
            from scipy.sparse.linalg import LinearOperator, cg

            # The step's length comes from the KL, so the gradient's scale can be dropped.
            matrix = LinearOperator((len(origin),) * 2, function, dtype=np.float64)
            unit = gradient / np.abs(gradient).max()
            direction = cg(matrix, unit, rtol=1e-6, maxiter=self.cg_iters)[0]
            return direction * np.sqrt(2 * limit / (direction @ function(direction)))

        step = solve_on_rank_zero(objective.group, solve, product, len(origin))
        require_finite(start_loss, step)
        for backtracks in range(self.max_backtracks):
            point = origin - self.backtrack_ratio**backtracks * step
            loss, kl, _ = objective.measure(point)
            if loss < start_loss and kl <= limit:
                return point, state
        return point if self.accept_violation else origin, state
