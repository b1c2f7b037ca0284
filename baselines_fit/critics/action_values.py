"""One sweep of the `QCritic`: Q(λ) targets from its own twin networks, and a pass of Adam.

Beside the columns of any transitions, a sweep has these.

- ``actions`` are in the environment's units.
- ``next_actions`` are the policy's, and its ``bonus`` is added to their values.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ..baselines.baseline import batch_figures
from ..baselines.outliers import accepted_range, clipped, differ, largest_outlier
from ..checks import Array
from ..data.batch import Batch
from ..data.returns import q_lambda_returns
from ..engines.base import Prediction, Predictor
from ..engines.losses import NegativeLogLikelihood
from ..fitting.learner import Step
from ..networks.gaussian import HALF_LOG_2PI
from ..networks.network import Network
from ..networks.towers import Shapes
from ..optimizers.context import Context, State
from ..optimizers.descent import FIRST_MOMENT, SECOND_MOMENT, Schedule, descend
from ..parallel.group import Group
from ..stats.moments import moments_of, quartiles
from ..stats.normalization import normalize_into
from .learner import MOST_SHRINKAGE, REWARD_SHARE, CriticLearner
from .twin_q import TwinQ, for_each_twin

MINIBATCH_ROWS = 128
ACTION_RANGE = 2.0  # The networks get an action's bounds as ± this.
_FINAL_RATE = 0.1  # In units of the first rate.
_FULL_RATE_STEPS = 100_000
_WARM_START_MULTIPLIER = 0.03  # It rises by 1 in `_FULL_RATE_STEPS`.
_PESSIMISM_MEMORY = 0.9
_LEARNED_SHIFT = 0.25  # In stds of the targets. The networks learn this much by themselves.
MEASURED_ROWS = 128  # The logged losses are those of so many rows.


def annealed(learning_rate: float, state: State) -> float:
    """The rate falls with the share of the run that remains, and in a long run with its steps."""
    of_share = _FINAL_RATE + (1 - _FINAL_RATE) * float(state["remaining"])
    of_steps = math.sqrt(_FULL_RATE_STEPS / max(float(state["x_count"]), _FULL_RATE_STEPS))
    return learning_rate * of_share * of_steps * float(state["rate_multiplier"])


@dataclass(frozen=True, kw_only=True)
class ActionValueLearner(CriticLearner):
    action_centre: Array
    action_unit: Array  # This is half of each part's range, or 1 for a part that has none.
    trace_lambda: float
    learning_rate: float
    # Both of these help a policy to learn, and bias an estimate of its value by a tenth or more.
    is_pessimistic: bool = True
    weight_decay: float = 0.1

    @cached_property
    def twin_q(self) -> TwinQ:
        return TwinQ(self.observed + len(self.action_centre), self.hidden_sizes)

    def network_for(self, shapes: Shapes) -> Network:
        return self.twin_q.network

    def initial_params(self, rng: np.random.Generator | None) -> Array:
        return self.twin_q.initial_params(rng)

    def initial_state(self, rng: np.random.Generator | None) -> State:
        state = super().initial_state(rng)
        return {
            **state,
            **{name: np.stack([state[name]] * 2) for name in (FIRST_MOMENT, SECOND_MOMENT)},
            "pessimism": np.ones(()),
            "x_rounding": np.zeros(()),
            "remaining": np.ones(()),
            "rate_multiplier": np.ones(()),
        }

    def warm_started(self, state: State, trained: State) -> State:
        """Return a new critic's state with trained values, but none of the steps behind them.

        At its full rate it would soon forget all actions but those in its few new steps.
        """
        own = {"y_started": np.ones(1, bool), "rate_multiplier": np.array(_WARM_START_MULTIPLIER)}
        return {**state, **trained, **own}

    def inputs(self, state: State, observations: Array, actions: Array) -> Array:
        """Return what the networks take."""
        inputs = np.empty((len(actions), self.twin_q.inputs), np.float32)
        of_observations, of_actions = inputs[:, : self.observed], inputs[:, self.observed :]
        clip = float(state["x_clip"])
        normalize_into(of_observations, observations, state["x_mean"], state["x_std"], clip)
        scale = self.action_unit[None] / ACTION_RANGE
        normalize_into(of_actions, actions, self.action_centre[None], scale, clip)
        return inputs

    def values(self, state: State, observations: Array, actions: Array, threads: int) -> Array:
        scaled = self.twin_q.values(state, self.inputs(state, observations, actions), threads)
        return scaled * state["y_std"][0] + state["y_mean"][0]

    def gradients(self, state: State, observations: Array, actions: Array) -> Array:
        """Return dQ/da in the environment's units."""
        rows = Batch({"inputs": self.inputs(state, observations, actions)})
        parts = [np.zeros((0, len(self.action_unit)))]
        for chunk in rows.chunks(self.twin_q.engine.chunk_rows):
            standardized = np.hsplit(chunk["inputs"], [self.observed])
            parts.append(self.twin_q.clipped_double_q(state).with_gradients(*standardized)[1])
        return np.concatenate(parts) * (state["y_std"] * ACTION_RANGE / self.action_unit)

    def predictor(self, state: State, threads: int) -> Predictor:
        """Its rows are observations and then actions."""

        def predict(rows: Array, with_std: bool) -> Prediction:
            observations, actions = np.hsplit(rows, [self.observed])
            values = self.values(state, observations, actions, threads)
            bad = ~np.isfinite(rows).all(axis=1)
            return Prediction(np.where(bad, np.nan, values)[:, None], int(bad.sum()))

        return predict

    def rows_to_predict(self, batch: Batch) -> Array:
        return np.hstack([batch["observations"], batch["actions"]])

    def targets(self, state: State, steps: Batch, threads: int) -> Array:
        """The trace stops at an end, and wherever a step did not lead to the next row."""
        observations, following = steps["observations"], steps["next_observations"]
        ends = steps["ends"].copy()
        ends[:-1] |= (following[:-1].astype(observations.dtype) != observations[1:]).any(axis=1)
        ends[-1:] = True
        return q_lambda_returns(
            rewards=clipped(state, steps["rewards"])[:, 0],
            next_values=self.values(state, following, steps["next_actions"], threads),
            bonus=steps["bonus"],
            terminated=steps["terminated"],
            ends=ends,
            discount=self.discounts.item(),
            trace_lambda=self.trace_lambda,
        )

    def begin(self, state: State, batch: Batch, context: Context) -> State:
        if not (new_rows := context.group.allreduce(np.count_nonzero(batch["new"]))):
            return state
        multiplier = min(1.0, float(state["rate_multiplier"] + new_rows / _FULL_RATE_STEPS))
        own = {"x_rounding": np.array(context.rounding), "rate_multiplier": np.array(multiplier)}
        return super().begin({**state, **own}, batch, context)

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        group, threads = context.group, context.threads
        if self.is_pessimistic:
            state = _with_pessimism(state, clipped(state, batch["rewards"]), group)
        targets = self.targets(state, batch, threads)[:, None]
        state, scaled = self.rescaled(state, targets, _least_std(state), group)
        inputs = self.inputs(state, batch["observations"], batch["actions"])
        rows = Batch({"inputs": inputs, "targets": scaled}, context.rng.permutation(len(batch)))
        steps = math.ceil(context.counts.sum() / MINIBATCH_ROWS)

        measured = rows.select(slice(MEASURED_ROWS))
        shared_error, before = self._measure(state, measured, group)
        state = _with_values_shifted(state, self.network, shared_error)
        # The networks take a thread each, unless their exchanges must come in order.
        at_once = min(threads, 2) if group.size == 1 else 1
        halved = context._replace(threads=threads // at_once)
        moved = for_each_twin(state, partial(self._descended, rows, steps, halved), at_once)
        _, after = self._measure(moved, measured, group)
        return Step(moved, before, after, evaluations=2 * steps)

    def figures(
        self, before: State, after: State, sweep: Batch, context: Context
    ) -> dict[str, float]:
        """Say how well the values ``before`` a sweep predicted the λ-returns of its new steps."""
        new = sweep.select(np.flatnonzero(sweep["new"])).with_columns()
        targets = self.targets(before, new, context.threads)
        values = self.values(before, new["observations"], new["actions"], context.threads)
        # The values rest on the whole buffer, so its rewards bound them, not the new ones alone.
        rewards = np.abs(accepted_range(after)) + np.abs(sweep["bonus"]).max(initial=0)
        columns = np.column_stack([targets, values])
        figures, _ = batch_figures(
            columns, new["observations"], rewards, self.discounts.item(), context.group
        )
        own = {"Pessimism": float(after["pessimism"]), "ClippedReward": largest_outlier(after)}
        return figures | own

    def _measure(self, state: State, rows: Batch, group: Group) -> tuple[float, float]:
        """Return by how much the group's targets exceed their values on average, and the loss."""
        errors = rows["targets"][:, 0] - self.twin_q.values(state, rows["inputs"], 1)
        total, squares, count = group.allreduce(
            np.array([errors.sum(), errors @ errors, len(rows)])
        )
        return total / count, HALF_LOG_2PI + squares / (2 * count)

    def _descended(self, rows: Batch, steps: int, context: Context, state: State) -> State:
        """Take one network's steps. AdamW's decay is so slow that it can come all at once."""
        rate = annealed(self.learning_rate, state)
        decayed = {**state, "params": state["params"] * math.exp(-rate * self.weight_decay * steps)}
        schedule = Schedule(steps, 1, rate, rate)
        return descend(self.engine, NegativeLogLikelihood(), decayed, rows, schedule, context)


def _least_std(state: State) -> Array:
    """All accepted rewards may still be in the buffer, so their range bounds the targets' std."""
    low, high = np.nan_to_num(accepted_range(state), posinf=0, neginf=0)
    size = np.where(differ(low, high), high - low, np.abs(high))
    return np.maximum(MOST_SHRINKAGE * state["y_std"], REWARD_SHARE * size)


def _with_pessimism(state: State, rewards: Array, group: Group) -> State:
    """Be as pessimistic as the rewards' interquartile range is large beside their std.

    Where a few rewards dwarf the others, the two networks disagree most wherever those may come.
    The smaller value then keeps a policy standing still, as on pendulum-swingup.
    """
    _, lower, upper, _ = quartiles(rewards, group)[:, 0]
    (std,) = np.sqrt(moments_of(rewards, group).var)
    wanted = min(1.0, (upper - lower) / std) if std else 0.0
    pessimism = _PESSIMISM_MEMORY * state["pessimism"] + (1 - _PESSIMISM_MEMORY) * wanted
    return {**state, "pessimism": np.asarray(pessimism)}


def _with_values_shifted(state: State, network: Network, shared_error: float) -> State:
    """Add most of an error that all values share, which would drown what tells them apart.

    Without this, a bonus for staying alive spoils the gradients for thousands of steps. While
    rewards are constant, values sink only where they are fitted, which leads somewhere new.
    """
    shift = shared_error - np.clip(shared_error, -_LEARNED_SHIFT, _LEARNED_SHIFT)
    if shift == 0 or not state["y_started"].all():
        return state
    params = state["params"].copy()
    for own in params:
        network.split(own)[network.mean_arrays - 1][:] += shift
    return {**state, "params": params}
