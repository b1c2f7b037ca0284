"""A natural-gradient step to the edge of the trust region, as in TRPO."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .. import checks
from ..checks import Array
from ..parallel.group import solve_on_rank_zero
from .base import Optimizer, require_finite
from .context import State
from .objective import Objective


@dataclass(frozen=True)
class ConjugateGradientOptimizer(Optimizer):
    """One natural-gradient step for each batch, as in TRPO (Schulman et al., 2015).

    It solves (F + reg_coeff I) d = g, where F is the Fisher matrix and g is the gradient. It scales
    d so that the estimated KL is the model's ``step_size``, and then shortens the step until it
    lowers the loss within the trust region. The model must have a trust region.

    Args:
        cg_iters: The most iterations of conjugate gradient.
        reg_coeff: The damping that is added to the diagonal of F.
        subsample_factor: The share of the rows that F is estimated from.
        backtrack_ratio: Each try shortens the step by this factor.
        max_backtracks: The most tries.
        accept_violation: Take the last try even if it failed. Otherwise the parameters stay.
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

    def minimize(self, objective: Objective, state: State) -> tuple[Array, State]:
        """Take one step, and return the new trainable parameters. There is no state to change."""
        origin = objective.origin
        max_kl = objective.step_size or math.inf
        start_loss, gradient = objective.differentiate(origin)
        require_finite(start_loss, gradient)
        if not gradient.any():
            return origin, {}
        step = self._natural_step(objective, gradient, max_kl)
        require_finite(start_loss, step)

        for backtracks in range(self.max_backtracks):
            point = origin - self.backtrack_ratio**backtracks * step
            measured = objective.measure(point)
            if measured.loss < start_loss and measured.kl <= max_kl:
                return point, {}
        if self.accept_violation:
            return point, {}
        return origin, {}

    def _natural_step(self, objective: Objective, gradient: Array, max_kl: float) -> Array:
        """Return d √(2 max_kl / dᵀFd), where F is damped and F d = gradient."""
        size = len(gradient)
        fisher = objective.fisher(self.subsample_factor)

        def damped_fisher(vector: Array) -> Array:
            objective.evaluations += 1
            return fisher(vector) + self.reg_coeff * vector

        def solve(product: Callable[[Array], Array]) -> Array:
            from scipy.sparse.linalg import LinearOperator, cg

            matrix = LinearOperator((size, size), product, dtype=np.float64)
            # The step's length comes from the KL, so the gradient's scale can be dropped.
            scaled_gradient = gradient / np.abs(gradient).max()
            direction, _ = cg(matrix, scaled_gradient, rtol=1e-6, maxiter=self.cg_iters)
            return direction * np.sqrt(2 * max_kl / (direction @ product(direction)))

        return solve_on_rank_zero(objective.context.group, solve, damped_fisher, size)
