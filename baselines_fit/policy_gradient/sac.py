"""Soft actor-critic (Haarnoja et al., 2018): the actor's update. `off_policy.py` has the loop."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..baselines.q_critic.learner import ACTION_RANGE, MINIBATCH_ROWS, annealed
from ..baselines.q_critic.twins import Twins
from ..batch import Batch
from ..checks import Array
from ..engines.soft_value import SoftValue
from ..fitting.learner import Step
from ..fitting.standardizing import STATISTICS, standardized
from ..networks.network import Network
from ..networks.squashed import SquashedGaussian
from ..networks.towers import normed_mlp
from ..optimizers.context import Context, State
from ..optimizers.descent import Schedule, adam_entries, descend
from ..storage.state_dicts import prefixed, under
from .actions import Actions
from .learner import PolicyLearner

# This is for each part of an action, whose bounds are at ±1. At the usual -1, runs more often
# settle for standing still.
TARGET_ENTROPY = -0.5
_INITIAL_STD = math.exp(-0.5)
_INITIAL_ALPHA = 0.03
_ALPHA_RATE = 0.01  # log α moves by at most this in a step.
_MEASURED_ROWS = 128
_CRITIC = "critic."
_OF_VALUES = ("params", "pessimism", "y_mean", "y_std")


@dataclass(frozen=True, kw_only=True)
class SAC(PolicyLearner):
    """The actor takes pathwise steps through a copy of the critic, which its state holds.

    α is in units of the values' std, so that the rewards' unit does not matter.
    """

    learning_rate: float
    critic_sizes: tuple[int, ...]

    defaults: ClassVar[dict[str, Any]] = {
        "steps": 1000,
        "envs": 2,
        "hidden_sizes": (128, 128),
        "learning_rate": 2e-3,
        "replay_ratio": 32.0,
        "memory": 1_000_000,
    }
    uses_blas = False

    @classmethod
    def network_for(
        cls, shapes: list[list[int]], actions: Actions, settings: Mapping[str, Any]
    ) -> Network:
        inputs, outputs = sum(map(math.prod, shapes)), actions.width
        tower = normed_mlp((inputs, *settings["hidden_sizes"], 2 * outputs))
        return Network(inputs, outputs, tower, "shared", init_std=_INITIAL_STD)

    @cached_property
    def distribution(self) -> SquashedGaussian:
        return SquashedGaussian(self.network.outputs)

    @cached_property
    def twins(self) -> Twins:
        return Twins(self.network.inputs + self.network.outputs, tuple(self.critic_sizes))

    @property
    def template(self) -> Batch:
        return Batch({"observations": np.zeros((0, self.network.inputs))})

    def initial_entries(self) -> State:
        critic: State = {
            "params": np.zeros((2, self.twins.network.size), np.float32),
            "pessimism": np.ones(()),
            "y_mean": np.zeros((1, 1)),
            "y_std": np.ones((1, 1)),
            "action_scale": np.zeros(self.network.outputs, np.float32),
        }
        return {
            **adam_entries(self.network.size, "float32"),
            **prefixed(_CRITIC, critic),
            "log_alpha": np.array(math.log(_INITIAL_ALPHA)),
            "target_entropy": np.array(TARGET_ENTROPY),
            "entropy": np.zeros(()),  # Like the target, this is for one part of an action.
            "remaining": np.ones(()),
            "throttle": np.ones(()),
        }

    def continuing(self, state: State, trained: State) -> State:
        return {**super().continuing(state, trained), "log_alpha": trained["log_alpha"]}

    def critic_of(self, state: State) -> State:
        """Return the entries of a critic's state that give the values which it last followed."""
        own = {name: state[_CRITIC + name] for name in _OF_VALUES}
        return own | {name: state[name] for name in STATISTICS}

    def following(self, state: State, critic: State, moves: Array, target_entropy: float) -> State:
        """Return the state with the critic's networks, input statistics and schedule.

        ``moves`` says which parts of an action have any range, and so have been seen to vary.
        """
        shared = (*STATISTICS, "x_rounding", "remaining", "throttle")
        copied = {name: critic[name] for name in _OF_VALUES}
        copied["action_scale"] = (ACTION_RANGE * moves).astype(np.float32)
        return {
            **state,
            **{name: critic[name] for name in shared},
            **prefixed(_CRITIC, copied),
            "target_entropy": np.array(target_entropy),
        }

    def draw(self, state: State, rows: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return actions in flat observations, and their bonus in units of the values' std.

        The bonus is 0 at the target entropy, so that it neither rewards nor punishes staying alive.
        """
        outputs = self.engine.outputs(state["params"], standardized(state, self.network, rows), 1)
        noise = rng.standard_normal((len(rows), self.network.outputs), np.float32)
        actions, entropy = self.distribution.draw(outputs, noise)
        excess = entropy - self.network.outputs * state["target_entropy"]
        return actions, np.exp(state["log_alpha"]) * excess

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        """Take a pass of Adam over the observations, and then move α towards the target entropy."""
        inputs = standardized(state, self.network, batch["observations"])
        noise = context.rng.standard_normal((len(batch), self.network.outputs), np.float32)
        rows = Batch({"inputs": inputs, "noise": noise})
        alpha = math.exp(state["log_alpha"])
        critic = under(_CRITIC, state)
        loss = SoftValue(
            self.distribution, self.twins.cautious(critic), critic["action_scale"], alpha
        )
        steps = math.ceil(context.counts.sum() / MINIBATCH_ROWS)
        rate = annealed(self.learning_rate, state)
        moved = descend(self.engine, loss, state, rows, Schedule(steps, 1, rate, rate), context)

        measured = rows.select(slice(_MEASURED_ROWS))
        before, _ = self._measure(state, loss, measured, context)
        after, entropy = self._measure(moved, loss, measured, context)
        shortfall = np.clip(state["target_entropy"] - entropy, -1, 1)
        # Many steps under one α must not overshoot its target.
        log_alpha = state["log_alpha"] + min(_ALPHA_RATE * steps, 0.5) * shortfall
        tuned = {"log_alpha": np.asarray(log_alpha), "entropy": np.asarray(entropy)}
        return Step({**moved, **tuned}, before, after, evaluations=steps)

    def _measure(self, state: State, loss: SoftValue, rows: Batch, context: Context) -> Array:
        """Return the group's mean loss, and its mean entropy for one part of an action."""
        outputs = self.engine.outputs(state["params"], rows["inputs"], 1)
        actions, entropy = self.distribution.draw(outputs, rows["noise"])
        inputs = np.concatenate([rows["inputs"], loss.action_scale * actions], axis=1)
        losses = -self.twins.values(under(_CRITIC, state), inputs, 1) - loss.alpha * entropy
        own = [losses.sum(), entropy.sum() / self.network.outputs, len(rows)]
        totals = context.group.allreduce(np.array(own, np.float64))
        return totals[:2] / totals[2]
