"""Twin Q: two networks that estimate one action value, and the value that they give together."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..checks import Array
from ..engines.base import Engine
from ..engines.choice import build_engine
from ..engines.soft_value import ClippedDoubleQ
from ..networks.network import Network
from ..networks.towers import normed_mlp
from ..optimizers.context import State
from ..optimizers.descent import FIRST_MOMENT, SECOND_MOMENT
from ..parallel.threads import mapped

_OWN_ENTRIES = ("params", FIRST_MOMENT, SECOND_MOMENT)  # These have a row for each network.
_FIRST_BIAS_STD = 0.3
_THREAD_FLOP = 5e7  # With less to do, a thread does not earn its start.


@dataclass(frozen=True)
class TwinQ:
    """Inputs are standardised observations and then actions, and values are standardised too."""

    inputs: int
    hidden_sizes: tuple[int, ...]

    @cached_property
    def network(self) -> Network:
        tower = normed_mlp((self.inputs, *self.hidden_sizes, 1))
        # Under a fixed std, the likelihood that the fused loops have is the squared error.
        return Network(self.inputs, 1, tower, "vector", learn_std=False)

    @cached_property
    def engine(self) -> Engine:
        return build_engine("fused", self.network, "float32")

    def initial_params(self, rng: np.random.Generator | None) -> Array:
        """Without first biases, the norm would make the values of few inputs jump at their mean."""
        params = np.stack([self.network.initial_params(rng, "float32", 0) for _ in range(2)])
        if rng is not None and self.hidden_sizes:
            for own in params:
                biases = self.network.split(own)[1]
                biases[:] = rng.normal(0, _FIRST_BIAS_STD, biases.shape)
        return params

    def clipped_double_q(self, state: State) -> ClippedDoubleQ:
        return ClippedDoubleQ(self.engine, state["params"], float(state["pessimism"]))

    def values(self, state: State, inputs: Array, threads: int) -> Array:
        def outputs(params: Array) -> Array:
            return self.engine.outputs(params, inputs, -(-threads // 2))[:, 0]

        is_long = 2 * self.network.size * len(inputs) >= _THREAD_FLOP
        both = mapped(outputs, list(state["params"]), threads if is_long else 1)
        return self.clipped_double_q(state).of(*both).astype(np.float64)


def for_each_twin(state: State, change: Callable[[State], State], threads: int = 1) -> State:
    """Change the state of each network. What they share must change alike."""
    own = [{**state, **{name: state[name][twin] for name in _OWN_ENTRIES}} for twin in (0, 1)]
    first, second = mapped(change, own, threads)
    return {**first, **{name: np.stack([first[name], second[name]]) for name in _OWN_ENTRIES}}
