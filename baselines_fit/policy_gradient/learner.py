"""A policy's update, as a learner: it shares the fit, the engines and the optimisers."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..batch import Batch
from ..engines.base import Engine, Predictor
from ..engines.choice import build_engine
from ..engines.losses import Loss, Surrogate
from ..fitting.learner import Learner, Step
from ..fitting.standardizing import INPUT_CLIP, initial_statistics, standardized, with_inputs_seen
from ..networks.network import Network
from ..optimizers.context import Context, State
from ..optimizers.objective import Objective
from ..stats.moments import moments_of
from ..stats.normalization import constants_of, identity, normalize_into, target_scale

_LAST_LAYER_SCALE = 0.01  # A new policy acts alike in every state.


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
    def loss(self) -> Loss:
        return Surrogate(self.network.distribution, entropy=self.entropy)

    @abstractmethod
    def improve(self, state: State, objective: Objective) -> Step:
        """Update the policy on one batch. The objective is the mean of `loss` over the group.

        Its batch has ``inputs``, ``actions``, standardised ``advantages`` and ``old_outputs``.
        """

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
        return {
            "params": network.initial_params(rng, "float32", _LAST_LAYER_SCALE),
            **identity(network.inputs, network.outputs)._asdict(),
            **initial_statistics(network.inputs),
            "x_rounding": np.zeros(()),  # It tells an export the dtype of the observations.
            **self.initial_entries(),
        }

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return {"params": self.network.size}

    def predictor(self, state: State, threads: int) -> Predictor:
        return self.engine.predictor(state["params"], constants_of(state), INPUT_CLIP, threads)

    def begin(self, state: State, batch: Batch, context: Context) -> State:
        state = {**state, "x_rounding": np.array(context.rounding)}
        return with_inputs_seen(state, self.network, batch["observations"], context)

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        inputs = standardized(state, self.network, batch["observations"])
        raw = batch["advantages"][:, None]
        mean, var, _ = moments_of(raw, context.group)
        advantages = np.empty(raw.shape, np.float32)
        normalize_into(advantages, raw, mean[None], target_scale(var)[None], None)
        columns = {
            "inputs": inputs,
            "actions": batch["actions"].astype(np.float32),
            "advantages": advantages[:, 0],
            "old_outputs": self.engine.outputs(state["params"], inputs, context.threads),
        }
        objective = Objective(self.engine, self.loss, Batch(columns), state["params"], context)
        return self.improve(state, objective)
