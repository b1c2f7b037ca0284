"""A run of rows, tile by tile: gather, forward pass, loss and backward pass.

An MLP has None as its ``images``. Numba then drops each branch that tests for them, so the
convolutions are compiled only for a network that has some.
"""

from typing import Any, NamedTuple

import numpy as np

from ...jit import device
from . import prefetch
from .convolution import backward_stem, forward_stem, stem_tangents
from .elementwise import copy_padded
from .images import Images
from .losses import fisher_metric, loss_and_kl
from .outputs import LossSettings, Targets, Tile, scratch_in
from .passes import (
    FIRST_LAYER,
    backward,
    choice_edges_of,
    forward,
    header_of,
    layer_of,
    tangents,
    total_of,
)
from .plan import TILE, VECTOR_STD
from .vectors import Pointer, at

_KEEP: Any = np.True_  # Given the literal True, Numba would compile `_forward_tile` a second time.


class Source(NamedTuple):
    """A block, and the order in which its rows are read.

    Position p is row ``order[p]``. Where ``order_length`` is 0, it is row p itself.
    """

    x: Pointer
    targets: Targets
    order: Pointer
    order_length: int
    is_far: bool  # The rows are too many to stay in the core's own caches.


class Memory(NamedTuple):
    """Pointers to a network's plan and packed parameters, and to one thread's `Buffers`."""

    plan: Pointer
    packed: Pointer
    work: Pointer
    scratch: Pointer
    indices: Pointer
    queue: Pointer
    gradient: Pointer


@device
def _gather(memory: Memory, source: Source, start: int, rows: int) -> None:
    """Copy the inputs of the tile's rows to the start of the workspace."""
    inputs = header_of(memory.plan).inputs
    stride = layer_of(memory.plan, FIRST_LAYER).in_stride
    for row in range(rows):
        x = at(source.x, memory.indices[row] * inputs)
        copy_padded((at(memory.work, row * stride), x, inputs))
    if source.is_far:
        _prefetch_tile(memory, source, start + rows)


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
def _forward_tile(
    memory: Memory, source: Source, images: Images | None, start: int, rows: int, keep: bool
) -> Tile:
    """Run the network on the rows from position ``start`` on. ``keep`` is for a backward pass."""
    header = header_of(memory.plan)
    for row in range(rows):
        memory.indices[row] = source.order[start + row] if source.order_length else start + row
    if images is None:
        _gather(memory, source, start, rows)
    else:
        forward_stem(images, memory.indices, rows, memory.packed, memory.work, keep, memory.queue)
    forward(memory.plan, memory.packed, memory.work, rows, memory.queue)
    return Tile(
        header=header,
        choice_edges=choice_edges_of(memory.plan),
        packed=memory.packed,
        out=at(memory.work, header.out),
        indices=memory.indices,
        rows=rows,
        scratch=scratch_in(memory.scratch),
    )


@device
def _backward_tile(memory: Memory, images: Images | None, tile: Tile, first: bool) -> None:
    """Add the tile's gradient to the memory's, or store it there if the tile is the first."""
    header = tile.header
    backward(
        memory.plan, memory.packed, memory.work, tile.rows, memory.gradient, first, memory.queue
    )
    if images is not None:
        backward_stem(
            images,
            memory.plan,
            memory.packed,
            memory.work,
            tile.rows,
            memory.gradient,
            first,
            memory.queue,
        )
    if header.std == VECTOR_STD:
        gradient = at(memory.gradient, header.log_std)
        for output in range(header.outputs):
            total = total_of(at(tile.out, (header.outputs + output) * TILE), tile.rows)
            gradient[output] = total if first else gradient[output] + total


@device
def loss_sums(
    memory: Memory,
    source: Source,
    images: Images | None,
    start: int,
    stop: int,
    settings: LossSettings,
    with_gradient: bool,
) -> tuple[float, float]:
    """Return the sums of the loss and the KL. If asked for, the gradient replaces the memory's."""
    loss = 0.0
    kl = 0.0
    for position in range(start, stop, TILE):
        rows = min(TILE, stop - position)
        tile = _forward_tile(memory, source, images, position, rows, with_gradient)
        tile_loss, tile_kl = loss_and_kl(tile, source.targets, settings)
        loss += tile_loss
        kl += tile_kl
        if with_gradient:
            _backward_tile(memory, images, tile, position == start)
    return loss, kl


@device
def fisher_sums(
    memory: Memory, source: Source, images: Images | None, start: int, stop: int, direction: Pointer
) -> None:
    """Replace the memory's gradient with the Fisher matrix times ``direction``."""
    for position in range(start, stop, TILE):
        rows = min(TILE, stop - position)
        tile = _forward_tile(memory, source, images, position, rows, _KEEP)
        if images is not None:
            stem_tangents(
                images, memory.plan, memory.packed, direction, memory.work, rows, memory.queue
            )
        tangents(memory.plan, memory.packed, direction, memory.work, rows, memory.queue)
        fisher_metric(tile, source.targets, direction)
        _backward_tile(memory, images, tile, position == start)
