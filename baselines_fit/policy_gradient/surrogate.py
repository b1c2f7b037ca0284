"""What the algorithms share that learn from the advantages of their own latest steps."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..batch import Batch
from ..engines.losses import Loss, Surrogate
from ..fitting.learner import Step
from ..fitting.standardizing import standardized, with_inputs_seen
from ..networks.categorical import masked
from ..networks.network import Network
from ..networks.towers import tower_for
from ..optimizers.context import Context, State
from ..optimizers.objective import Objective
from ..stats.moments import moments_of
from ..stats.normalization import normalize_into, target_scale
from .actions import Actions, CategoricalActions
from .learner import PolicyLearner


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

    def begin(self, state: State, batch: Batch, context: Context) -> State:
        state = {**state, "x_rounding": np.array(context.rounding)}
        return with_inputs_seen(state, self.network, batch["observations"], context)

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        inputs = standardized(state, self.network, batch["observations"])
        raw = batch["advantages"][:, None]
        mean, var, _ = moments_of(raw, context.group)
        advantages = np.empty(raw.shape, np.float32)
        normalize_into(advantages, raw, mean[None], target_scale(var)[None], None)
        outputs = self.engine.outputs(state["params"], inputs, context.threads)
        columns = {
            "inputs": inputs,
            "actions": batch["actions"].astype(np.float32),
            "advantages": advantages[:, 0],
            "old_outputs": masked(outputs, batch["masks"] if self.masks else None),
        }
        objective = Objective(self.engine, self.loss, Batch(columns), state["params"], context)
        return self.improve(state, objective)
