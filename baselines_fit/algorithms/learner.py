"""A policy's update, as a learner: it shares the fit, the engines and the optimisers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch
from ..envs.actions import Actions
from ..envs.spaces import Space, columns_of
from ..fitting.fit import Fit
from ..fitting.standardizing import STATISTICS, StandardizedLearner
from ..networks.categorical import masked
from ..optimizers.context import State
from ..stats.normalization import identity
from .settings import AlgorithmSettings

_LAST_LAYER_SCALE = 0.01  # A new policy acts alike in every state.


@dataclass(frozen=True, kw_only=True)
class PolicyLearner(StandardizedLearner):
    """What the policies of all algorithms share.

    A subclass names its class of settings in its annotation of ``settings``.
    """

    settings: AlgorithmSettings
    actions: Actions
    masks: bool
    whole_space: Space  # This has the parts too that only the critic sees.

    @property
    def template(self) -> Batch:
        """The columns that it trains on, without rows."""
        return Batch({"observations": np.zeros((0, self.observed))})

    @property
    def distribution(self) -> Any:
        """The distribution of the actions, which can at least ``sample`` and be ``exported``."""
        return self.network.distribution

    @cached_property
    def seen_columns(self) -> Array | slice:
        """The columns of the critic's flat observations that the policy sees too."""
        if self.space == self.whole_space:
            return slice(None)
        return columns_of(self.whole_space, self.space["dict"])

    def masked(self, outputs: Array, masks: Array | None) -> Array:
        return masked(outputs, masks, self.actions.numbers)

    def initial_state(self, rng: np.random.Generator | None) -> State:
        network = self.network
        return {
            "params": network.initial_params(rng, "float32", _LAST_LAYER_SCALE),
            **identity(network.inputs, network.outputs)._asdict(),
            **self.initial_statistics(),
            "x_rounding": np.zeros(()),  # It tells an export the dtype of the observations.
            "remaining": np.ones(()),  # This share of the run is ahead, with the present update.
        }

    def warm_started(self, state: State, trained: State) -> State:
        """Return a new policy's state, with what it takes from a trained one of the same form."""
        names = ("params", "x_rounding", *STATISTICS)
        return {**state, **{name: trained[name] for name in names}}

    def figures(self, before: State, after: State, fit: Fit) -> dict[str, float]:
        """Return more entries for the log, from the states before and after an update."""
        return {}

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return {"params": self.network.size}


# These are the learners by their algorithm's name. The package fills this from its list.
LEARNERS: dict[str, type[PolicyLearner]] = {}


def settings_class(algo: str) -> type[AlgorithmSettings]:
    return get_type_hints(LEARNERS[checks.choice("algo", algo, LEARNERS)])["settings"]
