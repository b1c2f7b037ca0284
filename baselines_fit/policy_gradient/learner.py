"""A policy's update, as a learner: it shares the fit, the engines and the optimisers."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..checks import Array
from ..engines.base import Block, Engine, InputScaling, Predictor
from ..engines.choice import build_engine
from ..engines.inputs import block_inputs
from ..engines.losses import Surrogate
from ..fitting.learner import Context, Learner, Portion, State, Step
from ..fitting.optimization import constants_of
from ..fitting.rows import Rows
from ..fitting.standardizing import INPUT_CLIP, initial_statistics, with_inputs_seen
from ..networks.network import Network
from ..optimizers.objective import Objective, old_outputs
from ..parallel.group import Group
from ..stats.moments import moments_of
from ..stats.normalization import identity, normalize_into, target_scale

_LAST_LAYER_SCALE = 0.01  # A new policy acts alike in every state.


class Samples(NamedTuple):
    """The steps that a policy is updated on. A discrete action is one-hot.

    The fit screens and records `Rows`, which have only inputs and targets. So the advantage travels
    beside the action there, as it does in the ``ys`` of a failure record. Only the two functions
    below know that.
    """

    observations: Array
    actions: Array
    advantages: Array

    @staticmethod
    def targets(actions: Array, advantages: Array) -> Array:
        """Return the ``ys`` of the rows that hold these actions and advantages."""
        return np.column_stack([actions, advantages])

    @classmethod
    def from_rows(cls, rows: Rows) -> "Samples":
        chunk = rows.read()
        return cls(observations=chunk.xs, actions=chunk.ys[:, :-1], advantages=chunk.ys[:, -1])


@dataclass(frozen=True)
class _BlockSource:
    """The `Source` of rows that are all in one block."""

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


@dataclass(frozen=True, kw_only=True)
class PolicyLearner(Learner):
    """What the algorithms share: the policy's statistics, and its batch as an `Objective`.

    An algorithm adds its own settings as fields, lists the defaults of all that it has, and
    implements `improve`.
    """

    network: Network
    entropy: float

    defaults: ClassVar[dict[str, Any]]

    @cached_property
    def engine(self) -> Engine:
        return build_engine("fused", self.network, "float32")

    @property
    def loss(self) -> Surrogate:
        return Surrogate(entropy=self.entropy)

    @abstractmethod
    def improve(self, state: State, block: Block, objective: Objective) -> Step:
        """Update the policy on one batch. The objective is the mean of `loss` over the group."""

    def initial_entries(self) -> State:
        """Return what the algorithm adds to a new policy's state."""
        return {}

    def scheduled(self, state: State, remaining: float) -> State:
        """Return the state for an update that has this share of the run ahead of it."""
        return state

    def figures(self, state: State, steps: list[Step]) -> dict[str, float]:
        """Return more entries for the log, given the state before an update and its outcome."""
        return {}

    def initial_state(self, rng: np.random.Generator | None) -> State:
        network = self.network
        params = np.zeros(network.size, np.float32)
        if rng is not None:
            params[:] = network.initial_params(rng)
            last_weights = network.split(params)[len(network.mean.shapes) - 2]
            last_weights *= _LAST_LAYER_SCALE
        return {
            "params": params,
            **identity(network.inputs, network.outputs)._asdict(),
            **initial_statistics(network.inputs),
            "x_rounding": np.zeros(()),  # It tells an export the dtype of the observations.
            **self.initial_entries(),
        }

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return {"params": self.network.size}

    def predictor(self, state: State, threads: int) -> Predictor:
        return self.engine.predictor(state["params"], constants_of(state), INPUT_CLIP, threads)

    def begin(self, state: State, rows: Rows, context: Context) -> State:
        state = {**state, "x_rounding": np.array(rows.epsilon)}
        observations = rows.take(rows.xs)
        return with_inputs_seen(state, self.network, observations, rows.epsilon, context.group)

    def train(self, state: State, portion: Portion, context: Context) -> Step:
        block = self._block(state, Samples.from_rows(portion.rows), context)
        objective = Objective(
            engine=context.watched(self.engine, self.network),
            network=self.network,
            loss=self.loss,
            source=_BlockSource(block),
            start=state["params"],
            step_size=None,
            group=context.group,
            counts=portion.counts,
            rng=context.rng,
            threads=context.threads,
        )
        return self.improve(state, block, objective)

    def _block(self, state: State, samples: Samples, context: Context) -> Block:
        """Return the samples as an engine takes them, with the outputs of the policy as it is."""
        standardizing = InputScaling(state["x_mean"], state["x_std"], INPUT_CLIP)
        x, scaling = block_inputs(self.network, samples.observations, standardizing)
        block = Block(
            x=x,
            y=np.ascontiguousarray(samples.actions, np.float32),
            advantages=_standardized(samples.advantages, context.group),
            scaling=scaling,
        )
        old = old_outputs(self.engine, self.network, state["params"], block, context.threads)
        return old.added_to(block)


def _standardized(advantages: Array, group: Group) -> Array:
    """Return advantages in float32, with mean 0 and std 1 across the group."""
    column = advantages[:, None]
    moments = moments_of(column, group)
    standardized = np.empty(column.shape, np.float32)
    normalize_into(standardized, column, moments.mean[None], target_scale(moments.var)[None], None)
    return standardized[:, 0]
