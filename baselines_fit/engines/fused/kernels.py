"""The compiled functions that Python calls. They release the GIL."""

import math

import numpy as np

from ...checks import Array
from ...jit import device, kernel
from ...networks.network import MIN_LOG_STD
from ..aligned import LINE_BYTES
from ..base import ADAM_BETAS, ADAM_FLOOR
from .heads import Targets
from .layout import NO_STD, ROW_STD, TILE
from .passes import FIRST, forward, header_of, layer_of, transpose_weights
from .tiles import Machine, Source, fisher_sums, loss_sums
from .vectors import Pointer, at, narrow

# Tiles add their gradients in the working precision over this many rows, then go into float64.
SPAN = 16 * TILE
_LANES = 16

Arrays = tuple[Array, ...]


@device
def _machine(plan: Array, packed: Array, buffers: Arrays) -> Machine:
    work, scratch, index, queue, gradient = buffers
    return Machine(
        at(plan, 0),
        at(packed, 0),
        at(work, 0),
        at(scratch, 0),
        at(index, 0),
        at(queue, 0),
        at(gradient, 0),
    )


@device
def _source(block: Arrays, order: Array) -> Source:
    x, y, weights, advantages, old_mean, old_log_std = block
    pointers = (at(y, 0), at(weights, 0), at(advantages, 0), at(old_mean, 0), at(old_log_std, 0))
    targets = Targets(*pointers, len(weights) > 0, len(old_mean) > 0)
    return Source(at(x, 0), targets, at(order, 0), len(order))


@kernel
def refresh_transposes(plan: Array, packed: Array) -> None:
    transpose_weights(at(plan, 0), at(packed, 0))


@kernel
def add_sums(
    plan: Array,
    packed: Array,
    buffers: Arrays,
    block: Arrays,
    order: Array,
    start: int,
    stop: int,
    head: int,
    penalty: float,
    totals: Array,
) -> None:
    """Add to ``totals`` the loss, the KL and, if it has room, the packed gradient."""
    machine, source = _machine(plan, packed, buffers), _source(block, order)
    total = at(totals, 2)
    for span in range(start, stop, SPAN):
        end = min(span + SPAN, stop)
        loss, kl = loss_sums(machine, source, span, end, head, penalty, len(totals) > 2)
        totals[0] += loss
        totals[1] += kl
        for i in range(len(totals) - 2):
            total[i] += machine.gradient[i]


@kernel
def add_fisher_product(
    plan: Array,
    packed: Array,
    buffers: Arrays,
    block: Arrays,
    order: Array,
    start: int,
    stop: int,
    direction: Array,
    totals: Array,
) -> None:
    machine, source = _machine(plan, packed, buffers), _source(block, order)
    for span in range(start, stop, SPAN):
        fisher_sums(machine, source, span, min(span + SPAN, stop), at(direction, 0))
        for i in range(len(totals)):
            totals[i] += machine.gradient[i]


@device
def _norm(values: Pointer, count: int, lanes: Pointer) -> float:
    """Summed in a fixed number of lanes, so that every CPU in a group gets the same bits."""
    for j in range(_LANES):
        lanes[j] = 0.0
    for i in range(0, count, _LANES):
        for j in range(min(_LANES, count - i)):
            lanes[j] += np.float64(values[i + j]) * np.float64(values[i + j])
    total = 0.0
    for j in range(_LANES):
        total += lanes[j]
    return math.sqrt(total)


@device
def _adam_update(m: Machine, moments: Pointer, schedule: Pointer, max_norm: float) -> None:
    count, params = header_of(m.plan).trainable, m.packed
    factor = 1 / schedule[0]
    if max_norm < math.inf:
        norm = factor * _norm(m.gradient, count, m.scratch)
        factor = factor * max_norm / norm if norm > max_norm else factor
    scale, rate = narrow(factor, params), narrow(schedule[1], params)
    epsilon, floor, zero = (
        narrow(schedule[2], params),
        narrow(ADAM_FLOOR, params),
        narrow(0, params),
    )
    keep_first, keep_second = narrow(ADAM_BETAS[0], params), narrow(ADAM_BETAS[1], params)
    take_first, take_second = narrow(1 - ADAM_BETAS[0], params), narrow(1 - ADAM_BETAS[1], params)
    firsts, seconds = moments, at(moments, count)
    for i in range(count):
        slope = m.gradient[i] * scale
        first = keep_first * firsts[i] + take_first * slope
        second = keep_second * seconds[i] + take_second * slope * slope
        firsts[i] = first = zero if abs(first) < floor else first
        seconds[i] = second = zero if second < floor else second
        params[i] -= rate * first / (np.sqrt(second) + epsilon)
    transpose_weights(m.plan, params)


@kernel
def adam_steps(
    plan: Array,
    packed: Array,
    buffers: Arrays,
    block: Arrays,
    order: Array,
    edges: Array,
    schedule: Array,
    moments: Array,
    head: int,
    max_norm: float,
    start: int,
    stop: int,
    differentiate: bool,
    update: bool,
) -> None:
    """Steps ``start`` to ``stop``. A group calls each half apart, and reduces between them."""
    machine, source = _machine(plan, packed, buffers), _source(block, order)
    for step in range(start, stop):
        if differentiate:
            loss_sums(machine, source, edges[step], edges[step + 1], head, 0.0, differentiate)
        if update:
            _adam_update(machine, at(moments, 0), at(schedule, 3 * step), max_norm)


@kernel
def predict(
    plan: Array, packed: Array, constants: Array, xs: Array, means: Array, log_stds: Array
) -> int:
    """Normalise, run and denormalise. Returns how many rows were not finite; they get NaN.

    ``constants`` joins the clip, x mean, 1 / x std, y mean, y std and log y std.
    """
    h, stride = header_of(at(plan, 0)), layer_of(at(plan, 0), FIRST).in_stride
    spare = np.empty(h.workspace + LINE_BYTES, packed.dtype)
    work = spare[-np.int64(spare.ctypes.data) % LINE_BYTES // spare.itemsize :]
    finite, no_prefetches = np.empty(TILE, np.bool_), np.zeros(2, np.int64)
    limit, x_mean, x_factor = constants[0], at(constants, 1), at(constants, 1 + h.inputs)
    y_mean = at(x_factor, h.inputs)
    y_std, y_log_std = at(y_mean, h.outputs), at(y_mean, 2 * h.outputs)
    bad_rows = 0
    for start in range(0, len(xs), TILE):
        rows = min(TILE, len(xs) - start)
        for r in range(rows):
            x, line, bad_cells = at(xs, (start + r) * h.inputs), at(work, r * stride), 0
            for i in range(h.inputs):
                bad_cells += not abs(x[i]) < math.inf
                value = (x[i] - x_mean[i]) * x_factor[i]
                value = limit if value > limit else value
                line[i] = -limit if value < -limit else value
            for i in range(h.inputs, stride):
                line[i] = 0.0
            finite[r] = bad_cells == 0
            bad_rows += bad_cells > 0
        forward(at(plan, 0), at(packed, 0), at(work, 0), rows, at(no_prefetches, 0))
        out = at(work, h.out)
        for r in range(rows):
            for o in range(h.outputs):
                mean = out[o * TILE + r] * y_std[o] + y_mean[o]
                means[start + r, o] = mean if finite[r] else math.nan
            for o in range(h.outputs if len(log_stds) else 0):
                raw = out[(h.outputs + o) * TILE + r] if h.std == ROW_STD else packed[h.log_std + o]
                log_std = 0.0 if h.std == NO_STD else MIN_LOG_STD if raw < MIN_LOG_STD else raw
                log_stds[start + r, o] = log_std + y_log_std[o] if finite[r] else math.nan
    return bad_rows
