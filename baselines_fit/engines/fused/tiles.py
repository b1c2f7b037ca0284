"""A run of rows, tile by tile: gather, forward, head, backward."""

from typing import NamedTuple

from ...jit import device
from ..base import Head
from . import heads, prefetch
from .elementwise import copy_padded
from .layout import TILE, VECTOR_STD, Header
from .passes import FIRST, backward, forward, header_of, layer_of, tangents, total_of
from .vectors import Pointer, at

_GAUSSIAN_SURROGATE = int(Head.GAUSSIAN_SURROGATE)
_CATEGORICAL_SURROGATE = int(Head.CATEGORICAL_SURROGATE)


class Source(NamedTuple):
    """Position p is row ``order[p]`` if p is below ``ordered``, which is 0 for rows in place."""

    x: Pointer
    targets: heads.Targets
    order: Pointer
    ordered: int


class Machine(NamedTuple):
    """A network and one thread's buffers."""

    plan: Pointer
    packed: Pointer
    work: Pointer
    scratch: Pointer
    index: Pointer
    queue: Pointer
    gradient: Pointer


@device
def _start_tile(m: Machine, source: Source, start: int, rows: int) -> None:
    header, stride = header_of(m.plan), layer_of(m.plan, FIRST).in_stride
    for r in range(rows):
        m.index[r] = source.order[start + r] if source.ordered else start + r
        copy_padded(
            (at(m.work, r * stride), at(source.x, m.index[r] * header.inputs), header.inputs)
        )
    prefetch.clear(m.queue)
    x, y, inputs, outputs = source.x, source.targets.y, header.inputs, header.outputs
    for position in range(start + rows, min(start + rows + TILE, source.ordered)):
        row = source.order[position]
        prefetch.enqueue(m.queue, at(x, row * inputs), at(x, (row + 1) * inputs))
        prefetch.enqueue(m.queue, at(y, row * outputs), at(y, (row + 1) * outputs))
    forward(m.plan, m.packed, m.work, rows, m.queue)
    heads.load_weights(source.targets, m.index, rows, heads.scratch_in(m.scratch))


@device
def _finish_tile(m: Machine, header: Header, rows: int, first: bool) -> None:
    backward(m.plan, m.packed, m.work, rows, m.gradient, first, m.queue)
    if header.std == VECTOR_STD:
        slope = at(m.gradient, header.log_std)
        for o in range(header.outputs):
            total = total_of(at(m.work, header.out + (header.outputs + o) * TILE), rows)
            slope[o] = total if first else slope[o] + total


@device
def loss_sums(
    m: Machine, source: Source, start: int, stop: int, head: int, penalty: float, slopes: bool
) -> tuple[float, float]:
    """The sums of the loss and the KL. With ``slopes``, their gradient replaces the machine's."""
    header, scratch, targets = header_of(m.plan), heads.scratch_in(m.scratch), source.targets
    out, loss, kl = at(m.work, header.out), 0.0, 0.0
    for tile in range(start, stop, TILE):
        rows = min(TILE, stop - tile)
        _start_tile(m, source, tile, rows)
        if head == _CATEGORICAL_SURROGATE:
            sums = heads.categorical_surrogate(
                header, out, targets, m.index, rows, scratch, penalty
            )
        else:
            surrogate = head == _GAUSSIAN_SURROGATE
            if surrogate:
                loss += heads.gaussian_surrogate(
                    header, m.packed, out, targets, m.index, rows, scratch
                )
            sums = heads.gaussian(header, m.packed, out, targets, m.index, rows, scratch, penalty)
            sums = (0.0 if surrogate else sums[0], sums[1])
        loss, kl = loss + sums[0], kl + sums[1]
        if slopes:
            _finish_tile(m, header, rows, tile == start)
    return loss, kl


@device
def fisher_sums(m: Machine, source: Source, start: int, stop: int, direction: Pointer) -> None:
    """The Fisher-vector product replaces the machine's gradient."""
    header, scratch = header_of(m.plan), heads.scratch_in(m.scratch)
    for tile in range(start, stop, TILE):
        rows = min(TILE, stop - tile)
        _start_tile(m, source, tile, rows)
        tangents(m.plan, m.packed, direction, m.work, rows, m.queue)
        heads.fisher_metric(header, m.packed, direction, at(m.work, header.out), rows, scratch)
        _finish_tile(m, header, rows, tile == start)
