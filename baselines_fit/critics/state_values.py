"""The `Critic`'s fit: sweeps that each compute V-trace's targets anew, and take Adam's steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..baselines.outliers import OUTLIER, clipped, differ
from ..checks import Array
from ..data.batch import Batch
from ..data.returns import generalized_advantages
from ..engines.losses import NegativeLogLikelihood
from ..fitting.learner import Step
from ..networks.gaussian import HALF_LOG_2PI
from ..networks.network import Network
from ..networks.towers import Shapes, tower_for
from ..optimizers.context import Context, State
from ..optimizers.descent import STEPS, Schedule, descend
from ..parallel.group import Group
from ..stats.moments import quartiles
from .learner import MOST_SHRINKAGE, REWARD_SHARE, CriticLearner
from .transitions import other_observations

LEARNING_RATE = 3e-3  # It falls to 0 across the sweeps.
SWEEPS = 4
DRAWS_PER_ROW = 6  # A sweep draws this many rows for each new one.
MOST_DRAWS = 2**16  # A sweep draws no more than this, or than there are new rows.
MINIBATCH_ROWS = (64, 256)  # A minibatch is an eighth of the new rows, within these bounds.
MOST_STEPS = 256  # A sweep takes no more steps than this, since in a group each is an exchange.


@dataclass(frozen=True, kw_only=True)
class StateValueLearner(CriticLearner):
    gae_lambda: float

    def network_for(self, shapes: Shapes) -> Network:
        heads = len(self.discounts)
        tower = tower_for(shapes, self.hidden_sizes, heads)
        return Network(self.observed, heads, tower, "vector", learn_std=False)

    def initial_state(self, rng: np.random.Generator | None) -> State:
        rare_reward = np.zeros(len(self.discounts))  # The size of the largest so far.
        return {**super().initial_state(rng), "rare_reward": rare_reward}

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return super().param_sizes(state, trainable) | {"params": self.network.trainable}

    def estimator(
        self, steps: Batch, gae_lambda: float, threads: int
    ) -> Callable[[State], tuple[Array, Array]]:
        """Return a function that gives the steps' values and advantages under a state."""
        observations, rewards, ends = steps["observations"], steps["rewards"], steps["ends"]
        goes_on, ratios = ~steps["terminated"][:, None], steps["ratios"]
        others, successors = other_observations(steps)

        def estimate(state: State) -> tuple[Array, Array]:
            predict = self.predictor(state, threads)
            values = predict(observations, False).outputs
            of_all = np.vstack([values, predict(others, False).outputs])
            next_values = np.where(goes_on, of_all[successors], 0)
            return values, generalized_advantages(
                rewards, values, next_values, ends, self.discounts, gae_lambda, ratios
            )

        return estimate

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        group = context.group
        steps = batch.with_columns(rewards=clipped(state, batch["rewards"]))
        observations = steps["observations"]
        estimate = self.estimator(steps, self.gae_lambda, context.threads)
        inputs = self.standardized(state, observations)
        new = np.flatnonzero(steps["new"])
        new_rows = int(group.allreduce(len(new)))
        state, centre, least_std = self._scale_for(state, steps["rewards"], group)

        start = state
        for sweep in range(SWEEPS):
            values, advantages = estimate(state)
            if sweep == 0:
                values_before = values[new]
            targets = values + advantages
            state, scaled = self.rescaled(state, targets, least_std, group, centre)
            rows = Batch({"inputs": inputs, "targets": scaled})
            state = self._sweep(state, rows, sweep, new_rows, context)

        # Both losses are against the last targets, and on the new rows alone.
        of_new = observations if len(new) == len(steps) else observations[new]
        values_after = self.predictor(state, context.threads)(of_new, False).outputs
        errors = (np.stack([values_before, values_after]) - targets[new]) / state["y_std"]
        errors = group.allreduce(np.square(errors).sum(axis=(1, 2))) / new_rows
        loss_before, loss_after = self.network.outputs * HALF_LOG_2PI + errors / 2
        return Step(state, loss_before, loss_after, evaluations=int(state[STEPS] - start[STEPS]))

    def _scale_for(self, state: State, rewards: Array, group: Group) -> tuple[State, Array, Array]:
        """Note any rare reward, and return a fit's centre and its least std.

        The centre stays put, since one that followed the targets stops exploring MountainCar.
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
