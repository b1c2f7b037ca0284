"""Proximal policy optimisation (Schulman et al., 2017), with a rate that the KL steers."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..checks import Array
from ..engines.losses import Surrogate
from ..fitting.learner import Step
from ..optimizers.base import DivergedError
from ..optimizers.context import State
from ..optimizers.descent import Schedule, adam_entries, descend
from ..optimizers.objective import Objective
from .surrogate import SurrogateLearner

AUTO_ROWS = 128
MOST_AUTO_MINIBATCHES = 32  # An epoch has no more than this, since in a group each is an exchange.
MAX_GRAD_NORM = 0.5
MOST_CHANGE = 1.25  # One update's KL changes the throttle by no more than this factor.
_CONTINUING_THROTTLE = 0.1
MOST_KL = 100.0  # The clipped loss can stay small while the policy is ruined, but the KL cannot.


@dataclass(frozen=True, kw_only=True)
class PPO(SurrogateLearner):
    """Adam's rate is ``learning_rate`` × the share of the run that remains × a throttle.

    No one rate suits all tasks, since the same step moves some policies much further than others.
    So the throttle, which is at most 1, falls while the KL is above its target.
    """

    learning_rate: float
    clip: float
    epochs: int
    minibatch: int | str
    target_kl: float

    defaults: ClassVar[dict[str, Any]] = {
        "steps": 1024,
        "envs": 8,
        "gae_lambda": 0.9,
        "hidden_sizes": (64, 64),
        "init_std": "auto",
        "entropy": 0.0,
        "learning_rate": 1e-3,
        "clip": 0.2,
        "epochs": 10,
        "minibatch": "auto",
        "target_kl": 0.03,
    }

    @property
    def loss(self) -> Surrogate:
        return Surrogate(self.network.distribution, clip=self.clip, entropy=self.entropy)

    def initial_entries(self) -> State:
        adam = adam_entries(self.network.size, "float32")
        return {**adam, "remaining": np.ones(()), "throttle": np.ones(())}

    def continuing(self, state: State, trained: State) -> State:
        """The same step moves a trained policy much further than a new one."""
        return {**super().continuing(state, trained), "throttle": np.array(_CONTINUING_THROTTLE)}

    def scheduled(self, state: State, remaining: float) -> State:
        return {**state, "remaining": np.array(remaining)}

    def rate(self, state: State) -> float:
        return float(self.learning_rate * state["remaining"] * state["throttle"])

    def figures(self, state: State, steps: list[Step]) -> dict[str, float]:
        return {"MeanKL": steps[0].kl if steps else math.nan, "LearningRate": self.rate(state)}

    def improve(self, state: State, objective: Objective) -> Step:
        batch, context = objective.batch, objective.context
        steps = self._minibatches(context.counts.sum())
        order = np.concatenate([context.rng.permutation(len(batch)) for _ in range(self.epochs)])
        schedule = Schedule(steps, self.epochs, self.rate(state), self.rate(state), MAX_GRAD_NORM)
        moved = descend(self.engine, self.loss, state, batch.select(order), schedule, context)

        before = objective.measure(state["params"])
        after = objective.measure(moved["params"])
        if not after.kl <= MOST_KL:
            raise DivergedError(f"the policy moved by a KL of {after.kl:.4g}")
        moved = {**moved, "throttle": self._steered(state, after.kl)}
        return Step(moved, before.loss, after.loss, kl=after.kl, evaluations=self.epochs * steps)

    def _minibatches(self, rows: int) -> int:
        if isinstance(self.minibatch, int):
            return math.ceil(rows / self.minibatch)
        return min(math.ceil(rows / AUTO_ROWS), MOST_AUTO_MINIBATCHES)

    def _steered(self, state: State, kl: float) -> Array:
        """Return the next throttle."""
        change = np.clip(np.sqrt(self.target_kl / max(kl, 1e-12)), 1 / MOST_CHANGE, MOST_CHANGE)
        return np.array(min(state["throttle"] * change, 1.0))
