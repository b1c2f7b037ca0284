"""The losses as graphs. Each function gives one value for each row."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...networks.gaussian import HALF_LOG_2PI, KL_EPSILON, divergence, log_density
from ...symbolic import Library
from ..losses import Loss, Surrogate


class Targets(NamedTuple):
    """A block's arrays other than its inputs, in float64, as graph variables or as their values."""

    y: Any
    weights: Any
    advantages: Any
    old_mean: Any
    old_log_std: Any


class Gaussian(NamedTuple):
    """The distribution that a network with a std gives."""

    tensor: Any
    mean: Any
    log_std: Any

    def log_probability(self, y: Any) -> Any:
        return log_density(y, self.mean, self.log_std, self.tensor).sum(axis=1)

    def kl_from(self, old_mean: Any, old_log_std: Any, epsilon: float) -> Any:
        terms = divergence(old_mean, old_log_std, self.mean, self.log_std, epsilon, self.tensor)
        return terms.sum(axis=1)

    def entropy(self) -> Any:
        return (self.log_std + np.float64(HALF_LOG_2PI + 0.5)).sum(axis=1)


class Categorical(NamedTuple):
    """The distributions that a network with no std gives. Its mean holds their logits."""

    tensor: Any
    mean: Any
    log_std: Any
    edges: list[int]

    def log_probability(self, y: Any) -> Any:
        return (y * self._log_softmax(self.mean)).sum(axis=1)

    def kl_from(self, old_mean: Any, old_log_std: Any, epsilon: float) -> Any:
        log_p = self._log_softmax(self.mean)
        old_log_p = self._log_softmax(old_mean)
        return (self.tensor.exp(old_log_p) * (old_log_p - log_p)).sum(axis=1)

    def entropy(self) -> Any:
        log_p = self._log_softmax(self.mean)
        return -(self.tensor.exp(log_p) * log_p).sum(axis=1)

    def _log_softmax(self, logits: Any) -> Any:
        parts = [self._normalized(logits[:, start:stop]) for start, stop in pairwise(self.edges)]
        return self.tensor.concatenate(parts, axis=1)

    def _normalized(self, logits: Any) -> Any:
        shifted = logits - logits.max(axis=1, keepdims=True)
        return shifted - self.tensor.log(self.tensor.exp(shifted).sum(axis=1, keepdims=True))


Distribution = Gaussian | Categorical


def row_losses(loss: Loss, distribution: Distribution, targets: Targets) -> Any:
    """Return the loss without its KL penalty. The settings of ``loss`` are graph variables."""
    log_p = distribution.log_probability(targets.y)
    if not isinstance(loss, Surrogate):
        return -log_p
    old = distribution._replace(mean=targets.old_mean, log_std=targets.old_log_std)
    tensor = distribution.tensor
    ratio = tensor.exp(log_p - old.log_probability(targets.y))
    clipped_ratio = tensor.clip(ratio, 1 - loss.clip, 1 + loss.clip)
    gain = tensor.minimum(ratio * targets.advantages, clipped_ratio * targets.advantages)
    return -gain - loss.entropy * distribution.entropy()


def row_kls(distribution: Distribution, targets: Targets) -> Any:
    """Return the KL from the old outputs, as the trust region defines it."""
    return distribution.kl_from(targets.old_mean, targets.old_log_std, KL_EPSILON)


def local_kls(library: Library, distribution: Distribution) -> Any:
    """Return the exact KL from the outputs held fixed. Its Hessian is the Fisher matrix."""
    hold_fixed = library.module.gradient.disconnected_grad
    old_mean = hold_fixed(distribution.mean)
    old_log_std = hold_fixed(distribution.log_std)
    return distribution.kl_from(old_mean, old_log_std, 0.0)
