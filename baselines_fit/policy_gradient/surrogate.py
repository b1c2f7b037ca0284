"""What the algorithms share that learn from the advantages of their own latest steps."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..batch import Batch
from ..checks import Array
from ..engines.losses import Loss, Surrogate
from ..fitting.learner import Step
from ..fitting.rewriting import preserve_outputs
from ..fitting.standardizing import STATISTICS, standardized, with_inputs_seen
from ..networks.categorical import masked
from ..networks.layers import Dense
from ..networks.network import Network
from ..networks.towers import tower_for
from ..optimizers.context import Context, State
from ..optimizers.objective import Objective
from ..parallel.group import Group
from ..stats.moments import moments_of
from ..stats.normalization import constants_of, target_scale
from .actions import Actions, CategoricalActions
from .learner import PolicyLearner

_TAIL = 5.0  # In stds of a batch's advantages.
_TAIL_MEMORY = 0.95  # This much of the rare steps' std is left after a batch.
_MOST_WEIGHT = 4.0  # In the root mean square of an input's first weights.


@dataclass(frozen=True, kw_only=True)
class SurrogateLearner(PolicyLearner):
    """It turns a batch into an `Objective`, and an algorithm implements `improve`."""

    entropy: float
    masks: bool

    @classmethod
    def network_for(
        cls, shapes: list[list[int]], actions: Actions, settings: Mapping[str, Any]
    ) -> Network:
        inputs, outputs = sum(map(math.prod, shapes)), actions.width
        tower = tower_for(shapes, tuple(settings["hidden_sizes"]), outputs)
        if isinstance(actions, CategoricalActions):
            return Network(inputs, outputs, tower, "none", choices=actions.sizes)
        return Network(inputs, outputs, tower, "vector", init_std=settings["init_std"])

    @property
    def template(self) -> Batch:
        columns = {
            "observations": np.zeros((0, self.network.inputs)),
            "actions": np.zeros((0, self.network.outputs)),  # A discrete action is one-hot.
            "advantages": np.zeros(0),
            "valid": np.zeros(0, bool),
        }
        if self.masks:
            columns["masks"] = np.zeros((0, self.network.outputs), bool)
        return Batch(columns)

    @property
    def loss(self) -> Loss:
        return Surrogate(self.network.distribution, entropy=self.entropy)

    @abstractmethod
    def improve(self, state: State, objective: Objective) -> Step:
        """Update the policy on one batch. The objective is the mean of `loss` over the group.

        Its batch has ``inputs``, ``actions``, standardised ``advantages`` and ``old_outputs``.
        Those are `MASKED` for an action that was not allowed, and the engine then rules it out.
        """

    def scheduled(self, state: State, remaining: float) -> State:
        """Return the state for an update that has this share of the run ahead of it."""
        return state

    def figures(self, state: State, steps: list[Step]) -> dict[str, float]:
        """Return more entries for the log, given the state before an update and its outcome."""
        return {}

    def initial_state(self, rng: np.random.Generator | None) -> State:
        return {**super().initial_state(rng), "tail_std": np.zeros(())}

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        """Update the policy that took the actions, and only then its inputs' statistics.

        A new policy acts alike in every state, so it can have its first statistics at once.
        """
        state = {**state, "x_rounding": np.array(context.rounding)}
        observations = batch["observations"]
        seen = with_inputs_seen(state, observations, self.network.channels, self.one_hot, context)
        state = state if state["x_count"] else seen
        advantages, tail_std = _standardized(batch["advantages"], state["tail_std"], context.group)
        inputs = standardized(state, self.network, observations)
        outputs = self.engine.outputs(state["params"], inputs, context.threads)
        columns = {
            "inputs": inputs,
            "actions": batch["actions"].astype(np.float32),
            "advantages": advantages,
            "old_outputs": masked(outputs, batch["masks"] if self.masks else None),
        }
        objective = Objective(self.engine, self.loss, Batch(columns), state["params"], context)
        step = self.improve(state, objective)
        moved = {**step.state, **{name: seen[name] for name in STATISTICS}, "tail_std": tail_std}
        if isinstance(self.network.mean[0], Dense):
            moved["params"] = self._rewritten(state, moved, inputs, context.group)
        return step._replace(state=moved)

    def _rewritten(self, old: State, new: State, inputs: Any, group: Group) -> Array:
        """Return parameters that act under the new statistics as they did under the old.

        Without this, HalfCheetah is learned half as fast. An input that is outgrowing its scale
        keeps its weights, which would otherwise grow until the units saturate.
        """
        was_clipped = group.allreduce((np.abs(inputs) >= old["x_clip"]).sum(axis=0)) > 0
        sizes = np.sqrt(np.square(self.network.split(new["params"])[0]).mean(axis=1))
        is_kept = was_clipped | (sizes * new["x_std"] / old["x_std"] > _MOST_WEIGHT)
        before = {name: np.where(is_kept, new[name], old[name]) for name in ("x_mean", "x_std")}
        constants = constants_of({**old, **before}), constants_of(new)
        return preserve_outputs(self.network, new["params"], *constants)


def _standardized(advantages: Array, tail_std: Array, group: Group) -> tuple[Array, Array]:
    """Return the standardised advantages, and the part of their std that rare steps have given.

    If each batch had a scale of its own, those with a rare crash would count no more than those
    without, and the policy would take the risk. So that part of the scale fades only slowly.
    """
    mean, var, count = moments_of(advantages[:, None], group)
    squares = np.square(advantages - mean)
    tail_var = group.allreduce(squares[squares > _TAIL**2 * var].sum()) / count
    tail_std = np.maximum(np.sqrt(tail_var), _TAIL_MEMORY * tail_std)
    scale = np.maximum(target_scale(var), tail_std)
    return ((advantages - mean) / scale).astype(np.float32), np.asarray(tail_std)
