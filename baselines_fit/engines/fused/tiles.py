"""A run of rows, tile by tile: gather, forward pass, loss and backward pass.

An MLP has None as its ``images``. Numba then drops each branch that tests for them, so the
convolutions are compiled only for a network that has some.
"""

from typing import NamedTuple

from ...compiling.jit import device
from . import prefetch
from .categorical import categorical_fisher_metric, mask_logits
from .convolution import backward_stem, forward_stem, stem_tangents
from .elementwise import copy_padded, total_of
from .gaussian import gaussian_fisher_metric
from .images import Images
from .layers import FIRST_LAYER, NO, YES, backward, forward, tangents
from .memory import Memory, header_of, layer_of
from .outputs import LossData, Targets, Tile, scratch_in
from .plan import NO_STD, TILE, VECTOR_STD
from .vectors import Pointer, at, call_routine


class Source(NamedTuple):
    """A batch's columns, the order in which their rows are read, and room to work on a tile's.

    Position p is row ``order[p]``. Where ``order_length`` is 0, it is row p itself.
    """

    x: Pointer
    targets: Targets
    loss_address: int
    loss_data: LossData
    order: Pointer
    order_length: int
    is_far: bool  # The rows are too many to stay in the core's own caches.
    indices: Pointer  # These are the tile's rows.
    scratch: Pointer  # A loss keeps its float64 values here.


@device
def forward_tile(
    memory: Memory, x: Pointer, images: Images | None, indices: Pointer, rows: int, keep: bool
) -> None:
    """Run the network on the rows at these indices. ``keep`` is for a backward pass."""
    if images is None:
        inputs = header_of(memory.plan).inputs
        stride = layer_of(memory.plan, FIRST_LAYER).in_stride
        for row in range(rows):
            copy_padded((at(memory.work, row * stride), at(x, indices[row] * inputs), inputs))
    else:
        forward_stem(memory, images, indices, rows, keep)
    forward(memory, rows)


@device
def backward_tile(
    memory: Memory, images: Images | None, rows: int, first: bool, of_params: bool, of_inputs: bool
) -> None:
    """Do as the layers' `backward`, for the convolutions and a std that is a vector too."""
    header = header_of(memory.plan)
    backward(memory, rows, first, of_params, of_inputs)
    if images is not None:
        backward_stem(memory, images, rows, first, of_params)
    if header.std == VECTOR_STD:
        gradient = at(memory.gradient, header.log_std)
        for output in range(header.outputs):
            total = total_of(at(memory.work, header.out + (header.outputs + output) * TILE), rows)
            gradient[output] = total if first else gradient[output] + total


@device
def _prefetch_tile(memory: Memory, source: Source, start: int) -> None:
    """Have the rows from position ``start`` on fetched while the present tile is computed."""
    inputs = header_of(memory.plan).inputs
    outputs = header_of(memory.plan).outputs
    prefetch.clear(memory.queue)
    if source.order_length == 0:
        x = at(source.x, start * inputs)
        prefetch.enqueue_all(memory.queue, x, at(x, TILE * inputs))
    for position in range(start, min(start + TILE, source.order_length)):
        index = source.order[position]
        x = at(source.x, index * inputs)
        y = at(source.targets.y, index * outputs)
        prefetch.enqueue(memory.queue, x, at(x, inputs))
        prefetch.enqueue(memory.queue, y, at(y, outputs))


@device
def _tile_at(
    memory: Memory, source: Source, images: Images | None, start: int, rows: int, keep: bool
) -> Tile:
    """Run the network on the rows from position ``start`` on."""
    header = header_of(memory.plan)
    for row in range(rows):
        source.indices[row] = source.order[start + row] if source.order_length else start + row
    if source.is_far:
        _prefetch_tile(memory, source, start + rows)
    forward_tile(memory, source.x, images, source.indices, rows, keep)

    scratch, targets = scratch_in(source.scratch), source.targets
    for row in range(rows):
        weight = targets.weights[source.indices[row]] if targets.has_weights else 1.0
        scratch.weight[row] = scratch.gradient_scale[row] = weight
        scratch.loss[row] = scratch.kl[row] = 0.0
    return Tile(header, memory, at(memory.work, header.out), source.indices, rows, scratch)


@device
def loss_sums(
    memory: Memory,
    source: Source,
    images: Images | None,
    start: int,
    stop: int,
    with_gradient: bool,
) -> tuple[float, float]:
    """Return the sums of the loss and the KL. If asked for, the gradient replaces the memory's."""
    loss = 0.0
    kl = 0.0
    for position in range(start, stop, TILE):
        rows = min(TILE, stop - position)
        tile = _tile_at(memory, source, images, position, rows, with_gradient)
        call_routine(source.loss_address, (tile, source.targets, source.loss_data))
        loss += total_of(tile.scratch.loss, rows)
        kl += total_of(tile.scratch.kl, rows)
        if with_gradient:
            backward_tile(memory, images, rows, position == start, YES, NO)
    return loss, kl


@device
def fisher_sums(
    memory: Memory, source: Source, images: Images | None, start: int, stop: int, direction: Pointer
) -> None:
    """Replace the memory's gradient with the Fisher matrix times ``direction``."""
    for position in range(start, stop, TILE):
        rows = min(TILE, stop - position)
        tile = _tile_at(memory, source, images, position, rows, YES)
        if images is not None:
            stem_tangents(memory, images, rows, direction)
        tangents(memory, rows, direction)
        # The outputs become the distribution's Fisher matrix times their tangents.
        of_outputs = at(tile.out, tile.header.workspace)
        if tile.header.std == NO_STD:
            mask_logits(tile, source.targets)
            categorical_fisher_metric(tile, of_outputs)
        else:
            gaussian_fisher_metric(tile, of_outputs, direction)
        backward_tile(memory, images, rows, position == start, YES, NO)
