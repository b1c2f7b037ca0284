"""The loss of SAC's actor, which reaches through its critics. The fused engine has it compiled."""

from collections.abc import Sequence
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
    params: Array  # It has a row for each network. A single one gives Q by itself.
    pessimism: float
    action_scale: Any = 1.0  # The networks take an observation, and then an action times this.

    def of(self, values: Sequence[Array]) -> Array:
        """Return Q from each network's values."""
        return np.sum(np.multiply(self._shares(values), values), axis=0)

    def with_gradients(self, observations: Array, actions: Array) -> tuple[Array, Array]:
        """Return Q and dQ/da, for a few standardised observations and their actions."""
        engine = self.engine
        inputs = np.concatenate([observations, self.action_scale * actions], axis=1)
        values, tapes = zip(
            *(engine.forward(params, inputs) for params in self.params), strict=True
        )
        gradients: Any = sum(
            engine.backward(tape, share, params=False, inputs=True).inputs
            for tape, share in zip(tapes, self._shares(values), strict=True)
        )
        return self.of(values)[:, 0], self.action_scale * gradients[:, observations.shape[1] :]

    def _shares(self, values: Sequence[Array]) -> list[Array]:
        if len(values) == 1:
            return [np.ones_like(values[0])]
        of_first = 0.5 + 0.5 * self.pessimism * np.sign(values[1] - values[0])
        return [of_first, 1 - of_first]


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
