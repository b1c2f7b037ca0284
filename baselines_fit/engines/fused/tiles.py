"""A run of rows, tile by tile: gather, forward pass, loss and backward pass.

An MLP has None as its ``images``. Numba then drops each branch that tests for them, so the
convolutions are compiled only for a network that has some. The same goes for ``critics``.
"""

from typing import NamedTuple

from ...jit import device
from . import prefetch
from .convolution import backward_stem, forward_stem, stem_tangents
from .elementwise import copy_padded, total_of
from .images import Images
from .layers import FIRST_LAYER, NO, YES, backward, forward, tangents
from .losses import fisher_metric, loss_and_kl
from .memory import Memory, choice_edges_of, header_of, layer_of
from .outputs import LossSettings, Targets, Tile, scratch_in
from .pathwise import Critics, pathwise_gradient
from .plan import TILE, VECTOR_STD
from .vectors import Pointer, at


class Source(NamedTuple):
    """A batch's columns, the order in which their rows are read, and room to work on a tile's.

    Position p is row ``order[p]``. Where ``order_length`` is 0, it is row p itself.
    """

    x: Pointer
    targets: Targets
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
    return Tile(
        header=header,
        choice_edges=choice_edges_of(memory.plan),
        packed=memory.packed,
        out=at(memory.work, header.out),
        indices=source.indices,
        rows=rows,
        scratch=scratch_in(source.scratch),
    )


@device
def loss_sums(
    memory: Memory,
    source: Source,
    images: Images | None,
    critics: Critics | None,
    start: int,
    stop: int,
    settings: LossSettings,
    with_gradient: bool,
) -> tuple[float, float]:
    """Return the sums of the loss and the KL. If asked for, the gradient replaces the memory's.

    With ``critics`` the loss is `SoftValue`, whose targets are the noise. It gives no sums.
    """
    loss = 0.0
    kl = 0.0
    for position in range(start, stop, TILE):
        rows = min(TILE, stop - position)
        tile = _tile_at(memory, source, images, position, rows, with_gradient)
        if critics is None:
            tile_loss, tile_kl = loss_and_kl(tile, source.targets, settings)
            loss += tile_loss
            kl += tile_kl
        else:
            pathwise_gradient(memory, tile, source.targets.y, critics)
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
        fisher_metric(tile, source.targets, direction)
        backward_tile(memory, images, rows, position == start, YES, NO)
