"""The loss of SAC's actor, which reaches through two critics. The fused engine has it compiled."""

from dataclasses import dataclass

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

    def of(self, first: Array, second: Array) -> Array:
        share = self._share_of_first(first, second)
        return share * first + (1 - share) * second

    def with_gradients(self, inputs: Array) -> tuple[Array, Array]:
        """Return the values of a few rows, and their gradients in the inputs."""
        engine = self.engine
        (first, first_tape), (second, second_tape) = (
            engine.forward(params, inputs) for params in self.params
        )
        share = self._share_of_first(first, second)
        gradients = engine.backward(first_tape, share, params=False, inputs=True).inputs
        gradients += engine.backward(second_tape, 1 - share, params=False, inputs=True).inputs
        return self.of(first, second)[:, 0], gradients

    def _share_of_first(self, first: Array, second: Array) -> Array:
        return 0.5 + 0.5 * self.pessimism * np.sign(second - first)


@dataclass(frozen=True)
class SoftValue(Loss):
    """-Q(s, a) - α × entropy, where the batch's ``noise`` draws a.

    The critics take the policy's own inputs, and then the action times ``action_scale``.
    """

    distribution: SquashedGaussian
    value: ClippedDoubleQ
    action_scale: Array
    alpha: float

    def __call__(self, outputs: Array, batch: Batch) -> tuple[Array, Array]:
        noise, scale = batch["noise"], self.action_scale
        actions, entropy = self.distribution.draw(outputs, noise)
        inputs = np.concatenate([batch["inputs"], scale * actions], axis=1)
        values, gradients = self.value.with_gradients(inputs)
        of_actions = -scale * gradients[:, -len(scale) :]
        gradient = self.distribution.draw_gradient(outputs, noise, actions, of_actions, -self.alpha)
        return -values - self.alpha * entropy, gradient
