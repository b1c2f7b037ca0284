"""Adam's update (Kingma and Ba, 2015), for packed and for flat vectors."""

import math

import numpy as np

from ...checks import Array
from ...jit import device, kernel
from ..base import ADAM_BETAS
from .vectors import Pointer, at, cast_like

# Moments below this become 0: dead units decay into denormals, which are very slow.
_FLOOR = 1e-30
_NORM_LANES = 16


@device
def _norm(values: Pointer, count: int, lanes: Pointer) -> float:
    """Return the Euclidean norm. It is summed in fixed lanes, so every CPU gets the same bits."""
    for j in range(_NORM_LANES):
        lanes[j] = 0.0
    for i in range(0, count, _NORM_LANES):
        for j in range(min(_NORM_LANES, count - i)):
            lanes[j] += np.float64(values[i + j]) * np.float64(values[i + j])
    total = 0.0
    for j in range(_NORM_LANES):
        total += lanes[j]
    return math.sqrt(total)


@device
def update(
    params: Pointer,
    first_moments: Array,
    second_moments: Array,
    gradients: Pointer,
    schedule: Pointer,
    max_norm: float,
    scratch: Pointer,
) -> None:
    """Take one step. ``schedule`` is a row of `Minibatches.schedule`."""
    factor = 1 / schedule[0]
    if max_norm < math.inf:
        norm = factor * _norm(gradients, len(first_moments), scratch)
        if norm > max_norm:
            factor = factor * max_norm / norm

    # One float64 among these would make the whole loop compute in float64.
    scale = cast_like(factor, params)
    rate = cast_like(schedule[1], params)
    epsilon = cast_like(schedule[2], params)
    floor = cast_like(_FLOOR, params)
    zero = cast_like(0, params)
    beta1 = cast_like(ADAM_BETAS[0], params)
    beta2 = cast_like(ADAM_BETAS[1], params)
    one_minus_beta1 = cast_like(1 - ADAM_BETAS[0], params)
    one_minus_beta2 = cast_like(1 - ADAM_BETAS[1], params)
    for i in range(len(first_moments)):
        gradient = gradients[i] * scale
        first = beta1 * first_moments[i] + one_minus_beta1 * gradient
        second = beta2 * second_moments[i] + one_minus_beta2 * gradient * gradient
        first = zero if abs(first) < floor else first
        second = zero if second < floor else second
        first_moments[i] = first
        second_moments[i] = second
        params[i] -= rate * first / (np.sqrt(second) + epsilon)


@kernel
def adam_update(
    params: Array, first: Array, second: Array, gradient: Array, schedule: Array, max_norm: float
) -> None:
    scratch = np.empty(_NORM_LANES)
    update(at(params, 0), first, second, at(gradient, 0), at(schedule, 0), max_norm, at(scratch, 0))
    scratch[0] = 0  # Numba frees an array after its last use, which a pointer does not count as.
