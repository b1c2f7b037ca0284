"""The vanilla policy gradient (Williams, 1992)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..fitting.learner import Step, optimize
from ..optimizers.adam import AdamOptimizer
from ..optimizers.context import State
from ..optimizers.descent import adam_entries
from ..optimizers.objective import Objective
from .surrogate import SurrogateLearner


@dataclass(frozen=True, kw_only=True)
class VPG(SurrogateLearner):
    """One Adam step on the whole batch. The surrogate's gradient there is the policy gradient."""

    learning_rate: float

    defaults: ClassVar[dict[str, Any]] = {
        "steps": 4000,
        "envs": 1,
        "gae_lambda": 0.95,
        "hidden_sizes": (64, 64),
        "init_std": 1.0,
        "entropy": 0.0,
        "learning_rate": 0.01,
    }

    def initial_entries(self) -> State:
        return adam_entries(self.network.size, "float32")

    def improve(self, state: State, objective: Objective) -> Step:
        optimizer = AdamOptimizer(self.learning_rate, max_epochs=1, batch_size=None)
        return optimize(optimizer, objective, state)
