"""Adam's update (Kingma and Ba, 2015), for packed and for flat vectors."""

import math

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ...checks import Array
from ...compiling.jit import device, kernel
from ..adam import ADAM_BETAS
from .vectors import Pointer, Value, Vectors, at, cast_like, vector_routine

# Moments below this become 0: dead units decay into denormals, which are very slow.
FLOOR = 1e-30
_NORM_LANES = 16


@vector_routine
def _add_squares(simd: Vectors, values: Value, lanes: Value, count: Value) -> None:
    """Numba would leave this loop scalar, with its sums in memory."""
    builder = simd.builder
    given = ir.VectorType(simd.type.element, _NORM_LANES)
    wide = ir.VectorType(ir.DoubleType(), _NORM_LANES)
    totals = cgutils.alloca_once_value(builder, wide([0.0] * _NORM_LANES))
    with simd.steps(count, _NORM_LANES) as (start, _):
        place = builder.bitcast(simd.offset(values, start), given.as_pointer())
        value = builder.fpext(builder.load(place, align=4), wide)
        builder.store(builder.fadd(builder.load(totals), builder.fmul(value, value)), totals)
    builder.store(builder.load(totals), builder.bitcast(lanes, wide.as_pointer()), align=8)


@device
def _norm(values: Pointer, count: int, lanes: Pointer) -> float:
    """Return the Euclidean norm. It is summed in fixed lanes, so every CPU gets the same bits."""
    whole = count - count % _NORM_LANES
    _add_squares((values, lanes, whole))
    for j in range(count - whole):
        lanes[j] += np.float64(values[whole + j]) * np.float64(values[whole + j])
    total = 0.0
    for j in range(_NORM_LANES):
        total += lanes[j]
    return math.sqrt(total)


@device
def gradient_factor(
    gradients: Pointer, count: int, schedule: Pointer, max_norm: float, scratch: Pointer
) -> float:
    """Return what makes a minibatch's sum its clipped mean."""
    factor = 1 / schedule[0]
    if max_norm < math.inf:
        norm = factor * _norm(gradients, count, scratch)
        if norm > max_norm:
            factor = factor * max_norm / norm
    return factor


@device
def update(
    params: Pointer,
    first_moments: Pointer,
    second_moments: Pointer,
    gradients: Pointer,
    count: int,
    schedule: Pointer,
    factor: float,
) -> None:
    """Take one step. ``schedule`` is a row of `Minibatches.schedule`."""
    # One float64 among these would make the whole loop compute in float64.
    scale = cast_like(factor, params)
    rate = cast_like(schedule[1], params)
    epsilon = cast_like(schedule[2], params)
    floor = cast_like(FLOOR, params)
    zero = cast_like(0, params)
    beta1 = cast_like(ADAM_BETAS[0], params)
    beta2 = cast_like(ADAM_BETAS[1], params)
    one_minus_beta1 = cast_like(1 - ADAM_BETAS[0], params)
    one_minus_beta2 = cast_like(1 - ADAM_BETAS[1], params)
    for i in range(count):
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
    gradients, numbers = at(gradient, 0), at(schedule, 0)
    factor = gradient_factor(gradients, len(first), numbers, max_norm, at(scratch, 0))
    update(at(params, 0), at(first, 0), at(second, 0), gradients, len(first), numbers, factor)
    scratch[0] = 0  # Numba frees an array after its last use, which a pointer does not count as.
