"""Independent categorical distributions, each of which has a run of the outputs as its logits."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..checks import Array

# The logit of a choice that is ruled out. Its probability is exactly 0, and unlike -inf it gives 0
# when multiplied by that.
MASKED = -(2.0**100)


def masked(outputs: Array, allowed: Array | None, first: int = 0) -> Array:
    """Rule choices out. Their logits begin at the column ``first``."""
    if allowed is None:
        return outputs
    result = outputs.copy()
    result[:, first : first + allowed.shape[1]][~allowed] = MASKED
    return result


@dataclass(frozen=True)
class Categorical:
    """It has the methods of `Gaussian`. A value is the choices' one-hot vectors, end to end."""

    sizes: tuple[int, ...]

    @cached_property
    def edges(self) -> list[int]:
        """The output at which each distribution begins, and where the last ends."""
        return list(accumulate(self.sizes, initial=0))

    def sample(self, logits: Array, rng: np.random.Generator | None) -> Array:
        # The greatest of logits plus Gumbel noise is a draw from their softmax.
        scores = logits if rng is None else logits + rng.gumbel(size=logits.shape)
        values = np.zeros(scores.shape)
        rows = np.arange(len(scores))
        for start, stop in pairwise(self.edges):
            values[rows, start + scores[:, start:stop].argmax(axis=1)] = 1
        return values

    def log_prob(self, logits: Array, values: Array) -> Array:
        return (self._log_softmax(logits) * values).sum(axis=1)

    def log_prob_and_gradient(self, logits: Array, values: Array) -> tuple[Array, Array]:
        log_p = self._log_softmax(logits)
        return (log_p * values).sum(axis=1), values - np.exp(log_p)

    def entropy(self, logits: Array) -> Array:
        log_p = self._log_softmax(logits)
        return -(np.exp(log_p) * log_p).sum(axis=1)

    def entropy_gradient(self, logits: Array) -> Array:
        log_p = self._log_softmax(logits)
        p = np.exp(log_p)
        return p * (self._reduced(np.add, p * log_p) - log_p)

    def kl(self, old: Array, logits: Array) -> Array:
        old_log_p = self._log_softmax(old)
        return (np.exp(old_log_p) * (old_log_p - self._log_softmax(logits))).sum(axis=1)

    def kl_gradient(self, old: Array, logits: Array) -> Array:
        return np.exp(self._log_softmax(logits)) - np.exp(self._log_softmax(old))

    def fisher_product(self, logits: Array, tangents: Array) -> Array:
        """The Fisher matrix of each distribution's logits is diag(p) - p pᵀ."""
        p = np.exp(self._log_softmax(logits))
        return p * (tangents - self._reduced(np.add, p * tangents))

    def exported(self, graph: Any, logits: str) -> str:
        return logits

    def _log_softmax(self, logits: Array) -> Array:
        return logits - self._reduced(np.logaddexp, logits)

    def _reduced(self, operation: np.ufunc, values: Array) -> Array:
        """Reduce each distribution's run, and give the result to all of its columns."""
        return np.repeat(operation.reduceat(values, self.edges[:-1], axis=1), self.sizes, axis=1)
