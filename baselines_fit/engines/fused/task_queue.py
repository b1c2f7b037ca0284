"""A queue in which one thread offers small tasks, and any thread of its pool claims them.

The leader claims tasks too, and waits only for those that another has begun. So a helper that gets
no core costs little.
"""

import ctypes
import os

from ...checks import Array
from ...compiling.jit import device
from . import atomics
from .vectors import Pointer, at, call_routine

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
    atomics.add(at(queue, _OFFERED), tasks)


@device
def claim(queue: Pointer) -> int:
    """Return the number of a task within the present offer, or `NO_TASK`."""
    ticket = atomics.load(at(queue, _CLAIMED))
    is_open = ticket < atomics.load(at(queue, _OFFERED))
    if is_open and atomics.advance_from(at(queue, _CLAIMED), ticket):
        return ticket - queue[_FIRST]
    return NO_TASK


@device
def finish(queue: Pointer) -> None:
    atomics.add(at(queue, _FINISHED), 1)


@device
def is_finished(queue: Pointer) -> bool:
    return atomics.load(at(queue, _FINISHED)) == queue[_OFFERED]


@device
def is_dismissed(queue: Pointer) -> bool:
    return atomics.load(at(queue, _DISMISSED)) != 0


@device
def lend_core(yield_address: int) -> None:
    call_routine(yield_address, ())
