"""The constants that a fit standardises its inputs and targets with."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..checks import Array, frozen
from ..compiling.deferred import deferred_kernel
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


def constants_of(state: Mapping[str, Array]) -> Normalization:
    """Return the constants that a model's state standardises its inputs and targets with."""
    return Normalization(state["x_mean"], state["x_std"], state["y_mean"], state["y_std"])


def input_scale(mean: Array, var: Array, rounding: float) -> Array:
    """Return what each input is divided by.

    A column that only rounding moves gets scale 1, or its next value would be an outlier.
    """
    std = np.sqrt(var)
    # rllab adds 1e-8. That would swamp a small std, so there the padding is relative.
    return np.where(std <= rounding * np.abs(mean), 1.0, std + np.minimum(1e-8, 1e-4 * std))


def target_scale(var: Array) -> Array:
    return np.where(var == 0, CONSTANT_TARGET_SCALE, input_scale(np.zeros_like(var), var, 0))


def normalize_into(out: Array, rows: Array, mean: Array, std: Array, clip: float | None) -> Array:
    """Write ``(rows - mean) / std``, computed in float64 and clipped, and return ``out``."""
    limit = math.inf if clip is None else clip
    _normalize(kernel_ready(rows), frozen(mean[0]), 1 / std[0], limit, out)
    return out


@deferred_kernel
def _normalize(rows: Array, mean: Array, factor: Array, limit: float, out: Array) -> None:
    """NaN stays NaN."""
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            value = (rows[row, column] - mean[column]) * factor[column]
            value = limit if value > limit else value
            out[row, column] = -limit if value < -limit else value
