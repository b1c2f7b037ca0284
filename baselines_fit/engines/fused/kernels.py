"""The compiled functions that Python calls. They release the GIL."""

import math
from typing import NamedTuple

import numpy as np

from ...checks import Array
from ...jit import device, kernel
from ..aligned import LINE_BYTES
from ..base import ADAM_BETAS, ADAM_FLOOR
from .gaussian import floored
from .layout import NO_STD, ROW_STD, TILE
from .outputs import LossSettings, Targets
from .passes import FIRST_LAYER, forward, header_of, layer_of, transpose_weights
from .tiles import Memory, Source, fisher_sums, loss_sums
from .vectors import Pointer, at, cast_like

# Tiles add their gradients in the working precision over this many rows, then go into float64.
SPAN = 16 * TILE
_NORM_LANES = 16


class Buffers(NamedTuple):
    """What one thread writes to."""

    work: Array  # The workspace holds a tile's activations.
    scratch: Array  # A loss keeps its float64 values here.
    indices: Array  # These are the places in the block of the tile's rows.
    queue: Array  # These addresses are to be prefetched.
    gradient: Array


class BlockArrays(NamedTuple):
    """A `Block` as Numba can take it. An array that the block lacks has no rows."""

    x: Array
    y: Array
    weights: Array
    advantages: Array
    old_mean: Array
    old_log_std: Array


@device
def _memory(plan: Array, packed: Array, buffers: Buffers) -> Memory:
    return Memory(
        plan=at(plan, 0),
        packed=at(packed, 0),
        work=at(buffers.work, 0),
        scratch=at(buffers.scratch, 0),
        indices=at(buffers.indices, 0),
        queue=at(buffers.queue, 0),
        gradient=at(buffers.gradient, 0),
    )


@device
def _source(block: BlockArrays, order: Array) -> Source:
    targets = Targets(
        y=at(block.y, 0),
        weights=at(block.weights, 0),
        advantages=at(block.advantages, 0),
        old_mean=at(block.old_mean, 0),
        old_log_std=at(block.old_log_std, 0),
        has_weights=len(block.weights) > 0,
        has_old_outputs=len(block.old_mean) > 0,
    )
    return Source(x=at(block.x, 0), targets=targets, order=at(order, 0), order_length=len(order))


@kernel
def refresh_transposes(plan: Array, packed: Array) -> None:
    """Bring the transposed weights, which the backward pass reads, up to date."""
    transpose_weights(at(plan, 0), at(packed, 0))


@kernel
def add_sums(
    plan: Array,
    packed: Array,
    buffers: Buffers,
    block: BlockArrays,
    order: Array,
    start: int,
    stop: int,
    settings: LossSettings,
    totals: Array,
) -> None:
    """Add to ``totals`` the loss, the KL and, if it has room, the packed gradient."""
    memory = _memory(plan, packed, buffers)
    source = _source(block, order)
    total_gradient = at(totals, 2)
    gradient_size = len(totals) - 2
    for span_start in range(start, stop, SPAN):
        span_stop = min(span_start + SPAN, stop)
        loss, kl = loss_sums(memory, source, span_start, span_stop, settings, gradient_size > 0)
        totals[0] += loss
        totals[1] += kl
        for i in range(gradient_size):
            total_gradient[i] += memory.gradient[i]


@kernel
def add_fisher_product(
    plan: Array,
    packed: Array,
    buffers: Buffers,
    block: BlockArrays,
    order: Array,
    start: int,
    stop: int,
    direction: Array,
    totals: Array,
) -> None:
    """Add to ``totals`` the rows' Fisher matrices times ``direction``. Both are packed."""
    memory = _memory(plan, packed, buffers)
    source = _source(block, order)
    for span_start in range(start, stop, SPAN):
        span_stop = min(span_start + SPAN, stop)
        fisher_sums(memory, source, span_start, span_stop, at(direction, 0))
        for i in range(len(totals)):
            totals[i] += memory.gradient[i]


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
def _adam_update(memory: Memory, moments: Pointer, schedule: Pointer, max_norm: float) -> None:
    """Take one step from the memory's gradient. ``schedule`` is a row of `Minibatches.schedule`."""
    count = header_of(memory.plan).trainable
    params = memory.packed
    factor = 1 / schedule[0]
    if max_norm < math.inf:
        norm = factor * _norm(memory.gradient, count, memory.scratch)
        if norm > max_norm:
            factor = factor * max_norm / norm

    # One float64 among these would make the whole loop compute in float64.
    scale = cast_like(factor, params)
    rate = cast_like(schedule[1], params)
    epsilon = cast_like(schedule[2], params)
    floor = cast_like(ADAM_FLOOR, params)
    zero = cast_like(0, params)
    beta1 = cast_like(ADAM_BETAS[0], params)
    beta2 = cast_like(ADAM_BETAS[1], params)
    one_minus_beta1 = cast_like(1 - ADAM_BETAS[0], params)
    one_minus_beta2 = cast_like(1 - ADAM_BETAS[1], params)

    first_moments = moments
    second_moments = at(moments, count)
    for i in range(count):
        gradient = memory.gradient[i] * scale
        first = beta1 * first_moments[i] + one_minus_beta1 * gradient
        second = beta2 * second_moments[i] + one_minus_beta2 * gradient * gradient
        first = zero if abs(first) < floor else first
        second = zero if second < floor else second
        first_moments[i] = first
        second_moments[i] = second
        params[i] -= rate * first / (np.sqrt(second) + epsilon)
    transpose_weights(memory.plan, params)


@kernel
def adam_steps(
    plan: Array,
    packed: Array,
    buffers: Buffers,
    block: BlockArrays,
    order: Array,
    edges: Array,
    schedule: Array,
    moments: Array,
    settings: LossSettings,
    max_norm: float,
    start: int,
    stop: int,
    differentiate: bool,
    update: bool,
) -> None:
    """Take steps ``start`` to ``stop``.

    A group calls this once to differentiate and once to update, and reduces in between.
    """
    memory = _memory(plan, packed, buffers)
    source = _source(block, order)
    for step in range(start, stop):
        if differentiate:
            # Given the literal True, Numba would compile `loss_sums` a second time.
            loss_sums(memory, source, edges[step], edges[step + 1], settings, differentiate)
        if update:
            _adam_update(memory, at(moments, 0), at(schedule, 3 * step), max_norm)


@kernel
def predict(
    plan: Array, packed: Array, constants: Array, xs: Array, means: Array, log_stds: Array
) -> int:
    """Normalise, run and denormalise. Return how many rows were not finite; they get NaN.

    ``constants`` joins the clip, x mean, 1 / x std, y mean, y std and log y std. They come as one
    array because each argument adds to the cost of predicting a single row. ``log_stds`` has no
    rows if they are not wanted.
    """
    header = header_of(at(plan, 0))
    stride = layer_of(at(plan, 0), FIRST_LAYER).in_stride
    limit = constants[0]
    x_mean = at(constants, 1)
    x_factor = at(x_mean, header.inputs)
    y_mean = at(x_factor, header.inputs)
    y_std = at(y_mean, header.outputs)
    y_log_std = at(y_std, header.outputs)

    padded = np.empty(header.workspace + LINE_BYTES, packed.dtype)
    bytes_to_next_line = -np.int64(padded.ctypes.data) % LINE_BYTES
    work = padded[bytes_to_next_line // padded.itemsize :]
    finite = np.empty(TILE, np.bool_)
    empty_queue = np.zeros(2, np.int64)

    bad_rows = 0
    for start in range(0, len(xs), TILE):
        rows = min(TILE, len(xs) - start)
        for row in range(rows):
            x = at(xs, (start + row) * header.inputs)
            normalized = at(work, row * stride)
            bad_cells = 0
            for i in range(header.inputs):
                if not abs(x[i]) < math.inf:
                    bad_cells += 1
                value = (x[i] - x_mean[i]) * x_factor[i]
                value = limit if value > limit else value
                normalized[i] = -limit if value < -limit else value
            for i in range(header.inputs, stride):
                normalized[i] = 0.0
            finite[row] = bad_cells == 0
            if bad_cells:
                bad_rows += 1

        forward(at(plan, 0), at(packed, 0), at(work, 0), rows, at(empty_queue, 0))

        out = at(work, header.out)
        for row in range(rows):
            for output in range(header.outputs):
                mean = out[output * TILE + row] * y_std[output] + y_mean[output]
                means[start + row, output] = mean if finite[row] else math.nan
            if len(log_stds) == 0:
                continue
            for output in range(header.outputs):
                if header.std == NO_STD:
                    log_std = 0.0
                elif header.std == ROW_STD:
                    log_std = floored(out[(header.outputs + output) * TILE + row])
                else:
                    log_std = floored(packed[header.log_std + output])
                log_std += y_log_std[output]
                log_stds[start + row, output] = log_std if finite[row] else math.nan
    return bad_rows
