"""Trust region policy optimisation (Schulman et al., 2015)."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ..envs.actions import actions_for, describe_actions
from ..envs.base import Envs
from ..envs.wrappers import action_space_of
from ..fitting.fit import Fit
from ..fitting.learner import Step, optimize
from ..optimizers.conjugate_gradient import ConjugateGradientOptimizer
from ..optimizers.context import State
from ..optimizers.objective import Objective
from ..runs.settings import setting
from .base import Plan
from .on_policy import OnPolicy
from .surrogate import OnPolicySettings, SurrogateLearner

# Strong damping keeps the step out of directions in which the Fisher matrix is small, and the
# gradient is mostly noise.
DAMPING = 0.4


@dataclass(frozen=True, kw_only=True)
class TRPOSettings(OnPolicySettings):
    step_size: float = setting(0.05, "the most mean KL of a step")


@dataclass(frozen=True, kw_only=True)
class TRPOLearner(SurrogateLearner):
    """One natural-gradient step, shortened until its mean KL is at most ``step_size``."""

    settings: TRPOSettings

    def improve(self, state: State, objective: Objective) -> Step:
        optimizer = ConjugateGradientOptimizer(reg_coeff=DAMPING)
        return optimize(optimizer, replace(objective, step_size=self.settings.step_size), state)

    def figures(self, before: State, after: State, fit: Fit) -> dict[str, float]:
        kl = fit.steps[0].kl if fit.steps else math.nan
        return super().figures(before, after, fit) | {"MeanKL": kl}


class TRPO(OnPolicy):
    learner = TRPOLearner

    @classmethod
    def validated(cls, plan: Plan[Any], envs: Envs) -> Plan[Any]:
        """The fused engine has the Fisher matrix of numbers and of choices, but not of both."""
        actions = actions_for(describe_actions(space := action_space_of(envs.env)))
        if actions.numbers and actions.sizes:
            raise ValueError(f"TRPO cannot mix numbers and choices, got {space}; use PPO")
        return super().validated(plan, envs)
