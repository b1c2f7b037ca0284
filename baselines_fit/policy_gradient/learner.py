"""A policy's update, as a learner: it shares the fit, the engines and the optimisers.

A row's targets are its action (one-hot if discrete) and, last, its advantage.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..checks import Array
from ..engines.base import Block, Engine, Head, Predictor
from ..engines.choice import build_engine
from ..fitting.batch import Batch
from ..fitting.learner import Context, Learner, Portion, State, Step
from ..fitting.optimization import OPTIMIZER_PREFIX, constants_of, optimize
from ..fitting.rewriting import preserve_outputs
from ..fitting.rows import Rows
from ..networks.network import Network
from ..optimizers.base import Optimizer
from ..optimizers.objective import Objective, old_outputs
from ..stats.moments import Moments, merged
from ..stats.normalization import identity, input_scale, target_scale
from ..storage.state_dicts import prefixed

CLIP = 10.0
_LAST_LAYER_SCALE = 0.01  # A new policy acts alike in every state.


@dataclass(frozen=True)
class _Resident:
    whole: Block

    @property
    def part_rows(self) -> int:
        return len(self)

    def __len__(self) -> int:
        return len(self.whole.x)

    def blocks(self) -> Iterator[Block]:
        yield self.whole

    def take(self, positions: slice | Array) -> Block:
        return self.whole.rows(positions)


@dataclass(frozen=True)
class PolicyLearner(Learner):
    network: Network
    optimizer: Optimizer
    step_size: float | None

    @cached_property
    def engine(self) -> Engine:
        return build_engine("fused", self.network, "float32")

    @property
    def trust_region(self) -> bool:
        return self.step_size is not None

    def initial_state(self, rng: np.random.Generator | None) -> State:
        network, params = self.network, np.zeros(self.network.size, np.float32)
        if rng is not None:
            params[:] = network.initial_params(rng)
            network.split(params)[len(network.mean.shapes) - 2] *= _LAST_LAYER_SCALE
        return {
            "params": params,
            **identity(network.inputs, network.outputs)._asdict(),
            "x_var": np.zeros((1, network.inputs)),
            "x_count": np.zeros(()),
            **prefixed(OPTIMIZER_PREFIX, self.optimizer.initial_state(network.size, "float32")),
        }

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return {"params": self.network.size}

    def predictor(self, state: State, threads: int) -> Predictor:
        return self.engine.predictor(state["params"], constants_of(state), CLIP, threads)

    def begin(self, state: State, rows: Rows, context: Context) -> State:
        """Add the group's observations to the running statistics, without changing the policy."""
        seen = Moments(state["x_mean"], state["x_var"], float(state["x_count"]))
        mean, var, count = merged(seen, rows.moments(context.group)[0])
        scale = input_scale(mean, var, rows.epsilon)
        new = {**state, "x_mean": mean, "x_std": scale, "x_var": var, "x_count": np.array(count)}
        if seen.weight:  # The first weights were drawn for standardised inputs, so they stay.
            new["params"] = preserve_outputs(
                self.network, state["params"], constants_of(state), constants_of(new)
            )
        return new

    def train(self, state: State, portion: Portion, context: Context) -> Step:
        rows, params, network = portion.rows, state["params"], self.network
        targets, constants = rows.target_moments(context.group), identity(0, network.outputs + 1)
        y_mean, y_std = constants.y_mean.copy(), constants.y_std.copy()
        y_mean[0, -1], y_std[0, -1] = targets.mean[-1], target_scale(targets.var)[-1]
        constants = constants_of(state)._replace(y_mean=y_mean, y_std=y_std)
        block = Batch(rows, constants, CLIP, "float32", 1.0, resident=True).take(slice(None))
        block = Block(block.x, block.y[:, :-1].copy(), advantages=block.y[:, -1].copy())
        block = replace(block, **old_outputs(self.engine, network, params, block, context.threads))
        head = Head.CATEGORICAL_SURROGATE if network.std_kind == "none" else Head.GAUSSIAN_SURROGATE
        objective = Objective(
            self.engine,
            network,
            head,
            _Resident(block),
            params,
            self.step_size,
            context.group,
            portion.counts,
            context.rng,
            context.threads,
        )
        return optimize(self.optimizer, objective, state)
