"""The constants that a fit standardises its inputs and targets with."""

import math
from typing import NamedTuple

import numpy as np

from ..checks import Array, frozen
from .moments import kernel_ready

CONSTANT_TARGET_SCALE = 1e-8


class Normalization(NamedTuple):
    """The mean and scale of each input and target, as float64 arrays with a leading axis of 1."""

    x_mean: Array
    x_std: Array
    y_mean: Array
    y_std: Array


def identity(inputs: int, outputs: int) -> Normalization:
    """Return the constants that leave rows of these widths as they are."""
    return Normalization(
        x_mean=frozen(np.zeros((1, inputs))),
        x_std=frozen(np.ones((1, inputs))),
        y_mean=frozen(np.zeros((1, outputs))),
        y_std=frozen(np.ones((1, outputs))),
    )


def input_scale(mean: Array, var: Array, epsilon: float) -> Array:
    """Return what each input is divided by.

    A column that only rounding moves gets scale 1, or its next value would be an outlier.
    """
    std = np.sqrt(var)
    return np.where(std <= epsilon * np.abs(mean), 1.0, _padded(std))


def target_scale(var: Array) -> Array:
    return np.where(var == 0, CONSTANT_TARGET_SCALE, _padded(np.sqrt(var)))


def _padded(std: Array) -> Array:
    # rllab adds 1e-8. That would swamp a small std, so there the padding is relative.
    return std + np.minimum(1e-8, 1e-4 * std)


def normalize_into(out: Array, rows: Array, mean: Array, std: Array, clip: float | None) -> None:
    from .kernels import normalize

    limit = math.inf if clip is None else clip
    normalize(kernel_ready(rows), frozen(mean[0]), 1 / std[0], limit, out)
