"""How compiled code finds a network's plan, its parameters and its activations."""

from typing import NamedTuple

from ...jit import device
from .plan import Header, Layer, Transpose
from .products import transpose
from .vectors import Pointer, at, record_at

_HEADER_SIZE = len(Header._fields)
_LAYER_SIZE = len(Layer._fields)
_TRANSPOSE_SIZE = len(Transpose._fields)


class Memory(NamedTuple):
    """Pointers to a network's plan and packed parameters, and to what one thread writes."""

    plan: Pointer
    packed: Pointer
    work: Pointer  # The workspace holds a tile's activations.
    gradient: Pointer  # It is packed like the parameters.
    queue: Pointer  # These addresses are to be prefetched.


@device
def header_of(plan: Pointer) -> Header:
    return record_at(Header, plan)


@device
def layer_of(plan: Pointer, number: int) -> Layer:
    return record_at(Layer, at(plan, _HEADER_SIZE + number * _LAYER_SIZE))


@device
def choice_edges_of(plan: Pointer) -> Pointer:
    header = header_of(plan)
    records = header.layers * _LAYER_SIZE + header.transposes * _TRANSPOSE_SIZE
    return at(plan, _HEADER_SIZE + records)


@device
def transpose_weights(plan: Pointer, packed: Pointer, count: int) -> None:
    """Bring the first ``count`` transposed weights, which the backward pass reads, up to date."""
    records = at(plan, _HEADER_SIZE + header_of(plan).layers * _LAYER_SIZE)
    for number in range(count):
        each = record_at(Transpose, at(records, number * _TRANSPOSE_SIZE))
        out = at(packed, each.target)
        weights = at(packed, each.source)
        transpose((out, each.target_stride, weights, each.source_stride, each.rows, each.columns))
