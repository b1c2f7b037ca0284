"""A policy's update, as a learner: it shares the fit, the engines and the optimisers."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..batch import Batch
from ..checks import Array
from ..engines.base import Engine, Predictor
from ..engines.choice import build_engine
from ..fitting.learner import Learner
from ..fitting.standardizing import STATISTICS, initial_statistics
from ..networks.network import Network
from ..optimizers.context import State
from ..stats.normalization import constants_of, identity
from .actions import Actions

_LAST_LAYER_SCALE = 0.01  # A new policy acts alike in every state.


@dataclass(frozen=True, kw_only=True)
class PolicyLearner(Learner):
    """What all algorithms share: a network on standardised observations.

    An algorithm adds its own settings as fields, and lists the defaults of all that it has.
    """

    network: Network
    one_hot: Array  # Whether each input stands for a discrete observation.

    defaults: ClassVar[dict[str, Any]]

    @classmethod
    @abstractmethod
    def network_for(
        cls, shapes: list[list[int]], actions: Actions, settings: Mapping[str, Any]
    ) -> Network:
        """Return the policy's network for observations whose parts have these shapes."""

    @property
    @abstractmethod
    def template(self) -> Batch:
        """The columns that it trains on, without rows."""

    @cached_property
    def engine(self) -> Engine:
        return build_engine("fused", self.network, "float32")

    @property
    def distribution(self) -> Any:
        """The distribution of the actions, which can at least ``sample`` and be ``exported``."""
        return self.network.distribution

    def initial_entries(self) -> State:
        """Return what the algorithm adds to a new policy's state."""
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

    def continuing(self, state: State, trained: State) -> State:
        """Return a new policy's state, with what it takes from a trained one of the same form."""
        names = ("params", "x_rounding", *STATISTICS)
        return {**state, **{name: trained[name] for name in names}}

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return {"params": self.network.size}

    def predictor(self, state: State, threads: int) -> Predictor:
        clip = float(state["x_clip"])
        return self.engine.predictor(state["params"], constants_of(state), clip, threads)
