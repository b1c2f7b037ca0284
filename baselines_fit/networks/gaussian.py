"""The Gaussian distribution with a diagonal covariance."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..compiling.deferred import deferred_kernel

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# rllab adds this to the KL's denominator, and its trust region is defined with it.
KL_EPSILON = 1e-8


def log_density(ys: Any, mean: Any, log_std: Any, tensor: Any = np) -> Any:
    """Return the log density of each output. ``tensor`` is NumPy or a graph library's module."""
    z = (ys - mean) * tensor.exp(-log_std)
    return -0.5 * z * z - log_std - np.float64(HALF_LOG_2PI)


def divergence(
    old_mean: Any, old_log_std: Any, mean: Any, log_std: Any, epsilon: float, tensor: Any = np
) -> Any:
    """Return KL(old ‖ new) for each output.

    It is ((μ_old - μ)² + σ_old² - σ²) / (2σ² + ε) + log σ - log σ_old.
    """
    shift = old_mean - mean
    variance = tensor.exp(2 * log_std)
    numerator = shift * shift + tensor.exp(2 * old_log_std) - variance
    return numerator / (2 * variance + np.float64(epsilon)) + log_std - old_log_std


@dataclass(frozen=True)
class Gaussian:
    """The arithmetic on a network's outputs, which are ``size`` means and then their log stds.

    Each method gives one number for each row, or a gradient of that number in the outputs.
    """

    size: int

    def parts(self, outputs: Array) -> tuple[Array, Array]:
        return outputs[:, : self.size], outputs[:, self.size :]

    def sample(self, outputs: Array, rng: np.random.Generator | None) -> Array:
        """Draw a value for each row, or without a generator give the most likely one."""
        if rng is None:
            return outputs[:, : self.size]
        values = rng.standard_normal((len(outputs), self.size))
        _shift_and_scale(values, outputs)
        return values

    def log_prob(self, outputs: Array, values: Array) -> Array:
        return log_density(values, *self.parts(outputs)).sum(axis=1)

    def log_prob_and_gradient(self, outputs: Array, values: Array) -> tuple[Array, Array]:
        mean, log_std = self.parts(outputs)
        inverse_std = np.exp(-log_std)
        z = (values - mean) * inverse_std
        squares = z * z
        log_prob = (-0.5 * squares - log_std).sum(axis=1) - self.size * HALF_LOG_2PI
        return log_prob, np.concatenate([z * inverse_std, squares - 1], axis=1)

    def entropy(self, outputs: Array) -> Array:
        return (self.parts(outputs)[1] + HALF_LOG_2PI + 0.5).sum(axis=1)

    def entropy_gradient(self, outputs: Array) -> Array:
        return np.broadcast_to(np.repeat([0.0, 1.0], self.size), outputs.shape)

    def kl(self, old: Array, outputs: Array) -> Array:
        """Return KL(old ‖ new) as the trust region defines it."""
        return divergence(*self.parts(old), *self.parts(outputs), KL_EPSILON).sum(axis=1)

    def kl_gradient(self, old: Array, outputs: Array) -> Array:
        old_mean, old_log_std = self.parts(old)
        mean, log_std = self.parts(outputs)
        shift = mean - old_mean
        variance = np.exp(2 * log_std)
        denominator = 2 * variance + KL_EPSILON
        fraction = (shift * shift + np.exp(2 * old_log_std) - variance) / denominator
        of_log_std = 1 - 2 * variance * (1 + 2 * fraction) / denominator
        return np.concatenate([2 * shift / denominator, of_log_std], axis=1)

    def fisher_product(self, outputs: Array, tangents: Array) -> Array:
        """The Fisher matrix is diagonal, with 1 / σ² for a mean and 2 for a log std."""
        of_mean, of_log_std = self.parts(tangents)
        precision = np.exp(-2 * self.parts(outputs)[1])
        return np.concatenate([precision * of_mean, 2 * of_log_std], axis=1)

    def exported(self, graph: Any, means: str) -> str:
        """Return the ONNX value of the most likely numbers and any logits, from the tower's."""
        return means


@dataclass(frozen=True, eq=False)
class DiagonalGaussian:
    """A Gaussian for each row, whose outputs along the last axis are independent.

    Args:
        mean: The means, with the outputs on the last axis, such as (rows, outputs).
        log_std: The logarithms of the standard deviations, in the same shape.

    Both are kept as float64 arrays, in the attributes of the same names.
    """

    mean: Array
    log_std: Array

    def __post_init__(self) -> None:
        for name in ("mean", "log_std"):
            value = checks.numeric(name, getattr(self, name))
            object.__setattr__(self, name, np.asarray(value, np.float64))
        if self.mean.ndim == 0 or self.log_std.shape != self.mean.shape:
            raise ValueError(
                "mean and log_std must have the same shape, with outputs last, "
                f"got {self.mean.shape} and {self.log_std.shape}"
            )

    def sample(self, rng: np.random.Generator | int | None = None) -> Array:
        """Draw once from each row's distribution, and return an array shaped like ``mean``.

        ``rng`` is a generator or a seed. Without it, NumPy's global generator draws.
        """
        source: Any = np.random if rng is None else np.random.default_rng(rng)
        return self.mean + np.exp(self.log_std) * source.standard_normal(self.mean.shape)

    def log_likelihood(self, ys: Any) -> Array:
        """Return the log density of each row of ``ys``, summed over the outputs.

        ``ys`` has the shape of ``mean``. With a single output, its last axis may be left out.
        """
        ys = checks.numeric("ys", ys)
        if (*ys.shape, 1) == self.mean.shape:
            ys = ys[..., None]
        if ys.shape != self.mean.shape:
            raise ValueError(f"ys must have shape {self.mean.shape}, got {ys.shape}")
        with np.errstate(over="ignore", invalid="ignore"):
            return log_density(ys, self.mean, self.log_std).sum(axis=-1)

    def kl(self, other: "DiagonalGaussian") -> Array:
        """Return the exact KL(self ‖ other) of each row, in nats. The shapes must be equal."""
        if other.mean.shape != self.mean.shape:
            raise ValueError(f"other must have shape {self.mean.shape}, got {other.mean.shape}")
        return divergence(self.mean, self.log_std, other.mean, other.log_std, 0.0).sum(axis=-1)

    def entropy(self) -> Array:
        """Return the entropy of each row's distribution, in nats."""
        return (self.log_std + HALF_LOG_2PI + 0.5).sum(axis=-1)


@deferred_kernel
def _shift_and_scale(noise: Array, outputs: Array) -> None:
    """Turn the noise into values, in place. On one step's few rows, NumPy's calls cost more."""
    rows, size = noise.shape
    for row in range(rows):
        for part in range(size):
            std = math.exp(outputs[row, size + part])
            noise[row, part] = outputs[row, part] + std * noise[row, part]
