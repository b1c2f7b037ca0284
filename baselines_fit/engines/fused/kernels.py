"""The compiled functions that Python calls to train. They release the GIL."""

import math
from typing import NamedTuple

import numpy as np

from ...checks import Array
from ...jit import device, kernel
from ..base import ADAM_BETAS, ADAM_FLOOR
from .images import Images
from .outputs import LossSettings, Targets
from .passes import header_of, transpose_weights
from .plan import TILE
from .tiles import Memory, Source, fisher_sums, loss_sums
from .vectors import Pointer, at, cast_like

# Tiles add their gradients in the working precision over this many rows, then go into float64.
SPAN = 16 * TILE
_NORM_LANES = 16
_NEAR_VALUES = 2**18  # Prefetching costs more than it saves on inputs no larger than this.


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
    return Source(
        x=at(block.x, 0),
        targets=targets,
        order=at(order, 0),
        order_length=len(order),
        is_far=block.x.size > _NEAR_VALUES,
    )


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
    images: Images | None,
    order: Array,
    start: int,
    stop: int,
    chunk: int,
    settings: LossSettings,
    totals: Array,
) -> None:
    """Add to ``totals`` the loss, the KL and, if it has room, the packed gradient.

    It has a row for each ``chunk`` of positions, which is a whole number of spans.
    """
    memory = _memory(plan, packed, buffers)
    source = _source(block, order)
    gradient_size = totals.shape[1] - 2
    for span_start in range(start, stop, SPAN):
        span_stop = min(span_start + SPAN, stop)
        loss, kl = loss_sums(
            memory, source, images, span_start, span_stop, settings, gradient_size > 0
        )
        total = at(totals, span_start // chunk * totals.shape[1])
        total[0] += loss
        total[1] += kl
        for i in range(gradient_size):
            total[2 + i] += memory.gradient[i]


@kernel
def add_fisher_product(
    plan: Array,
    packed: Array,
    buffers: Buffers,
    block: BlockArrays,
    images: Images | None,
    order: Array,
    start: int,
    stop: int,
    chunk: int,
    direction: Array,
    totals: Array,
) -> None:
    """Add to each chunk's row of ``totals`` its Fisher matrices times ``direction``, packed."""
    memory = _memory(plan, packed, buffers)
    source = _source(block, order)
    for span_start in range(start, stop, SPAN):
        span_stop = min(span_start + SPAN, stop)
        fisher_sums(memory, source, images, span_start, span_stop, at(direction, 0))
        total = at(totals, span_start // chunk * totals.shape[1])
        for i in range(totals.shape[1]):
            total[i] += memory.gradient[i]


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
    images: Images | None,
    order: Array,
    edges: Array,
    schedule: Array,
    moments: Array,
    settings: LossSettings,
    max_norm: float,
    start: int,
    stop: int,
) -> None:
    """Take half-steps ``start`` to ``stop``. Number 2k differentiates step k, and 2k + 1 updates.

    A group reduces the gradient in between.
    """
    memory = _memory(plan, packed, buffers)
    source = _source(block, order)
    for half_step in range(start, stop):
        step = half_step // 2
        differentiate = half_step % 2 == 0
        if differentiate:
            # Given the literal True, Numba would compile `loss_sums` a second time.
            loss_sums(memory, source, images, edges[step], edges[step + 1], settings, differentiate)
        else:
            _adam_update(memory, at(moments, 0), at(schedule, 3 * step), max_norm)
