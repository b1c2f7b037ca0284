"""Proximal policy optimisation (Schulman et al., 2017), with a rate that the KL steers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import checks, limits
from ..checks import Array
from ..critics import BASELINES
from ..engines.losses import Surrogate
from ..envs.base import Envs
from ..fitting.fit import Fit
from ..fitting.learner import Step
from ..optimizers.base import DivergedError
from ..optimizers.context import State
from ..optimizers.descent import Schedule, adam_entries, descend
from ..optimizers.objective import Objective
from ..runs.settings import setting
from .base import Plan
from .on_policy import OnPolicy
from .surrogate import OnPolicySettings, SurrogateLearner

AUTO_ROWS = 128
MOST_AUTO_MINIBATCHES = 32  # An epoch has no more than this, since in a group each is an exchange.
MAX_GRAD_NORM = 0.5
MOST_CHANGE = 1.25  # One update's KL changes the rate's multiplier by no more than this factor.
MOST_KL = 100.0  # The clipped loss can stay small while the policy is ruined, but the KL cannot.
_WARM_START_MULTIPLIER = 0.1
_MOST_LOG_STD = 1.0  # The bounds of an action are at ±1.
# At the usual discount, a Hopper does better to run so fast that it falls halfway through.
_LONG_EPISODE = 1000
_LONG_DISCOUNT = 0.995


@dataclass(frozen=True, kw_only=True)
class PPOSettings(OnPolicySettings):
    steps: int = 1024
    envs: int = 8
    gae_lambda: float = 0.9
    init_std: float | str | None = "auto"
    entropy: float = 0.01  # Without it, Hopper often settles for one long leap and a fall.
    learning_rate: float = setting(1e-3, "Adam's rate; its greatest, where it falls")
    clip: float = setting(0.2, "how far PPO's ratio may move from 1")
    epochs: int = setting(
        10, "PPO's passes over a batch", check=limits.integer_up_to(limits.EPOCHS)
    )
    minibatch: int | str = setting(
        "auto",
        "the most rows in a minibatch; auto is 128, or a 32nd of a larger batch",
        check=checks.or_auto(checks.integer),
    )
    target_kl: float = setting(0.03, "the mean KL of an update above which PPO lowers its rate")


@dataclass(frozen=True, kw_only=True)
class PPOLearner(SurrogateLearner):
    """Adam's rate is ``learning_rate`` × the share of the run that remains × a multiplier.

    No one rate suits all tasks, since the same step moves some policies much further than others.
    So the multiplier, which is at most 1, falls while the KL is above its target.
    """

    settings: PPOSettings

    @property
    def loss(self) -> Surrogate:
        return Surrogate(self.distribution, self.settings.clip, self.settings.entropy)

    def initial_state(self, rng: np.random.Generator | None) -> State:
        adam = adam_entries(self.network.size, "float32")
        return {**super().initial_state(rng), **adam, "rate_multiplier": np.ones(())}

    def warm_started(self, state: State, trained: State) -> State:
        """The same step moves a trained policy much further than a new one."""
        multiplier = np.array(_WARM_START_MULTIPLIER)
        return {**super().warm_started(state, trained), "rate_multiplier": multiplier}

    def improve(self, state: State, objective: Objective) -> Step:
        batch, context, epochs = objective.batch, objective.context, self.settings.epochs
        steps, rate = self._minibatches(context.counts.sum()), self._rate(state)
        order = np.concatenate([context.rng.permutation(len(batch)) for _ in range(epochs)])
        schedule = Schedule(steps, epochs, rate, rate, MAX_GRAD_NORM)
        moved = descend(self.engine, self.loss, state, batch.select(order), schedule, context)
        if self.settings.entropy and self.actions.numbers:
            moved = {**moved, "params": self._with_std_bounded(state["params"], moved["params"])}

        before = objective.measure(state["params"])
        after = objective.measure(moved["params"])
        if not after.kl <= MOST_KL:
            raise DivergedError(f"the policy moved by a KL of {after.kl:.4g}")
        moved = {**moved, "rate_multiplier": self._next_multiplier(state, after.kl)}
        return Step(moved, before.loss, after.loss, kl=after.kl, evaluations=epochs * steps)

    def figures(self, before: State, after: State, fit: Fit) -> dict[str, float]:
        own = {
            "MeanKL": fit.steps[0].kl if fit.steps else math.nan,
            "LearningRate": self._rate(before),
        }
        return super().figures(before, after, fit) | own

    def _with_std_bounded(self, old: Array, new: Array) -> Array:
        """The entropy bonus would raise the std of an action that does not matter without end."""
        log_stds = slice(-self.actions.width, None)
        bounded = new.copy()
        bounded[log_stds] = np.minimum(new[log_stds], np.maximum(old[log_stds], _MOST_LOG_STD))
        return bounded

    def _rate(self, state: State) -> float:
        return float(self.settings.learning_rate * state["remaining"] * state["rate_multiplier"])

    def _minibatches(self, rows: int) -> int:
        if isinstance(self.settings.minibatch, int):
            return math.ceil(rows / self.settings.minibatch)
        return min(math.ceil(rows / AUTO_ROWS), MOST_AUTO_MINIBATCHES)

    def _next_multiplier(self, state: State, kl: float) -> Array:
        wanted = np.sqrt(self.settings.target_kl / max(kl, 1e-12))
        change = np.clip(wanted, 1 / MOST_CHANGE, MOST_CHANGE)
        return np.array(min(state["rate_multiplier"] * change, 1.0))


class PPO(OnPolicy):
    learner = PPOLearner

    @classmethod
    def validated(cls, plan: Plan[Any], envs: Envs) -> Plan[Any]:
        steps, minibatch = plan.settings.steps, plan.settings.minibatch
        if isinstance(minibatch, int) and minibatch > steps:
            raise ValueError(f"minibatch is {minibatch}, but a batch has only {steps} steps")
        # A baseline may have been given the usual discount as its own.
        is_free = plan.run.baseline in BASELINES and "discount" not in plan.run.baseline_args
        if is_free and not plan.is_chosen("discount") and envs.time_limit() >= _LONG_EPISODE:
            plan = plan.with_run(discount=_LONG_DISCOUNT)
        return super().validated(plan, envs)
