"""The open engine's two passes. Between them, a tape holds the activations of every tile.

A tape is one vector: the packed parameters, room for their gradient, and a workspace for each tile.
"""

import numpy as np

from ...checks import Array
from ...compiling.jit import device, kernel
from ...networks.network import MIN_LOG_STD
from .convolution import image_gradients
from .gaussian import floored
from .images import Images
from .layers import FIRST_LAYER, YES
from .memory import (
    Memory,
    copy_values,
    header_of,
    layer_of,
    pack_parameters,
    transpose_weights,
    unpack_parameters,
)
from .outputs import raw_output
from .plan import TILE
from .tiles import backward_tile, forward_tile
from .vectors import at


@device
def _memory(plan: Array, tape: Array, packed_size: int, offset: int, idle: Array) -> Memory:
    """Point to the workspace at this offset. ``idle`` ends in a queue with nothing to prefetch."""
    gradient = at(tape, packed_size)
    work = at(gradient, header_of(at(plan, 0)).size + offset)
    return Memory(at(plan, 0), at(tape, 0), work, gradient, at(idle, len(idle) - 2))


@kernel
def forward_rows(
    plan: Array,
    runs: Array,
    packed_size: int,
    tile_size: int,
    tape: Array,
    images: Images | None,
    params: Array,
    x: Array,
    outputs: Array,
) -> None:
    """Fill the tape, and write the outputs."""
    header = header_of(at(plan, 0))
    pack_parameters(plan, runs, params, tape, np.int64(0))
    tape[header.ones] = 1
    indices = np.zeros(TILE + 2, np.int64)
    for start in range(0, len(outputs), TILE):
        rows = min(TILE, len(outputs) - start)
        memory = _memory(plan, tape, packed_size, start // TILE * tile_size, indices)
        for row in range(rows):
            indices[row] = start + row
        forward_tile(memory, at(x, 0), images, at(indices, 0), rows, YES)
        for column in range(outputs.shape[1]):
            for row in range(rows):
                value = raw_output(memory, header, row, column)
                outputs[start + row, column] = value if column < header.outputs else floored(value)


@kernel
def backward_rows(
    plan: Array,
    runs: Array,
    packed_size: int,
    tile_size: int,
    tape: Array,
    images: Images | None,
    given: Array,
    of_params: Array,
    of_inputs: Array,
) -> None:
    """Write the gradients, given those of the outputs. One that is empty is not wanted."""
    header = header_of(at(plan, 0))
    wants_inputs = len(of_inputs) > 0
    transposes = header.transposes if wants_inputs else header.inner_transposes
    transpose_weights(at(plan, 0), at(tape, 0), transposes)
    idle = np.zeros(2, np.int64)
    for start in range(0, len(given), TILE):
        rows = min(TILE, len(given) - start)
        memory = _memory(plan, tape, packed_size, start // TILE * tile_size, idle)
        for i in range(header.workspace, tile_size if wants_inputs else 0):
            memory.work[i] = 0
        for column in range(given.shape[1]):
            out = at(memory.work, header.out + column * TILE)
            for row in range(rows):
                is_low = raw_output(memory, header, row, column) < MIN_LOG_STD
                out[row] = 0 if is_low and column >= header.outputs else given[start + row, column]
        backward_tile(memory, images, rows, start == 0, len(of_params) > 0, wants_inputs)
        if not wants_inputs:
            continue
        if images is None:
            stride = layer_of(memory.plan, FIRST_LAYER).in_stride
            for row in range(rows):
                source = at(memory.work, header.workspace + row * stride)
                copy_values(at(of_inputs, (start + row) * header.inputs), source, header.inputs)
        else:
            image_gradients(memory, images, rows, at(of_inputs, start * header.inputs))
    unpack_parameters(runs, tape[packed_size:], of_params)
