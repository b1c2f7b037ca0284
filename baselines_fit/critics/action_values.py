"""One sweep of the `QCritic`: Q(λ) targets from its own networks, and a pass of SOAP.

Beside the columns of any transitions, a sweep has these.

- ``actions`` are in the environment's units.
- ``next_actions`` are the policy's, and its ``bonus`` is added to their values.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..baselines.baseline import batch_figures
from ..baselines.outliers import accepted_range, clipped, differ, largest_outlier
from ..checks import Array
from ..data.batch import Batch
from ..data.returns import q_lambda_returns
from ..engines.base import Prediction, Predictor
from ..fitting.learner import Step
from ..networks.gaussian import HALF_LOG_2PI
from ..networks.network import Network
from ..networks.towers import Shapes
from ..optimizers.context import Context, State
from ..optimizers.soap import Pass
from ..parallel.group import Group
from ..stats.moments import moments_of, quartiles
from ..stats.normalization import normalize_into
from .learner import LEAST_STD, MOST_SHRINKAGE, REWARD_SHARE, CriticLearner
from .twin_q import TwinQ, with_twin_copied

MINIBATCH_ROWS = 256
ACTION_RANGE = 2.0  # The networks get an action's bounds as ± this.
_FINAL_RATE = 0.02  # In units of the first rate.
_FULL_RATE_STEPS = 100_000
_WARM_START_MULTIPLIER = 0.03  # It rises by 1 in `_FULL_RATE_STEPS`.
_SIZE_OF_CHANGES = 0.25  # As targets beside the values, whose std is 1.
_WEIGHT_DECAY = 0.1
# SOAP would learn the noise in noisy targets too, and spoil the gradients. So its damping and the
# weight decay grow with the mean squared error.
_DAMPING = 0.05
_DECAY_BY_NOISE = 20.0
_PESSIMISM_MEMORY = 0.9
_AUTO_LAMBDA = 0.45
_PESSIMISTS_LAMBDA = 0.7  # With the shorter trace, Hopper is slow to learn what leads to a fall.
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
    trace_lambda: float | str  # It may be "auto".
    learning_rate: float
    # An estimate of a policy's value does without pessimism, weight decay, the prediction of
    # changes and SOAP's rotations. They help a policy to learn, and bias its values.
    is_estimating: bool = False

    @cached_property
    def twin_q(self) -> TwinQ:
        return TwinQ(self.observed, len(self.action_centre), self.hidden_sizes)

    def network_for(self, shapes: Shapes) -> Network:
        return self.twin_q.network

    def initial_params(self, rng: np.random.Generator | None) -> Array:
        return self.twin_q.initial_params(rng)

    def optimizer_entries(self) -> State:
        return self.twin_q.training_entries()

    def initial_state(self, rng: np.random.Generator | None) -> State:
        return {
            **super().initial_state(rng),
            "pessimism": np.zeros(()),
            "x_rounding": np.zeros(()),
            "remaining": np.ones(()),
            "rate_multiplier": np.ones(()),
        }

    def warm_started(self, state: State, trained: State) -> State:
        """Return a new critic's state with trained values. It may lack the steps behind them.

        At its full rate it would then soon forget all actions but those in its few new steps.
        """
        own = {"y_started": np.ones(1, bool), "rate_multiplier": np.array(_WARM_START_MULTIPLIER)}
        return {**state, **trained, **own}

    def inputs(self, state: State, observations: Array, actions: Array) -> Array:
        """Return what the networks take."""
        inputs = np.empty((len(actions), self.network.inputs), np.float32)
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
            trace_lambda=self._lambda(state),
        )

    def begin(self, state: State, batch: Batch, context: Context) -> State:
        if not (new_rows := context.group.allreduce(np.count_nonzero(batch["new"]))):
            return state
        multiplier = min(1.0, float(state["rate_multiplier"] + new_rows / _FULL_RATE_STEPS))
        own = {"x_rounding": np.array(context.rounding), "rate_multiplier": np.array(multiplier)}
        return super().begin({**state, **own}, batch, context)

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        group, threads = context.group, context.threads
        if not self.is_estimating:
            state = _with_pessimism(state, batch, group)
        targets = self.targets(state, batch, threads)[:, None]
        state, scaled = self.rescaled(state, targets, _least_std(state), group)
        inputs = self.inputs(state, batch["observations"], batch["actions"])
        changes = self._changes(state, inputs, batch, group)
        rows = Batch({"inputs": inputs, "targets": np.hstack([scaled, changes], dtype=np.float32)})

        measured = rows.select(context.rng.permutation(len(rows))[:MEASURED_ROWS])
        shared_error, before = self._measure(state, measured, group)
        state = _with_values_shifted(state, self.network, shared_error)
        steps = math.ceil(context.counts.sum() / MINIBATCH_ROWS)
        noise = min(before, 1.0)
        rate = annealed(self.learning_rate, state)
        plan = Pass(steps, rate, _DAMPING * noise**2, rotates=not self.is_estimating)
        decay = 0.0 if self.is_estimating else _WEIGHT_DECAY * (1 + _DECAY_BY_NOISE * noise)
        moved = self.twin_q.trained(state, rows, plan, decay, context)
        # Between rare large targets the last weights grow, and a sweep may carry all values off.
        shared_error, after = self._measure(moved, measured, group)
        if (shifted := _with_values_shifted(moved, self.network, shared_error)) is not moved:
            moved, (_, after) = shifted, self._measure(shifted, measured, group)
        return Step(moved, HALF_LOG_2PI + before / 2, HALF_LOG_2PI + after / 2, evaluations=steps)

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

    def _lambda(self, state: State) -> float:
        if not isinstance(self.trace_lambda, str):
            return self.trace_lambda
        return _PESSIMISTS_LAMBDA if state["pessimism"] > 0 else _AUTO_LAMBDA

    def _changes(self, state: State, inputs: Array, batch: Batch, group: Group) -> Array:
        """Return the targets beside the values."""
        if self.is_estimating or not self.twin_q.predicted_changes:
            return np.zeros((len(batch), self.twin_q.predicted_changes), np.float32)
        following = self.inputs(state, batch["next_observations"], batch["next_actions"])
        return _SIZE_OF_CHANGES * self.twin_q.scaled_changes(inputs, following, group)

    def _measure(self, state: State, rows: Batch, group: Group) -> tuple[float, float]:
        """Return the mean and the mean square of the group's targets less their values."""
        errors = rows["targets"][:, 0] - self.twin_q.values(state, rows["inputs"], 1)
        total, squares, count = group.allreduce(
            np.array([errors.sum(), errors @ errors, len(rows)])
        )
        return total / count, squares / count


def _least_std(state: State) -> Array:
    """All accepted rewards may still be in the buffer, so their range bounds the targets' std."""
    low, high = np.nan_to_num(accepted_range(state), posinf=0, neginf=0)
    size = np.where(differ(low, high), high - low, np.abs(high))
    return np.maximum(MOST_SHRINKAGE * state["y_std"], REWARD_SHARE * size)


def _with_pessimism(state: State, sweep: Batch, group: Group) -> State:
    """Once a step has terminated, be as pessimistic as the rewards' spread is even.

    Pessimism keeps a policy from falls that end an episode, and elsewhere only slows it. Where a
    few rewards dwarf the others, twins disagree most wherever those may come, and their smaller
    value keeps a policy away. So the measure is the rewards' interquartile range over their std.
    """
    is_resting = state["pessimism"] == 0
    if is_resting and not group.allreduce(int(sweep["terminated"].any())):
        return state
    rewards = clipped(state, sweep["rewards"])
    _, lower, upper, _ = quartiles(rewards, group)[:, 0]
    (std,) = np.sqrt(moments_of(rewards, group).var)
    wanted = min(1.0, (upper - lower) / std) if std else 0.0
    pessimism = _PESSIMISM_MEMORY * state["pessimism"] + (1 - _PESSIMISM_MEMORY) * wanted
    if is_resting and pessimism > 0 and state["y_std"] > LEAST_STD:  # The first has been trained.
        state = with_twin_copied(state)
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
