"""Soft actor-critic (Haarnoja et al., 2018), with correlated noise where rewards are sparse."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..baselines.outliers import is_outlier
from ..checks import Array
from ..critics.action_values import MEASURED_ROWS
from ..critics.q_critic import latest_steps
from ..critics.twin_q import FIRST_STEPS
from ..data.batch import Batch
from ..engines.soft_value import SoftValue
from ..envs.base import Envs
from ..envs.collector import Rollout
from ..fitting.fit import Fit
from ..fitting.learner import Step
from ..fitting.model import core_of
from ..fitting.report import FitReport
from ..networks.network import Network
from ..networks.squashed import SquashedGaussian
from ..networks.towers import Shapes, normed_mlp
from ..optimizers.context import Context, State
from ..randomness import generator_state, restored_generator
from ..stats.moments import moments_of
from .actor import ActorLearner, OffPolicySettings
from .base import Plan
from .off_policy import OffPolicy

# These are for each part of an action. From a start at the usual -1, runs more often settle for
# standing still. Uniform actions have 0.69.
FIRST_ENTROPY = -0.5
FINAL_ENTROPY = -1.5
EXPLORING_ENTROPY = 0.55
_INITIAL_STD = math.exp(-0.5)
_INITIAL_ALPHA = 0.03
_ALPHA_RATE = 0.01  # log α moves by at most this in a step.

# A new actor waits for so many episodes, but for no more steps or share of the run than this.
_FIRST_EPISODES = 5
_MOST_HELD_STEPS = 5000
_MOST_HELD_SHARE = 1 / 6

_CORRELATION = 0.95
_JUDGED_STEPS = 512
_FINDS = 16  # Exploring ends once so many updates have had a signal among the judged steps.
_LAST_SHARE = 0.5  # This much of a run is left to exploit, in case there is nothing to find.
_UNEXPLAINED = 1e-3  # This is a share of the rewards' std.


@dataclass(frozen=True, kw_only=True)
class SACLearner(ActorLearner):
    """It minimises -Q(s, a) - α × entropy, where α is in units of the values' std."""

    def network_for(self, shapes: Shapes) -> Network:
        outputs = self.actions.width
        tower = normed_mlp((self.observed, *self.settings.hidden_sizes, 2 * outputs))
        return Network(self.observed, outputs, tower, "shared", init_std=_INITIAL_STD)

    @cached_property
    def distribution(self) -> SquashedGaussian:
        return SquashedGaussian(self.actions.width)

    def initial_state(self, rng: np.random.Generator | None) -> State:
        return {
            **super().initial_state(rng),
            "log_alpha": np.array(math.log(_INITIAL_ALPHA)),
            "target_entropy": np.array(FIRST_ENTROPY),
            "entropy": np.zeros(()),  # Like the target, this is for one part of an action.
        }

    def warm_started(self, state: State, trained: State) -> State:
        return {**super().warm_started(state, trained), "log_alpha": trained["log_alpha"]}

    def next_actions(self, state: State, outputs: Array, rng: Any) -> tuple[Array, Array]:
        """The bonus is 0 at the target entropy, so that staying alive neither pays nor costs."""
        noise = rng.standard_normal((len(outputs), self.actions.width), np.float32)
        actions, entropy = self.distribution.draw(outputs, noise)
        excess = entropy - self.actions.width * state["target_entropy"]
        return actions, np.exp(state["log_alpha"]) * excess

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        """Take a pass of Adam over the observations, and then move α towards the target entropy."""
        noise = context.rng.standard_normal((len(batch), self.actions.width), np.float32)
        rows = self.rows(state, batch).with_columns(noise=noise)
        alpha = math.exp(state["log_alpha"])
        loss = SoftValue(self.distribution, self.critic(state), alpha, self.critic_column)
        step = self.descended(state, loss, rows, context)

        few = rows.select(slice(MEASURED_ROWS))
        outputs = self.engine.outputs(step.state["params"], few["inputs"], 1)
        _, entropies = self.distribution.draw(outputs, few["noise"])
        entropy = moments_of(entropies[:, None], context.group).mean[0] / self.actions.width
        shortfall = np.clip(state["target_entropy"] - entropy, -1, 1)
        # Many steps under one α must not overshoot its target.
        log_alpha = state["log_alpha"] + min(_ALPHA_RATE * step.evaluations, 0.5) * shortfall
        tuned = {"log_alpha": np.asarray(log_alpha), "entropy": np.asarray(entropy)}
        return step._replace(state={**step.state, **tuned})

    def figures(self, before: State, after: State, fit: Fit) -> dict[str, float]:
        return {
            "Entropy": self.actions.width * float(after["entropy"]),
            "TargetEntropy": self.actions.width * float(after["target_entropy"]),
            "Alpha": float(np.exp(after["log_alpha"]) * self.value_std(after)),
        }


class SAC(OffPolicy):
    learner = SACLearner

    def __init__(self, plan: Plan[OffPolicySettings], envs: Envs, rng: Any, **process: Any) -> None:
        super().__init__(plan, envs, rng, **process)
        own_rng = np.random.default_rng([plan.seed_of("collector"), self.group.rank, 1])
        self._noise = CorrelatedNoise((envs.count, self.policy.actions.width), own_rng)

    def checkpointed(self) -> dict[str, Any]:
        return super().checkpointed() | {"search": self._noise}

    def noise_generator(self) -> Any:
        return self._noise if self._noise.is_on else None

    def is_policy_held(self, steps_done: int) -> bool:
        """On the evidence of a few episodes, HalfCheetah may settle for running on its back."""
        run, total = self.plan.run, self.plan.total_steps
        most = min(_MOST_HELD_STEPS, _MOST_HELD_SHARE * total, total - self.settings.steps)
        is_new = run.start_from is None and run.demonstrations is None
        if not is_new or self._noise.is_on or steps_done >= most:
            return super().is_policy_held(steps_done)
        ends = np.count_nonzero(latest_steps(self.critic, _MOST_HELD_STEPS)["ends"])
        # The buffer also has an end between the first rows of each two environments.
        episodes = ends - (self.collector.envs.count - 1)
        return bool(self.group.allreduce(episodes) < _FIRST_EPISODES)

    def update_critic(self, steps: Rollout, remaining: float) -> FitReport:
        """The first fit's rewards decide whether to explore, and later ones when to stop."""
        critic = core_of(self.critic)
        is_first = critic.state[FIRST_STEPS] == 0
        report = super().update_critic(steps, remaining)
        if report.batches and (is_first or self._noise.is_on):
            latest = latest_steps(self.critic, _JUDGED_STEPS)
            # A first prize is an outlier, which teaches nothing until it is found again.
            accepted = latest.select(np.flatnonzero(~is_outlier(critic.state, latest["rewards"])))
            self._noise.judge(bool(self.group.allreduce(int(_has_signal(accepted)))), remaining)
        return report

    def update_actor(self, adam_steps: int, **given: Array) -> None:
        remaining = core_of(self.critic).state["remaining"]
        falling = FINAL_ENTROPY + (FIRST_ENTROPY - FINAL_ENTROPY) * remaining
        target = EXPLORING_ENTROPY if self._noise.is_on else falling
        super().update_actor(adam_steps, target_entropy=np.array(target), **given)


class CorrelatedNoise:
    """Exploration noise that drifts, in place of a generator's while it `is_on`.

    White noise averages out, and seldom carries a system far. This does, but it spoils the start of
    tasks whose rewards already show the way. So it is on only while they show nothing.
    """

    def __init__(self, shape: tuple[int, int], rng: np.random.Generator) -> None:
        self._rng = rng
        self._noise = rng.standard_normal(shape)
        self._finds_left = 0

    @property
    def is_on(self) -> bool:
        return self._finds_left > 0

    def judge(self, found: bool, remaining: float) -> None:
        """Begin if the first steps have no signal, and end once later ones have had enough."""
        if remaining <= _LAST_SHARE:
            self._finds_left = 0
        elif self.is_on:
            self._finds_left -= int(found)
        elif not found:
            self._finds_left = _FINDS

    def standard_normal(self, shape: tuple[int, ...]) -> Array:
        fresh = math.sqrt(1 - _CORRELATION**2) * self._rng.standard_normal(shape)
        self._noise = _CORRELATION * self._noise + fresh
        return self._noise.copy()  # The caller overwrites it.

    def state_dict(self) -> dict[str, Array]:
        generator = generator_state(self._rng)
        return {"generator": generator, "noise": self._noise, "finds": np.array(self._finds_left)}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._rng = restored_generator(state["generator"])
        self._noise = state["noise"].reshape(self._noise.shape)
        self._finds_left = int(state["finds"])


def _has_signal(steps: Batch) -> bool:
    """Whether an episode terminated, or rewards are more than a constant and a cost of acting."""
    rewards = steps["rewards"][:, 0]
    if steps["terminated"].any():
        return True
    if len(rewards) == 0 or rewards.min() == rewards.max():
        return False
    actions = steps["actions"].astype(np.float64)
    actions /= np.abs(actions).max() or 1
    sizes = np.column_stack([np.abs(actions), np.square(actions)])
    sizes -= sizes.mean(axis=0)
    rewards = rewards - np.median(rewards)
    rewards /= np.abs(rewards).max()
    weights, *_ = np.linalg.lstsq(sizes, rewards)
    costs = sizes @ np.minimum(weights, 0)  # A reward that grows with an action's size is a signal.
    return bool(np.std(rewards - costs) > _UNEXPLAINED * np.std(rewards))
