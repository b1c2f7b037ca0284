"""L-BFGS on the whole batch."""

from dataclasses import dataclass

import numpy as np

from .. import checks
from ..checks import Array
from ..engines.losses import Loss
from ..parallel.group import solve_on_rank_zero
from .base import Optimizer, all_finite, require_finite
from .context import State
from .objective import Objective


@dataclass(frozen=True)
class LbfgsOptimizer(Optimizer):
    """SciPy's L-BFGS-B on each whole batch.

    It cannot keep to a trust region, so the model needs ``use_trust_region=False``.
    `PenaltyLbfgsOptimizer` is the one that can.

    Args:
        max_opt_itr: The most iterations for one batch.
    """

    max_opt_itr: int = 20

    kind = "lbfgs"
    trust_region = False

    def __post_init__(self) -> None:
        self._check("max_opt_itr", checks.integer)

    def minimize(self, objective: Objective, state: State) -> tuple[Array, State]:
        """Fit one batch, and return the new trainable parameters. There is no state to change."""
        return lbfgs(objective, objective.loss, self.max_opt_itr), {}


def lbfgs(objective: Objective, loss: Loss, iterations: int) -> Array:
    """Minimise ``loss`` from the objective's origin, and return the point that is reached."""
    from scipy.optimize import fmin_l_bfgs_b

    # SciPy's first evaluation is at the origin, and these keep its results.
    start_value = np.nan
    start_gradient = None

    def evaluate(point: Array) -> tuple[float, Array]:
        nonlocal start_value, start_gradient
        value, gradient = objective.differentiate(point, loss)
        if start_gradient is None:
            start_value = value
            start_gradient = gradient
        if all_finite(value, gradient):
            return value, gradient
        # At a NaN SciPy gives up. At a value above the start's, it shortens the step and goes on.
        return start_value + max(1.0, abs(start_value)), np.zeros_like(gradient)

    def solve(function: object) -> Array:
        return fmin_l_bfgs_b(function, objective.origin, maxiter=iterations)[0]

    point = solve_on_rank_zero(objective.context.group, solve, evaluate, len(objective.origin))
    require_finite(start_value, np.asarray(start_gradient))
    return point
