"""What the learners of both critics share: their state, and the scale of their values (PopArt).

When the scale changes, the last layer is rewritten so that the values stay put. Targets are
bootstrapped from the values, so a jump in them would be learned as a fact.
"""

from dataclasses import dataclass

import numpy as np

from ..baselines.outliers import accepted_range, clipped, differ, initial_histogram
from ..checks import Array
from ..data.batch import Batch
from ..fitting.popart import preserve_outputs
from ..fitting.standardizing import StandardizedLearner
from ..optimizers.context import OPTIMIZER_PREFIX, Context, State
from ..optimizers.descent import adam_entries
from ..parallel.group import Group
from ..stats.moments import moments_of
from ..stats.normalization import constants_of

# Between two sparse rewards the targets vanish, and a std that followed them would erase the
# network. So it shrinks only so fast, and not below this share of such a reward.
MOST_SHRINKAGE = 0.7
REWARD_SHARE = 0.05
LEAST_STD = 1e-30  # A new critic starts here, so that its first targets set the scale.
_MEAN_SHARE = 0.2  # Without it, MountainCar is not explored.


@dataclass(frozen=True, kw_only=True)
class CriticLearner(StandardizedLearner):
    """A subclass gives the network, and trains it on the targets of one kind of return."""

    discounts: Array  # It has one for each head.
    hidden_sizes: tuple[int, ...]

    uses_blas = False

    def initial_state(self, rng: np.random.Generator | None) -> State:
        heads = len(self.discounts)
        return {
            "params": self.initial_params(rng),
            **self.initial_statistics(),
            "y_mean": np.zeros((1, heads)),
            "y_std": np.full((1, heads), LEAST_STD),
            "y_started": np.zeros(
                heads, bool
            ),  # Whether rewards have varied, or a step terminated.
            **initial_histogram(heads),
            **self.optimizer_entries(),
        }

    def optimizer_entries(self) -> State:
        return adam_entries(self.network.trainable, "float32")

    def initial_params(self, rng: np.random.Generator | None) -> Array:
        return self.network.initial_params(rng, "float32", last_scale=0)

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        """Count the weights and the constants, which together give the values."""
        names = ["params"] if trainable else self.initial_state(None)
        left_out = OPTIMIZER_PREFIX, "rewards."
        return {name: state[name].size for name in names if not name.startswith(left_out)}

    def begin(self, state: State, batch: Batch, context: Context) -> State:
        # Selecting copies, and a simulator's batch may have a hundred megabytes.
        new = batch if batch["new"].all() else batch.select(np.flatnonzero(batch["new"]))
        state = self.with_observations_seen(state, new["observations"], context)
        return self._with_values_started(state, new, context.group)

    def rescaled(
        self,
        state: State,
        targets: Array,
        least_std: Array,
        group: Group,
        centre: Array | None = None,
    ) -> tuple[State, Array]:
        """Return the state with the targets' scale and the same values, and the scaled targets.

        By default the centre is the targets' mean.
        """
        mean, var, _ = moments_of(targets, group)
        centre = mean[None] if centre is None else centre
        # Values far from the centre need larger steps than their spread would give.
        std = np.sqrt(var + np.square(_MEAN_SHARE * (mean - centre)))
        std = np.maximum(np.maximum(std, least_std), LEAST_STD)

        scaled = {**state, "y_mean": centre, "y_std": std}
        old, new = constants_of(state), constants_of(scaled)
        networks = np.atleast_2d(state["params"])
        params = [preserve_outputs(self.network, own, old, new) for own in networks]
        scaled["params"] = np.reshape(params, state["params"].shape)
        return scaled, (targets - centre) / std

    def _with_values_started(self, state: State, new: Batch, group: Group) -> State:
        """Start each head from the value of the mean reward, when its rewards first vary.

        Where no episode terminates, a constant in every reward adds a constant to every value,
        which would drown the rest for hundreds of fits. Until then the values stay near 0, which
        draws a policy to unvisited states if each step costs the same, as in MountainCar.
        """
        if state["y_started"].all():
            return state
        if group.allreduce(int(new["terminated"].any())):
            return {**state, "y_started": np.ones_like(state["y_started"])}

        varies = differ(*accepted_range(state))
        afresh = varies & ~state["y_started"] & (self.discounts < 1)
        start = moments_of(clipped(state, new["rewards"]), group).mean / (1 - self.discounts)
        params = state["params"].copy()
        for own in np.atleast_2d(params):
            weights, bias = self.network.split(own)[: self.network.mean_arrays][-2:]
            weights[:, afresh] = bias[afresh] = 0
        return {
            **state,
            "params": params,
            "y_mean": np.where(afresh, start, state["y_mean"]),
            "y_std": np.where(afresh, LEAST_STD, state["y_std"]),
            "y_started": state["y_started"] | varies,
        }
