"""The gradient of `SoftValue` in a tile's outputs: draw actions, and go through its critics.

The loss's numbers are the pessimism, α, the count of critics, the distance between their packed
parameters, and then each action's scale. Its room has the critics' workspace, and `room_for` more.
"""

import math

from ...compiling.jit import device
from ...networks.network import MIN_LOG_STD
from ...networks.squashed import LOG_STD_BOUNDS
from .elementwise import copy_padded, tanh_in_place
from .layers import FIRST_LAYER, NO, YES, backward, forward
from .memory import Memory, header_of, layer_of
from .outputs import LossData, Targets, Tile
from .plan import TILE
from .products import dot_rows
from .vectors import Pointer, at, cast_like

_PESSIMISM, _ALPHA, _TWINS, _TWIN_STRIDE, _SCALES = range(5)


def room_for(actions: int) -> int:
    """The actions and their offsets from the mean, and each critic's slopes and values."""
    return TILE * (4 * actions + 2)


@device
def _bounded(log_std: float) -> float:
    """NaN stays NaN."""
    low, high = LOG_STD_BOUNDS
    return low if log_std < low else high if log_std > high else log_std


def pathwise_gradient(tile: Tile, targets: Targets, data: LossData) -> None:
    """`SoftValue`, whose targets are the noise. Everywhere here, a part's rows adjoin."""
    parts, rows, noise = tile.header.outputs, tile.rows, targets.y
    pessimism, alpha = data.numbers[_PESSIMISM], data.numbers[_ALPHA]
    size = parts * TILE
    actions = at(data.room, header_of(data.plan).workspace)
    offsets, slopes, values = at(actions, size), at(actions, 2 * size), at(actions, 4 * size)
    means, log_stds = tile.out, at(tile.out, size)
    for part in range(parts):
        for row in range(rows):
            i = part * TILE + row
            std = math.exp(cast_like(_bounded(log_stds[i]), means))
            offsets[i] = std * noise[tile.indices[row] * parts + part]
            actions[i] = means[i] + offsets[i]
    tanh_in_place((actions, size))

    _evaluate(tile, data, actions, slopes, values)

    shares = values  # The first critic's share takes the place of its value.
    for row in range(rows):
        gap = values[TILE + row] - values[row]
        sign = 1.0 if gap > 0 else -1.0 if gap < 0 else gap
        shares[row] = 0.5 + 0.5 * pessimism * sign if data.numbers[_TWINS] > 1 else 1.0
    for part in range(parts):
        scale = cast_like(data.numbers[_SCALES + part], means)
        for row in range(rows):
            i = part * TILE + row
            slope = shares[row] * slopes[i] + (1 - shares[row]) * slopes[size + i]
            of_mean = -scale * slope * (1 - actions[i] * actions[i]) + 2 * alpha * actions[i]
            of_log_std = of_mean * offsets[i] - alpha
            # A log std beyond its bounds has no effect, but descent must be able to bring it back.
            is_pushed_out = (log_stds[i] - _bounded(log_stds[i])) * of_log_std < 0
            means[i] = of_mean
            is_floored = log_stds[i] < MIN_LOG_STD  # Every network's log std has this far floor.
            log_stds[i] = 0 if is_pushed_out or is_floored else of_log_std


@device
def _evaluate(
    tile: Tile, data: LossData, actions: Pointer, slopes: Pointer, values: Pointer
) -> None:
    """Write each critic's values, and their slopes in the actions that it is given."""
    actor, rows, parts = tile.memory, tile.rows, tile.header.outputs
    plan, work = data.plan, data.room
    header, first = header_of(plan), layer_of(plan, FIRST_LAYER)
    observed = header.inputs - parts
    actor_stride = layer_of(actor.plan, FIRST_LAYER).in_stride
    for row in range(rows):
        inputs = at(work, row * first.in_stride)
        copy_padded((inputs, at(actor.work, row * actor_stride), observed))
        for part in range(parts):
            inputs[observed + part] = data.numbers[_SCALES + part] * actions[part * TILE + row]

    for twin in range(int(data.numbers[_TWINS])):
        packed = at(data.constants, twin * int(data.numbers[_TWIN_STRIDE]))
        memory = Memory(plan, packed, work, work, actor.queue)
        forward(memory, rows)
        for row in range(rows):
            values[twin * TILE + row] = work[header.out + row]
            work[header.out + row] = 1
        backward(memory, rows, YES, NO, NO)
        # Only the actions' rows of the first weights are needed, of perhaps hundreds.
        delta, no_bias = at(work, first.target), at(packed, header.zeros)
        for part in range(parts):
            out = at(slopes, (twin * parts + part) * TILE)
            weights = at(packed, first.weights + (observed + part) * first.out_stride)
            dot_rows((out, delta, first.out_stride, weights, no_bias, rows, first.outputs))
