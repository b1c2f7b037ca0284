"""The distribution of tanh(u), where u is Gaussian (Haarnoja et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checks import Array
from ..compiling.deferred import deferred_kernel
from .gaussian import HALF_LOG_2PI

LOG_STD_BOUNDS = (-4.0, 1.0)
_LOG_4 = math.log(4)


@dataclass(frozen=True)
class SquashedGaussian:
    """The arithmetic on a network's outputs, which are ``size`` means and then their log stds."""

    size: int

    def sample(self, outputs: Array, rng: Any) -> Array:
        """Draw a value for each row. Without a generator, give the squashed mean."""
        if rng is None:
            return np.tanh(outputs[:, : self.size])
        values = rng.standard_normal((len(outputs), self.size))
        _squash(values, outputs)
        return values

    def draw(self, outputs: Array, noise: Array) -> tuple[Array, Array]:
        """Return the values that standard normal noise gives, and each row's -log p(value).

        The noise's own square is replaced by its mean, which leaves the entropy less variance.
        """
        log_std = self._log_std(outputs)
        u = outputs[:, : self.size] + np.exp(log_std) * noise
        size = np.abs(u)
        log_slope = _LOG_4 - 2 * (size + np.log(1 + np.exp(-2 * size)))  # log(1 - tanh²u)
        entropy = np.einsum("ij->i", log_std + log_slope) + self.size * (HALF_LOG_2PI + 0.5)
        return np.tanh(u), entropy

    def draw_gradient(
        self, outputs: Array, noise: Array, values: Array, of_values: Array, of_entropy: float
    ) -> Array:
        """Return a gradient in the outputs, from that in the two results of `draw`."""
        log_std = self._log_std(outputs)
        of_mean = of_values * (1 - values * values) - 2 * of_entropy * values
        of_log_std = of_mean * np.exp(log_std) * noise + of_entropy
        # A log std beyond its bounds has no effect, but descent must be able to bring it back.
        of_log_std[(outputs[:, self.size :] - log_std) * of_log_std < 0] = 0
        return np.concatenate([of_mean, of_log_std], axis=1)

    def exported(self, graph: Any, outputs: str) -> str:
        """Return the ONNX value of the squashed mean, given that of the tower."""
        means = graph.add("Gather", outputs, np.arange(self.size), axis=1)
        return graph.add("Tanh", means)

    def _log_std(self, outputs: Array) -> Array:
        low, high = LOG_STD_BOUNDS
        return np.minimum(np.maximum(outputs[:, self.size :], low), high)


@deferred_kernel
def _squash(noise: Array, outputs: Array) -> None:
    """Turn the noise into values, in place. On one step's few rows, NumPy's calls cost more."""
    (rows, size), (low, high) = noise.shape, LOG_STD_BOUNDS
    for row in range(rows):
        for part in range(size):
            std = math.exp(min(max(outputs[row, size + part], low), high))
            noise[row, part] = math.tanh(outputs[row, part] + std * noise[row, part])
