"""The loss of SAC's actor, which reaches through two critics. The fused engine has it compiled."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..networks.squashed import SquashedGaussian
from .base import Engine
from .losses import Loss


@dataclass(frozen=True)
class ClippedDoubleQ:
    """Q = (Q₁ + Q₂) / 2 - pessimism × |Q₁ - Q₂| / 2, which at a pessimism of 1 is the smaller."""

    engine: Engine
    params: Array  # It has a row for each network.
    pessimism: float
    action_scale: Any = 1.0  # The networks take an observation, and then an action times this.

    def of(self, first: Array, second: Array) -> Array:
        share = self._share_of_first(first, second)
        return share * first + (1 - share) * second

    def with_gradients(self, observations: Array, actions: Array) -> tuple[Array, Array]:
        """Return Q and dQ/da, for a few standardised observations and their actions."""
        engine = self.engine
        inputs = np.concatenate([observations, self.action_scale * actions], axis=1)
        (first, first_tape), (second, second_tape) = (
            engine.forward(params, inputs) for params in self.params
        )
        share = self._share_of_first(first, second)
        gradients = engine.backward(first_tape, share, params=False, inputs=True).inputs
        gradients += engine.backward(second_tape, 1 - share, params=False, inputs=True).inputs
        return self.of(first, second)[:, 0], self.action_scale * gradients[
            :, observations.shape[1] :
        ]

    def _share_of_first(self, first: Array, second: Array) -> Array:
        return 0.5 + 0.5 * self.pessimism * np.sign(second - first)


@dataclass(frozen=True)
class SoftValue(Loss):
    """-Q(s, a) - α × entropy, where the batch's ``noise`` draws a."""

    distribution: SquashedGaussian
    value: ClippedDoubleQ
    alpha: float
    observed: str = "inputs"  # This is the column that the critics read.

    def __call__(self, outputs: Array, batch: Batch) -> tuple[Array, Array]:
        noise = batch["noise"]
        actions, entropy = self.distribution.draw(outputs, noise)
        values, slopes = self.value.with_gradients(batch[self.observed], actions)
        gradient = self.distribution.draw_gradient(outputs, noise, actions, -slopes, -self.alpha)
        return -values - self.alpha * entropy, gradient
