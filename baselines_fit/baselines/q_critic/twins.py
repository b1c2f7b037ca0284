"""Two networks that estimate one action value, and the cautious value that they give together."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...checks import Array
from ...engines.base import Engine
from ...engines.choice import build_engine
from ...networks.network import Network
from ...networks.towers import normed_mlp
from ...optimizers.context import State
from ...optimizers.descent import FIRST_MOMENT, SECOND_MOMENT

_OWN_ENTRIES = ("params", FIRST_MOMENT, SECOND_MOMENT)  # These have a row for each network.
_FIRST_BIAS_STD = 0.3


@dataclass(frozen=True)
class Twins:
    """Q = (Q₁ + Q₂) / 2 - pessimism × |Q₁ - Q₂| / 2, which at a pessimism of 1 is the smaller.

    Inputs are standardised observations and then actions, and values are standardised too.
    """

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

    def values(self, state: State, inputs: Array, threads: int) -> Array:
        first, second = (self.engine.outputs(p, inputs, threads)[:, 0] for p in state["params"])
        share = _share_of_first(state, first, second)
        return (share * first + (1 - share) * second).astype(np.float64)

    def values_and_gradients(self, state: State, inputs: Array) -> tuple[Array, Array]:
        """Return the values of a few rows, and their gradients in the inputs."""
        engine = self.engine
        (first, first_tape), (second, second_tape) = (
            engine.forward(params, inputs) for params in state["params"]
        )
        share = _share_of_first(state, first, second)
        gradients = engine.backward(first_tape, share, params=False, inputs=True).inputs
        gradients += engine.backward(second_tape, 1 - share, params=False, inputs=True).inputs
        return (share * first + (1 - share) * second)[:, 0], gradients


def _share_of_first(state: State, first: Array, second: Array) -> Array:
    return 0.5 + 0.5 * float(state["pessimism"]) * np.sign(second - first)


def for_each_twin(state: State, change: Callable[[State], State]) -> State:
    """Change the state of each network. What they share must change alike."""
    first, second = (
        change({**state, **{name: state[name][twin] for name in _OWN_ENTRIES}}) for twin in (0, 1)
    )
    return {**first, **{name: np.stack([first[name], second[name]]) for name in _OWN_ENTRIES}}
