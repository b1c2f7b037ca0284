"""A Gaussian beside categorical distributions, for actions that have both numbers and choices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..checks import Array
from .categorical import Categorical
from .gaussian import Gaussian


@dataclass(frozen=True)
class Mixed:
    """It has the methods of `Gaussian`. A value is the numbers, and then the one-hot choices.

    Its network has the form of a Gaussian's, so that the engines need not know of it. The outputs
    are the means, the logits, and a log std for each of both. Those of the logits have no effect.
    """

    numbers: Gaussian
    choices: Categorical

    def sample(self, outputs: Array, rng: np.random.Generator | None) -> Array:
        normal, logits = self._split(outputs)
        return np.hstack([self.numbers.sample(normal, rng), self.choices.sample(logits, rng)])

    def log_prob(self, outputs: Array, values: Array) -> Array:
        return self.log_prob_and_gradient(outputs, values)[0]

    def log_prob_and_gradient(self, outputs: Array, values: Array) -> tuple[Array, Array]:
        normal, logits = self._split(outputs)
        numbers, choices = np.hsplit(values, [self.numbers.size])
        of_numbers, of_normal = self.numbers.log_prob_and_gradient(normal, numbers)
        of_choices, of_logits = self.choices.log_prob_and_gradient(logits, choices)
        return of_numbers + of_choices, self._joined(of_normal, of_logits)

    def entropy(self, outputs: Array) -> Array:
        normal, logits = self._split(outputs)
        return self.numbers.entropy(normal) + self.choices.entropy(logits)

    def entropy_gradient(self, outputs: Array) -> Array:
        normal, logits = self._split(outputs)
        gradients = self.numbers.entropy_gradient(normal), self.choices.entropy_gradient(logits)
        return self._joined(*gradients)

    def kl(self, old: Array, outputs: Array) -> Array:
        normals, logits = zip(self._split(old), self._split(outputs), strict=True)
        return self.numbers.kl(*normals) + self.choices.kl(*logits)

    def kl_gradient(self, old: Array, outputs: Array) -> Array:
        normals, logits = zip(self._split(old), self._split(outputs), strict=True)
        return self._joined(self.numbers.kl_gradient(*normals), self.choices.kl_gradient(*logits))

    def fisher_product(self, outputs: Array, tangents: Array) -> Array:
        normal, logits = zip(self._split(outputs), self._split(tangents), strict=True)
        products = self.numbers.fisher_product(*normal), self.choices.fisher_product(*logits)
        return self._joined(*products)

    def exported(self, graph: Any, outputs: str) -> str:
        return outputs

    def _split(self, outputs: Array) -> tuple[Array, Array]:
        size, half = self.numbers.size, outputs.shape[1] // 2
        return np.hstack([outputs[:, :size], outputs[:, half : half + size]]), outputs[:, size:half]

    def _joined(self, normal: Array, logits: Array) -> Array:
        means, log_stds = self.numbers.parts(normal)
        return np.hstack([means, logits, log_stds, np.zeros_like(logits)])
