"""A queue of addresses that the next tile will read.

The products work through it a few at a time. Asked for all at once, they would fill the core's
miss buffers and stall it for as long as the loads themselves.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...compiling.jit import device
from .allocator import LINE_BYTES
from .plan import TILE
from .vectors import INT32, INT64, Pointer, Value

# A queue holds the position of its next address, the position past its last, and the addresses.
_NEXT, _END, _FIRST = range(3)
_AT_A_TIME = 6
_LINES_PER_RUN = np.int64(8)  # Past these, the CPU's own prefetcher has caught on.
_LINES_PER_TILE = 2 * TILE * _LINES_PER_RUN  # A row has a run of inputs and one of targets.
QUEUE_SIZE = _FIRST + _LINES_PER_TILE + _AT_A_TIME

# These are the options of llvm.prefetch.
_FOR_READING = INT32(0)
_INTO_L2 = INT32(2)
_DATA_CACHE = INT32(1)


@intrinsic
def _address(typing_context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], INT64)

    return types.int64(pointer), generate


@device
def clear(queue: Pointer) -> None:
    queue[_NEXT] = _FIRST
    queue[_END] = _FIRST


@device
def enqueue(queue: Pointer, start: Pointer, stop: Pointer) -> None:
    """Add the first cache lines of one of a tile's rows."""
    _enqueue(queue, start, stop, _LINES_PER_RUN)


@device
def enqueue_all(queue: Pointer, start: Pointer, stop: Pointer) -> None:
    """Add the cache lines of a tile whose rows lie end to end. They need not all exist."""
    _enqueue(queue, start, stop, _LINES_PER_TILE)


@device
def _enqueue(queue: Pointer, start: Pointer, stop: Pointer, most_lines: int) -> None:
    first_line = _address(start) & -LINE_BYTES
    limit = min(_address(stop), first_line + most_lines * LINE_BYTES)
    end = queue[_END]
    for line in range(first_line, limit, LINE_BYTES):
        queue[end] = line
        end += 1
    queue[_END] = end


def emit_prefetches(builder: Any, queue: Value) -> None:
    """Emit the prefetching of the next few addresses. A stale one past the end does no harm."""
    cursor = builder.gep(queue, [INT64(_NEXT)])
    position = builder.load(cursor)
    end = builder.load(builder.gep(queue, [INT64(_END)]))
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    with builder.if_then(builder.icmp_signed("<", position, end)):
        for i in range(_AT_A_TIME):
            address = builder.load(builder.gep(queue, [builder.add(position, INT64(i))]))
            pointer = builder.inttoptr(address, cgutils.voidptr_t)
            builder.call(prefetch, [pointer, _FOR_READING, _INTO_L2, _DATA_CACHE])
        builder.store(builder.add(position, INT64(_AT_A_TIME)), cursor)
