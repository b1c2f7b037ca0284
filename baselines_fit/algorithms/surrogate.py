"""The policy's side of the on-policy algorithms: a surrogate loss on standardised advantages."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch
from ..engines.losses import Loss, Surrogate
from ..fitting.fit import Fit
from ..fitting.learner import Step
from ..fitting.popart import preserve_outputs
from ..fitting.standardizing import STATISTICS
from ..networks.layers import Dense
from ..networks.network import Network
from ..networks.towers import Shapes, tower_for
from ..optimizers.context import Context, State
from ..optimizers.objective import Objective
from ..parallel.group import Group
from ..runs.settings import setting
from ..stats.moments import batch_mean, moments_of
from ..stats.normalization import constants_of, target_scale
from .learner import PolicyLearner
from .settings import AlgorithmSettings

_MOST_AUTO_STD = 0.6
_TAIL = 5.0  # In stds of a batch's advantages.
_TAIL_MEMORY = 0.95  # This much of the rare steps' std is left after a batch.
_MOST_WEIGHT = 4.0  # In the root mean square of an input's first weights.


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(AlgorithmSettings):
    gae_lambda: float = setting(0.95, "the advantages' lambda", check=checks.fraction)
    init_std: float | str | None = setting(
        1.0,
        "a Gaussian policy's first std, where the bounds are 1 from the centre; auto is "
        "1 / sqrt(n) for an action of n numbers, but at most 0.6",
        check=checks.or_auto(checks.number),
    )
    entropy: float = setting(
        0.0, "the weight of the entropy bonus", check=partial(checks.number, closed="[")
    )


def first_std(init_std: Any, width: int) -> float:
    """With "auto", the noise as a whole is no longer than 1, however many parts an action has."""
    return min(_MOST_AUTO_STD, width**-0.5) if init_std == "auto" else init_std


@dataclass(frozen=True, kw_only=True)
class SurrogateLearner(PolicyLearner):
    """It turns a batch into an `Objective`, and an algorithm implements `improve`."""

    settings: OnPolicySettings

    def network_for(self, shapes: Shapes) -> Network:
        inputs, outputs = self.observed, self.actions.width
        tower = tower_for(shapes, tuple(self.settings.hidden_sizes), outputs)
        numbers, choices = self.actions.numbers, self.actions.sizes
        if numbers == 0:
            return Network(inputs, outputs, tower, "none", choices=choices)
        init_std = first_std(self.settings.init_std, numbers)
        return Network(inputs, outputs, tower, "vector", init_std=init_std, choices=choices)

    @property
    def template(self) -> Batch:
        columns = {
            "observations": np.zeros((0, self.network.inputs)),
            "actions": np.zeros((0, self.network.outputs)),  # A discrete action is one-hot.
            "advantages": np.zeros(0),
            "valid": np.zeros(0, bool),
        }
        if self.masks:
            columns["masks"] = np.zeros((0, sum(self.actions.sizes)), bool)
        return Batch(columns)

    @property
    def loss(self) -> Loss:
        return Surrogate(self.distribution, entropy=self.settings.entropy)

    @abstractmethod
    def improve(self, state: State, objective: Objective) -> Step:
        """Update the policy on one batch. The objective is the mean of `loss` over the group.

        Its batch has ``inputs``, ``actions``, standardised ``advantages`` and ``old_outputs``.
        Those are `MASKED` for an action that was not allowed, and the engine then rules it out.
        """

    def initial_state(self, rng: np.random.Generator | None) -> State:
        return {
            **super().initial_state(rng),
            "tail_std": np.zeros(()),
            # Only a batch that is known to have no false reward bears on the scale of later ones.
            "has_no_outlier": np.array(True),
        }

    def figures(self, before: State, after: State, fit: Fit) -> dict[str, float]:
        predict = self.predictor(before, fit.context.threads)

        def entropies(chunk: Batch) -> Array:
            outputs, _ = predict(chunk["observations"], True)
            return self.distribution.entropy(
                self.masked(outputs, chunk["masks"] if self.masks else None)
            )

        return {"Entropy": batch_mean(fit.good, entropies, 1, fit.group).item()}

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        """Update the policy that took the actions, and only then its inputs' statistics.

        A new policy acts alike in every state, so it can have its first statistics at once.
        """
        state = {**state, "x_rounding": np.array(context.rounding)}
        observations = batch["observations"]
        seen = self.with_observations_seen(state, observations, context)
        state = state if state["x_count"] else seen
        advantages, tail_std = _standardized(batch["advantages"], state["tail_std"], context.group)
        inputs = self.standardized(state, observations)
        outputs = self.engine.outputs(state["params"], inputs, context.threads)
        columns = {
            "inputs": inputs,
            "actions": batch["actions"].astype(np.float32),
            "advantages": advantages,
            "old_outputs": self.masked(outputs, batch["masks"] if self.masks else None),
        }
        objective = Objective(self.engine, self.loss, Batch(columns), state["params"], context)
        step = self.improve(state, objective)
        moved = {**step.state, **{name: seen[name] for name in STATISTICS}}
        if state["has_no_outlier"]:
            moved["tail_std"] = tail_std
        if isinstance(self.network.mean[0], Dense):
            moved["params"] = self._with_actions_kept(state, moved, inputs, context.group)
        return step._replace(state=moved)

    def _with_actions_kept(self, old: State, new: State, inputs: Any, group: Group) -> Array:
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
