"""The vanilla policy gradient (Williams, 1992)."""

from dataclasses import dataclass

import numpy as np

from ..fitting.learner import Step, optimize
from ..optimizers.adam import AdamOptimizer
from ..optimizers.context import State
from ..optimizers.descent import adam_entries
from ..optimizers.objective import Objective
from ..runs.settings import setting
from .on_policy import OnPolicy
from .surrogate import OnPolicySettings, SurrogateLearner


@dataclass(frozen=True, kw_only=True)
class VPGSettings(OnPolicySettings):
    learning_rate: float = setting(0.01, "Adam's rate")


@dataclass(frozen=True, kw_only=True)
class VPGLearner(SurrogateLearner):
    """One Adam step on the whole batch. The surrogate's gradient there is the policy gradient."""

    settings: VPGSettings

    def initial_state(self, rng: np.random.Generator | None) -> State:
        return {**super().initial_state(rng), **adam_entries(self.network.size, "float32")}

    def improve(self, state: State, objective: Objective) -> Step:
        optimizer = AdamOptimizer(self.settings.learning_rate, max_epochs=1, batch_size=None)
        return optimize(optimizer, objective, state)


class VPG(OnPolicy):
    learner = VPGLearner
