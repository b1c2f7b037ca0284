"""One sweep of an action-value critic: λ-returns from its own values, and a pass of Adam.

A sweep's batch is runs of steps laid end to end, with these columns.

- ``observations`` and ``next_observations`` are flat, and ``actions`` are in the environment's
  units. ``rewards`` is one column.
- ``next_actions`` are the policy's, and its ``bonus`` is added to their values.
- ``terminated`` says that nothing follows a step, and ``ends`` that the next row does not.
- ``new`` says that no fit has seen the step.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...batch import Batch
from ...checks import Array
from ...engines.base import Prediction, Predictor
from ...engines.losses import NegativeLogLikelihood
from ...fitting.learner import Learner, Step
from ...fitting.standardizing import initial_statistics, with_inputs_seen
from ...networks.gaussian import HALF_LOG_2PI
from ...networks.network import Network
from ...optimizers.context import OPTIMIZER_PREFIX, Context, State
from ...optimizers.descent import FIRST_MOMENT, SECOND_MOMENT, Schedule, adam_entries, descend
from ...parallel.group import Group
from ...paths.returns import discounted
from ...stats.moments import moments_of
from ...stats.normalization import normalize_into
from ..rewards import accepted_range, clipped, initial_histogram, quartiles
from ..scaling import (
    MOST_SHRINKAGE,
    REWARD_SHARE,
    differ,
    initial_scale,
    rescaled,
    with_values_started,
)
from .twins import Twins, for_each_twin

MINIBATCH_ROWS = 128
ACTION_RANGE = 2.0  # The networks get an action's bounds as ± this.
_FINAL_RATE = 0.1  # In units of the first rate.
_FULL_RATE_STEPS = 100_000
_CONTINUING_THROTTLE = 0.03  # It rises by 1 in `_FULL_RATE_STEPS`.
_WEIGHT_DECAY = 0.1
_PESSIMISM_MEMORY = 0.9
_LEARNED_SHIFT = 0.25  # In stds of the targets. The networks learn this much by themselves.
_MEASURED_ROWS = 128


def annealed(learning_rate: float, state: State) -> float:
    """The rate falls with the share of the run that remains, and in a long run with its steps."""
    of_share = _FINAL_RATE + (1 - _FINAL_RATE) * float(state["remaining"])
    of_steps = math.sqrt(_FULL_RATE_STEPS / max(float(state["x_count"]), _FULL_RATE_STEPS))
    return learning_rate * of_share * of_steps * float(state["throttle"])


@dataclass(frozen=True)
class QLearner(Learner):
    twins: Twins
    one_hot: Array  # Whether each observed input stands for a discrete part.
    action_centre: Array
    action_unit: Array  # This is half of each part's range, or 1 for a part that has none.
    discount: float
    trace_lambda: float
    learning_rate: float

    uses_blas = False

    @property
    def observed(self) -> int:
        """The width of a flat observation."""
        return self.twins.inputs - len(self.action_centre)

    def initial_state(self, rng: np.random.Generator | None) -> State:
        adam = adam_entries(self.twins.network.trainable, "float32")
        return {
            "params": self.twins.initial_params(rng),
            **initial_statistics(self.observed),
            **initial_scale(1),
            **initial_histogram(1),
            "pessimism": np.ones(()),
            **adam,
            **{name: np.stack([adam[name]] * 2) for name in (FIRST_MOMENT, SECOND_MOMENT)},
            "x_rounding": np.zeros(()),
            "remaining": np.ones(()),
            "throttle": np.ones(()),
        }

    def continuing(self, state: State, trained: State) -> State:
        """Return a new critic's state with trained values, but none of the steps behind them.

        At its full rate it would soon forget all actions but those in its few new steps.
        """
        own = {"y_started": np.ones(1, bool), "throttle": np.array(_CONTINUING_THROTTLE)}
        return {**state, **trained, **own}

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        """Count the weights and the constants, which together give the values."""
        names = ["params"] if trainable else self.initial_state(None)
        left_out = OPTIMIZER_PREFIX, "rewards."
        return {name: state[name].size for name in names if not name.startswith(left_out)}

    def inputs(self, state: State, observations: Array, actions: Array) -> Array:
        """Return what the networks take."""
        inputs = np.empty((len(actions), self.twins.inputs), np.float32)
        of_observations, of_actions = inputs[:, : self.observed], inputs[:, self.observed :]
        clip = float(state["x_clip"])
        normalize_into(of_observations, observations, state["x_mean"], state["x_std"], clip)
        scale = self.action_unit[None] / ACTION_RANGE
        normalize_into(of_actions, actions, self.action_centre[None], scale, clip)
        return inputs

    def values(self, state: State, observations: Array, actions: Array, threads: int) -> Array:
        scaled = self.twins.values(state, self.inputs(state, observations, actions), threads)
        return scaled * state["y_std"][0] + state["y_mean"][0]

    def gradients(self, state: State, observations: Array, actions: Array) -> Array:
        """Return dQ/da in the environment's units."""
        rows = Batch({"inputs": self.inputs(state, observations, actions)})
        parts = [np.zeros((0, len(self.action_unit)))]
        for chunk in rows.chunks(self.twins.engine.chunk_rows):
            _, gradients = self.twins.cautious(state).with_gradients(chunk["inputs"])
            parts.append(gradients[:, self.observed :])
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
        """Return Peng's Q(λ): G = r + γ (bonus + (1 - λ) Q(s', a') + λ G'). The policy gave a'.

        The trace has no off-policy correction (Kozuno et al., 2021). It stops at an end, and
        wherever a step did not lead to the next row.
        """
        observations, following = steps["observations"], steps["next_observations"]
        stops = steps["ends"] | steps["terminated"]
        stops[:-1] |= (following[:-1].astype(observations.dtype) != observations[1:]).any(axis=1)
        stops[-1:] = True
        next_values = self.values(state, following, steps["next_actions"], threads)
        later = steps["bonus"] + np.where(stops, 1, 1 - self.trace_lambda) * next_values
        rewards = clipped(state, steps["rewards"])[:, 0]
        terms = rewards + self.discount * np.where(steps["terminated"], 0, later)
        return discounted(terms, self.discount * self.trace_lambda, stops)

    def begin(self, state: State, batch: Batch, context: Context) -> State:
        new = batch.select(np.flatnonzero(batch["new"]))
        if not (new_rows := context.group.allreduce(len(new))):
            return state
        throttle = min(1.0, float(state["throttle"] + new_rows / _FULL_RATE_STEPS))
        state = with_inputs_seen(state, new["observations"], [], self.one_hot, context)
        state = {**state, "x_rounding": np.array(context.rounding), "throttle": np.array(throttle)}
        return with_values_started(state, self.twins.network, new, self.discount, context.group)

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        group, threads = context.group, context.threads
        state = _with_pessimism(state, clipped(state, batch["rewards"]), group)
        targets = self.targets(state, batch, threads)[:, None]
        state = _with_targets_scaled(state, self.twins.network, targets, group)
        rows = Batch(
            {
                "inputs": self.inputs(state, batch["observations"], batch["actions"]),
                "targets": (targets - state["y_mean"]) / state["y_std"],
            },
            context.rng.permutation(len(batch)),
        )
        steps = math.ceil(context.counts.sum() / MINIBATCH_ROWS)
        measured = rows.select(slice(_MEASURED_ROWS))
        shared_error, before = self._measure(state, measured, group)
        state = _with_values_shifted(state, self.twins.network, shared_error)
        # The networks take a thread each, unless their exchanges must come in order.
        at_once = min(threads, 2) if group.size == 1 else 1
        halved = context._replace(threads=threads // at_once)
        moved = for_each_twin(state, partial(self._descended, rows, steps, halved), at_once)
        _, after = self._measure(moved, measured, group)
        return Step(moved, before, after, evaluations=2 * steps)

    def _measure(self, state: State, rows: Batch, group: Group) -> tuple[float, float]:
        """Return by how much the group's targets exceed their values on average, and the loss."""
        errors = rows["targets"][:, 0] - self.twins.values(state, rows["inputs"], 1)
        total, squares, count = group.allreduce(
            np.array([errors.sum(), errors @ errors, len(rows)])
        )
        return total / count, HALF_LOG_2PI + squares / (2 * count)

    def _descended(self, rows: Batch, steps: int, context: Context, state: State) -> State:
        """Take one network's steps. AdamW's decay is so slow that it can come all at once."""
        rate = annealed(self.learning_rate, state)
        decayed = {**state, "params": state["params"] * math.exp(-rate * _WEIGHT_DECAY * steps)}
        schedule = Schedule(steps, 1, rate, rate)
        return descend(self.twins.engine, NegativeLogLikelihood(), decayed, rows, schedule, context)


def _with_targets_scaled(state: State, network: Network, targets: Array, group: Group) -> State:
    """All accepted rewards may still be in the memory, so their range bounds the std."""
    mean, var, _ = moments_of(targets, group)
    low, high = np.nan_to_num(accepted_range(state), posinf=0, neginf=0)
    size = np.where(differ(low, high), high - low, np.abs(high))
    least_std = np.maximum(MOST_SHRINKAGE * state["y_std"], REWARD_SHARE * size)
    return rescaled(state, network, mean[None], np.maximum(np.sqrt(var), least_std))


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
