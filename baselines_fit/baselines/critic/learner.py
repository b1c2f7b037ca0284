"""The critic's fit: sweeps that each compute λ-returns anew, and take Adam steps towards them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...batch import Batch
from ...checks import Array
from ...engines.base import Engine, Predictor
from ...engines.choice import build_engine
from ...engines.losses import NegativeLogLikelihood
from ...fitting.learner import Learner, Step
from ...fitting.standardizing import initial_statistics, standardized, with_inputs_seen
from ...networks.gaussian import HALF_LOG_2PI
from ...networks.network import Network
from ...optimizers.context import OPTIMIZER_PREFIX, Context, State
from ...optimizers.descent import STEPS, Schedule, adam_entries, descend
from ...parallel.group import Group
from ...stats.moments import moments_of
from ...stats.normalization import constants_of
from ..rewards import OUTLIER, clipped, initial_histogram, quartiles
from ..scaling import (
    MOST_SHRINKAGE,
    REWARD_SHARE,
    differ,
    initial_scale,
    rescaled,
    with_values_started,
)
from .transitions import advantages_of, other_observations

LEARNING_RATE = 3e-3  # It falls to 0 across the sweeps.
SWEEPS = 4
DRAWS_PER_ROW = 6  # A sweep draws this many rows for each new one.
MOST_DRAWS = 2**16  # A sweep draws no more than this, or than there are new rows.
MINIBATCH_ROWS = (64, 256)  # A minibatch is an eighth of the new rows, within these bounds.
MOST_STEPS = 256  # A sweep takes no more steps than this, since in a group each is an exchange.
_MEAN_SHARE = 0.2  # Without it, MountainCar is not explored.


@dataclass(frozen=True)
class CriticLearner(Learner):
    network: Network
    one_hot: Array  # Whether each input stands for a discrete observation.
    discounts: Array
    gae_lambda: float

    uses_blas = False

    @cached_property
    def engine(self) -> Engine:
        return build_engine("fused", self.network, "float32")

    def initial_state(self, rng: np.random.Generator | None) -> State:
        network = self.network
        return {
            "params": network.initial_params(rng, "float32", last_scale=0),
            **initial_statistics(network.inputs),
            **initial_scale(network.outputs),
            "rare_reward": np.zeros(network.outputs),  # The size of the largest so far.
            **initial_histogram(network.outputs),
            **adam_entries(network.trainable, "float32"),
        }

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        """Count the weights and the constants, which together give the values."""
        names = [] if trainable else self.initial_state(None)
        left_out = OPTIMIZER_PREFIX, "rewards."
        sizes = {name: state[name].size for name in names if not name.startswith(left_out)}
        return sizes | {"params": self.network.trainable}

    def predictor(self, state: State, threads: int) -> Predictor:
        clip = float(state["x_clip"])
        return self.engine.predictor(state["params"], constants_of(state), clip, threads)

    def begin(self, state: State, batch: Batch, context: Context) -> State:
        # Selecting copies, and a simulator's batch may have a hundred megabytes.
        new = batch if batch["new"].all() else batch.select(np.flatnonzero(batch["new"]))
        state = with_inputs_seen(
            state, new["observations"], self.network.channels, self.one_hot, context
        )
        return with_values_started(state, self.network, new, self.discounts, context.group)

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        steps = batch.with_columns(rewards=clipped(state, batch["rewards"]))
        observations = steps["observations"]
        others, successors = other_observations(steps)
        inputs = standardized(state, self.network, observations)
        new = np.flatnonzero(steps["new"])
        new_rows = int(context.group.allreduce(len(new)))

        state, centre, least_std = self._scale_for(state, steps["rewards"], context.group)
        start = state
        for sweep in range(SWEEPS):
            predict = self.predictor(state, context.threads)
            values = np.vstack([predict(xs, False).outputs for xs in (observations, others)])
            if sweep == 0:
                values_before = values[new]
            advantages = advantages_of(steps, values, successors, self.discounts, self.gae_lambda)
            targets = values[: len(steps)] + advantages
            mean, var, _ = moments_of(targets, context.group)
            # Values far from the centre need larger steps than their spread would give.
            std = np.sqrt(var + np.square(_MEAN_SHARE * (mean - centre)))
            state = rescaled(state, self.network, centre, np.maximum(std, least_std))
            scaled = (targets - state["y_mean"]) / state["y_std"]
            rows = Batch({"inputs": inputs, "targets": scaled})
            state = self._sweep(state, rows, sweep, new_rows, context)

        # Both losses are against the last targets, and on the new rows alone.
        of_new = observations if len(new) == len(steps) else observations[new]
        values_after = self.predictor(state, context.threads)(of_new, False).outputs
        errors = (np.stack([values_before, values_after]) - targets[new]) / state["y_std"]
        errors = context.group.allreduce(np.square(errors).sum(axis=(1, 2))) / new_rows
        loss_before, loss_after = self.network.outputs * HALF_LOG_2PI + errors / 2
        return Step(state, loss_before, loss_after, evaluations=int(state[STEPS] - start[STEPS]))

    def _scale_for(self, state: State, rewards: Array, group: Group) -> tuple[State, Array, Array]:
        """Note any rare reward, and return a fit's centre and its least std.

        The centre stays put, since one that followed the targets would stop MountainCar's search.
        It only gives way to rewards that have become too small to add up to it.
        """
        least, lower, upper, greatest = quartiles(rewards, group)
        bound = np.maximum(-least, greatest) / (1 - self.discounts)
        centre = np.fmax(np.fmin(state["y_mean"], bound), -bound)  # At γ = 1, 0 / 0 is no bound.

        is_rare = greatest - least > OUTLIER * (upper - lower)
        rare = np.maximum(state["rare_reward"], np.where(is_rare, greatest - least, 0))
        # Equal rewards say nothing about the scale.
        shrinkage = np.where(differ(least, greatest), MOST_SHRINKAGE, 1)
        least_std = np.maximum(shrinkage * state["y_std"], REWARD_SHARE * rare)
        return {**state, "rare_reward": rare}, centre, least_std

    def _sweep(
        self, state: State, rows: Batch, sweep: int, new_rows: int, context: Context
    ) -> State:
        """Take Adam's steps on one set of targets. Each rank draws in proportion to its rows."""
        wanted = min(DRAWS_PER_ROW * new_rows, max(MOST_DRAWS, new_rows))
        draws = -(-wanted * context.counts // context.counts.sum())  # Each share is rounded up.
        own = draws[context.group.rank]
        order = np.zeros(0, np.int64)
        while len(order) < own:
            order = np.append(order, context.rng.permutation(len(rows)))

        minibatch_rows = int(np.clip(new_rows // 8, *MINIBATCH_ROWS))
        steps = min(math.ceil(wanted / minibatch_rows), MOST_STEPS)
        rates = LEARNING_RATE * (1 - np.array([sweep, sweep + 1]) / SWEEPS)
        return descend(
            self.engine,
            NegativeLogLikelihood(),
            state,
            rows.select(order[:own]),
            Schedule(steps, 1, *rates),
            context._replace(counts=draws),
        )
