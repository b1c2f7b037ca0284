"""The critic's fit: sweeps that each compute λ-returns anew, and take Adam steps towards them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...checks import Array
from ...engines.base import AdamState, Block, Engine, InputScaling, Minibatches, Predictor
from ...engines.choice import build_engine
from ...engines.inputs import block_inputs, block_predictor
from ...engines.losses import NegativeLogLikelihood
from ...fitting.learner import Context, Learner, Portion, State, Step
from ...fitting.optimization import OPTIMIZER_PREFIX, constants_of
from ...fitting.rows import Rows
from ...fitting.standardizing import INPUT_CLIP, initial_statistics, with_inputs_seen
from ...networks.gaussian import HALF_LOG_2PI
from ...networks.network import Network
from ...optimizers.adam import AdamOptimizer, step_schedule
from ...optimizers.minibatches import edges_of
from ...stats.moments import moments_of
from ...storage.state_dicts import prefixed, under
from ..rewards import clipped, spread_of
from . import scaling
from .transitions import Transitions

LEARNING_RATE = 3e-3  # It falls to 0 across the sweeps.
SWEEPS = 4
DRAWS_PER_ROW = 6  # A sweep draws this many rows for each new one.
MOST_DRAWS = 2**16  # A sweep draws no more than this, or than there are new rows.
MINIBATCH_ROWS = (64, 256)  # A minibatch is an eighth of the new rows, within these bounds.
MOST_STEPS = 256  # A sweep takes no more steps than this, since in a group each is an exchange.


@dataclass(frozen=True)
class CriticLearner(Learner):
    network: Network
    discounts: tuple[float, ...]
    gae_lambda: float

    @cached_property
    def engine(self) -> Engine:
        return build_engine("fused", self.network, "float32")

    def initial_state(self, rng: np.random.Generator | None) -> State:
        network = self.network
        params = np.zeros(network.size, np.float32)
        if rng is not None:
            params[:] = network.initial_params(rng)
            last_weights, _ = scaling.last_layer(network, params)
            last_weights[:] = 0
        adam = AdamOptimizer().initial_state(network.trainable, "float32")
        return {
            "params": params,
            **initial_statistics(network.inputs),
            **scaling.initial_state(network.outputs),
            **prefixed(OPTIMIZER_PREFIX, adam),
        }

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        """Count the weights and the constants, which together give the values."""
        if trainable:
            return {"params": self.network.trainable}
        sizes = {
            name: array.size
            for name, array in self.initial_state(None).items()
            if not name.startswith(OPTIMIZER_PREFIX)
        }
        return sizes | {"params": self.network.trainable}

    def predictor(self, state: State, threads: int) -> Predictor:
        return self.engine.predictor(state["params"], constants_of(state), INPUT_CLIP, threads)

    def begin(self, state: State, rows: Rows, context: Context) -> State:
        steps = Transitions.from_rows(rows)
        group = context.group
        observations = steps.observations[steps.new]
        state = with_inputs_seen(state, self.network, observations, rows.epsilon, group)
        spread = spread_of(steps.rewards[steps.new], group)
        terminates = bool(group.allreduce(int(steps.terminated[steps.new].any())))
        discounts = np.array(self.discounts)
        return scaling.with_rewards_seen(state, self.network, spread, terminates, discounts)

    def train(self, state: State, portion: Portion, context: Context) -> Step:
        steps = Transitions.from_rows(portion.rows)
        steps = replace(steps, rewards=clipped(state, steps.rewards))
        observations, successors = steps.distinct_observations()
        standardizing = InputScaling(state["x_mean"], state["x_std"], INPUT_CLIP)
        inputs, x_scaling = block_inputs(self.network, observations, standardizing)
        new_rows = int(context.group.allreduce(int(steps.new.sum())))

        def values_of(x: Array, state: State) -> Array:
            params = state["params"]
            predict = block_predictor(self.engine, self.network, params, x_scaling, context.threads)
            return predict(x, False).mean * state["y_std"] + state["y_mean"]

        start = state
        values_before = values_of(inputs, state)
        values = values_before
        for sweep in range(SWEEPS):
            if sweep > 0:
                values = values_of(inputs, state)
            advantages = steps.advantages(
                values, successors, np.array(self.discounts), self.gae_lambda
            )
            targets = values[: len(steps)] + advantages
            moments = moments_of(targets, context.group)
            state = scaling.with_targets_scaled(state, self.network, moments, start)
            y = ((targets - state["y_mean"]) / state["y_std"]).astype(np.float32)
            block = Block(x=inputs[: len(steps)], y=y, scaling=x_scaling)
            state = self._sweep(state, block, sweep, new_rows, portion.counts, context)

        # Both losses are against the last targets, and on the new rows alone.
        new = np.flatnonzero(steps.new)
        predictions = np.stack([values_before[new], values_of(inputs[new], state)])
        errors = np.square((predictions - targets[new]) / state["y_std"]).sum(axis=(1, 2))
        errors = context.group.allreduce(errors) / new_rows
        loss_before, loss_after = self.network.outputs * HALF_LOG_2PI + errors / 2
        adam_steps = state[OPTIMIZER_PREFIX + "steps"] - start[OPTIMIZER_PREFIX + "steps"]
        return Step(state, loss_before, loss_after, evaluations=int(adam_steps))

    def _sweep(
        self, state: State, block: Block, sweep: int, new_rows: int, counts: Array, context: Context
    ) -> State:
        """Take Adam's steps on one set of targets. Each rank draws in proportion to its rows."""
        group = context.group
        wanted = min(DRAWS_PER_ROW * new_rows, max(MOST_DRAWS, new_rows))
        total_rows = counts.sum()
        draws = (wanted * counts + total_rows - 1) // total_rows  # Each rank's share is rounded up.
        minibatch_rows = int(np.clip(new_rows // 8, *MINIBATCH_ROWS))
        steps = min(math.ceil(wanted / minibatch_rows), MOST_STEPS)
        order = _draw(len(block.x), int(draws[group.rank]), context.rng)
        edges = edges_of(draws, group.rank, steps, 0, steps)

        adam = under(OPTIMIZER_PREFIX, state)
        numbers = np.arange(steps)
        rates = LEARNING_RATE * (1 - (sweep + numbers / steps) / SWEEPS)
        # A gradient is divided by its minibatch's rows over the whole group.
        sizes = np.diff(edges_of(draws.sum(keepdims=True), 0, steps, 0, steps))
        schedule = step_schedule(sizes, rates, adam["steps"] + numbers)

        engine = context.watched(self.engine, self.network)
        start = AdamState(state["params"], adam["first_moment"], adam["second_moment"])
        descent = engine.descent(start, NegativeLogLikelihood(), math.inf, context.threads)
        reduce = group.allreduce if group.size > 1 else None
        descent.run(Minibatches(block, order, edges, schedule), reduce)
        result = descent.result()
        adam = {
            "first_moment": result.first_moment,
            "second_moment": result.second_moment,
            "steps": adam["steps"] + steps,
        }
        return {**state, "params": result.params, **prefixed(OPTIMIZER_PREFIX, adam)}


def _draw(rows: int, count: int, rng: np.random.Generator) -> Array:
    """Draw ``count`` row numbers, from as many shuffles of all the rows as that takes."""
    if rows == 0:
        return np.zeros(0, np.int64)
    shuffles = [rng.permutation(rows) for _ in range(math.ceil(count / rows))]
    return np.concatenate(shuffles)[:count]
