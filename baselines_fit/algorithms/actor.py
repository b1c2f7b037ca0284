"""The policy's side of the off-policy algorithms: an actor that follows a `QCritic`."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..critics.action_values import ACTION_RANGE, MEASURED_ROWS, annealed
from ..critics.learner import LEAST_STD
from ..critics.twin_q import TwinQ
from ..data.batch import Batch
from ..engines.losses import Loss
from ..engines.soft_value import ClippedDoubleQ
from ..envs import spaces
from ..fitting.learner import Step
from ..fitting.standardizing import STATISTICS
from ..optimizers.context import Context, State
from ..optimizers.descent import Schedule, adam_entries, descend
from ..runs.settings import setting
from ..stats.moments import moments_of
from ..storage.state_dicts import prefixed, under
from .anchor import Anchored
from .learner import PolicyLearner
from .settings import AlgorithmSettings

MINIBATCH_ROWS = 128
_WEIGHT_DECAY = 0.03  # Without it the weights grow until the actor hardly moves, and units die.
_CRITIC = "critic."
_OF_VALUES = ("params", "pessimism", "y_mean", "y_std")
_BY_INPUT = ("x_mean", "x_std", "x_var")
_OF_THE_RUN = (*STATISTICS, "x_rounding", "remaining", "rate_multiplier")


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(AlgorithmSettings):
    steps: int = 1000
    envs: int = 2
    hidden_sizes: Sequence[int] = (128, 128)
    learning_rate: float = setting(3e-3, "the greatest rate of the actor and of the critic")
    trace_lambda: float | str = setting(
        "auto",
        "the lambda of the critic's targets; auto is 0.45, and 0.7 under pessimism",
        check=checks.or_auto(checks.fraction),
    )
    replay_ratio: float = setting(
        32.0,
        "the remembered rows that are fitted for each step, which trades time for samples",
        check=partial(checks.number, low=1, closed="["),
    )
    memory: int = setting(1_000_000, "the most steps that are remembered")
    hindsight: bool = setting(True, "whether to relabel goals, in an environment that has them")
    critic_sizes: Sequence[int] = setting(())  # These follow from the critic that the run builds.


@dataclass(frozen=True, kw_only=True)
class ActorLearner(PolicyLearner):
    """An actor, whose actions lie within ±1. It has the critic's input statistics and its rate.

    A learner cannot call another model, so its state holds a copy of the critic's networks.
    """

    settings: OffPolicySettings

    uses_blas = False

    @property
    @abstractmethod
    def distribution(self) -> Any: ...

    @abstractmethod
    def next_actions(self, state: State, outputs: Array, rng: Any) -> tuple[Array, Any]:
        """Draw the actions of the critic's targets, from the network's outputs.

        Return them with the bonus that is added to their values, in units of the values' std.
        """

    @cached_property
    def twin_q(self) -> TwinQ:
        observed = spaces.width_of(self.whole_space)
        return TwinQ(observed, self.actions.width, tuple(self.settings.critic_sizes))

    @property
    def critic_column(self) -> str:
        """The column of `rows` that the critic reads. With privileged parts it has its own."""
        return "inputs" if self.space == self.whole_space else "critic_inputs"

    @property
    def template(self) -> Batch:
        return Batch({"observations": np.zeros((0, spaces.width_of(self.whole_space)))})

    def rows(self, state: State, batch: Batch) -> Batch:
        """Add the standardised observations: the actor's ``inputs``, and the critic's."""
        statistics = self.critic_entries(state)
        whole: Any = self.standardized(statistics, batch["observations"])
        inputs = {self.critic_column: whole, "inputs": whole[:, self.seen_columns]}
        return batch.with_columns(**inputs)

    def initial_state(self, rng: np.random.Generator | None) -> State:
        critic: dict[str, Array] = {
            "params": np.zeros((2, self.twin_q.network.size), np.float32),
            "pessimism": np.zeros(()),
            "y_mean": np.zeros((1, 1)),
            "y_std": np.full((1, 1), LEAST_STD),
            "action_scale": np.zeros(self.actions.width, np.float32),
        }
        if self.space != self.whole_space:
            width = spaces.width_of(self.whole_space)
            critic |= {name: np.ones((1, width)) for name in _BY_INPUT}
        return {
            **super().initial_state(rng),
            **adam_entries(self.network.size, "float32"),
            **prefixed(_CRITIC, critic),
            "rate_multiplier": np.ones(()),
        }

    def warm_started(self, state: State, trained: State) -> State:
        return {
            **super().warm_started(state, trained),
            **prefixed(_CRITIC, under(_CRITIC, trained)),
        }

    def copied_from(self, critic: State) -> State:
        """Return the entries that the actor takes from the critic's state before each update."""
        actions: Any = self.actions
        copied = {name: critic[name] for name in _OF_VALUES}
        # A part of an action that has no range was never seen to vary.
        copied["action_scale"] = (ACTION_RANGE * (actions.unit > 0)).astype(np.float32)
        own = {name: critic[name] for name in _OF_THE_RUN}
        if self.space != self.whole_space:
            copied |= {name: critic[name] for name in _BY_INPUT}
            own |= {name: critic[name][:, self.seen_columns] for name in _BY_INPUT}
        return own | prefixed(_CRITIC, copied)

    def critic_entries(self, state: State) -> State:
        """Return the entries of a critic's state that give the values which it last followed."""
        own = {name: state[_CRITIC + name] for name in _OF_VALUES}
        return own | {name: state.get(_CRITIC + name, state[name]) for name in STATISTICS}

    def value_std(self, state: State) -> float:
        return state[_CRITIC + "y_std"][0, 0]

    def critic(self, state: State) -> ClippedDoubleQ:
        """Return the critic, for the `critic_column` and the actor's own actions.

        It gives values in units of their std, so that the rewards' unit does not matter.
        """
        entries = under(_CRITIC, state)
        return replace(self.twin_q.clipped_double_q(entries), action_scale=entries["action_scale"])

    def descended(self, state: State, loss: Loss, rows: Batch, context: Context) -> Step:
        """Take one pass of AdamW over `rows`, which may have gained more columns."""
        steps = math.ceil(context.counts.sum() / MINIBATCH_ROWS)
        rate = annealed(self.settings.learning_rate, state)
        loss = Anchored(loss) if "anchor" in rows.columns else loss
        decayed = {**state, "params": state["params"] * math.exp(-rate * _WEIGHT_DECAY * steps)}
        moved = descend(self.engine, loss, decayed, rows, Schedule(steps, 1, rate, rate), context)
        few = rows.select(slice(MEASURED_ROWS))
        outputs = [self.engine.outputs(each["params"], few["inputs"], 1) for each in (state, moved)]
        losses = np.column_stack([loss(each, few)[0] for each in outputs])
        before, after = moments_of(losses, context.group).mean
        return Step(moved, before, after, evaluations=steps)
