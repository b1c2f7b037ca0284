"""The constants that a fit standardises its inputs and targets with."""

import math
from typing import NamedTuple

import numpy as np

from ..checks import Array, frozen
from .moments import kernel_ready

CONSTANT_TARGET_SCALE = 1e-8


class Normalization(NamedTuple):
    """Float64 arrays, each with a leading axis of 1."""

    x_mean: Array
    x_std: Array
    y_mean: Array
    y_std: Array


def identity(inputs: int, outputs: int) -> Normalization:
    return Normalization(
        *(frozen(np.full((1, width), value)) for width in (inputs, outputs) for value in (0.0, 1.0))
    )


def input_scale(mean: Array, var: Array, epsilon: float) -> Array:
    """A column that only rounding moves gets scale 1, or the next value would be an outlier."""
    std = np.sqrt(var)
    return np.where(std <= epsilon * np.abs(mean), 1.0, _padded(std))


def target_scale(var: Array) -> Array:
    return np.where(var == 0, CONSTANT_TARGET_SCALE, _padded(np.sqrt(var)))


def _padded(std: Array) -> Array:
    # rllab's 1e-8, made relative where it would swamp a small std.
    return std + np.minimum(1e-8, 1e-4 * std)


def normalize_into(out: Array, rows: Array, mean: Array, std: Array, clip: float | None) -> None:
    from .kernels import normalize

    limit = math.inf if clip is None else clip
    normalize(kernel_ready(rows), frozen(mean[0]), 1 / std[0], limit, out)
