"""Trust region policy optimisation (Schulman et al., 2015)."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..fitting.learner import Step, optimize
from ..optimizers.conjugate_gradient import ConjugateGradientOptimizer
from ..optimizers.context import State
from ..optimizers.objective import Objective
from .surrogate import SurrogateLearner

# Strong damping keeps the step out of directions in which the Fisher matrix is small, and the
# gradient is mostly noise.
DAMPING = 0.4


@dataclass(frozen=True, kw_only=True)
class TRPO(SurrogateLearner):
    """One natural-gradient step, shortened until its mean KL is at most ``step_size``."""

    step_size: float

    defaults: ClassVar[dict[str, Any]] = {
        "steps": 4000,
        "envs": 1,
        "gae_lambda": 0.95,
        "hidden_sizes": (64, 64),
        "init_std": 1.0,
        "entropy": 0.0,
        "step_size": 0.05,
    }

    def figures(self, state: State, steps: list[Step]) -> dict[str, float]:
        return {"MeanKL": steps[0].kl if steps else math.nan}

    def improve(self, state: State, objective: Objective) -> Step:
        optimizer = ConjugateGradientOptimizer(reg_coeff=DAMPING)
        return optimize(optimizer, replace(objective, step_size=self.step_size), state)
