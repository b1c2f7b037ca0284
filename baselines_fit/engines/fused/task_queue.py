"""A queue in which one thread offers small tasks, and any thread of its pool claims them.

The leader claims tasks too, and waits only for those that another has begun. So a helper that gets
no core costs little.
"""

import ctypes
import os
from typing import Any

from numba import types
from numba.extending import intrinsic

from ...checks import Array
from ...compiling.jit import device
from .vectors import INT64, Pointer, at, call_routine

# The first three count tasks. The others give the present offer's subject and its first task.
_CLAIMED, _OFFERED, _FINISHED, SUBJECT, _FIRST, _DISMISSED = range(6)
QUEUE_WORDS = _DISMISSED + 1
NO_TASK = -1

# A waiting thread calls this C function, to lend its core. Without it there is no pool.
YIELD_ADDRESS = 0
if hasattr(os, "sched_yield"):
    YIELD_ADDRESS = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


def dismiss(queue: Array) -> None:
    queue[_DISMISSED] = 1


@device
def offer(queue: Pointer, subject: int, tasks: int) -> None:
    """All earlier tasks must have been finished."""
    queue[SUBJECT] = subject
    queue[_FIRST] = queue[_OFFERED]
    atomic_add(at(queue, _OFFERED), tasks)


@device
def claim(queue: Pointer) -> int:
    """Return the number of a task within the present offer, or `NO_TASK`."""
    ticket = atomic_load(at(queue, _CLAIMED))
    is_open = ticket < atomic_load(at(queue, _OFFERED))
    if is_open and _advance_from(at(queue, _CLAIMED), ticket):
        return ticket - queue[_FIRST]
    return NO_TASK


@device
def finish(queue: Pointer) -> None:
    atomic_add(at(queue, _FINISHED), 1)


@device
def is_finished(queue: Pointer) -> bool:
    return atomic_load(at(queue, _FINISHED)) == queue[_OFFERED]


@device
def is_dismissed(queue: Pointer) -> bool:
    return atomic_load(at(queue, _DISMISSED)) != 0


@device
def lend_core(yield_address: int) -> None:
    call_routine(yield_address, ())


@intrinsic
def atomic_load(typing_context: Any, pointer: Any) -> Any:
    """Read an int64 that threads or processes share. All see such operations in one order."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "seq_cst", 8)

    return types.int64(pointer), generate


@intrinsic
def atomic_add(typing_context: Any, pointer: Any, amount: Any) -> Any:
    """Add to the word. What was written before this is visible to whoever sees the sum."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], values[1], "seq_cst")

    return types.int64(pointer, types.int64), generate


@intrinsic
def _advance_from(typing_context: Any, pointer: Any, expected: Any) -> Any:
    """Add 1 to the word if it still has this value, and say whether it had."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        following = builder.add(values[1], INT64(1))
        return builder.extract_value(builder.cmpxchg(*values, following, "seq_cst", "seq_cst"), 1)

    return types.boolean(pointer, types.int64), generate
