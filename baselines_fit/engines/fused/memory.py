"""How compiled code finds a network's plan, its parameters and its activations."""

from typing import NamedTuple

from ...checks import Array
from ...compiling.jit import device, kernel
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


@kernel
def pack_parameters(plan: Array, runs: Array, flat: Array, packed: Array, transposes: int) -> None:
    """Pack flat parameters, or any prefix of them, and make so many transposes."""
    for run in range(len(runs) - 1):
        count = min(runs[run + 1, 0], len(flat)) - runs[run, 0]
        copy_values(at(packed, runs[run, 1]), at(flat, runs[run, 0]), count)
    transpose_weights(at(plan, 0), at(packed, 0), transposes)


@kernel
def unpack_parameters(runs: Array, packed: Array, flat: Array) -> None:
    for run in range(len(runs) - 1):
        count = min(runs[run + 1, 0], len(flat)) - runs[run, 0]
        copy_values(at(flat, runs[run, 0]), at(packed, runs[run, 1]), count)


@device
def copy_values(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i]
