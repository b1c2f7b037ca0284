"""A board on which one thread offers small tasks, and any thread of its team claims them.

The leader claims tasks too, and waits only for those that another has begun. So a helper that gets
no core costs little.
"""

import ctypes
import os

from ...checks import Array
from ...jit import device
from . import atomics
from .vectors import Pointer, at, call_routine

# The first three count tasks. The others give the present offer's subject and its first task.
_CLAIMED, _OFFERED, _FINISHED, SUBJECT, _FIRST, _DISMISSED = range(6)
BOARD_WORDS = _DISMISSED + 1
NO_TASK = -1

# A waiting thread calls this C function, to lend its core. Without it there is no team.
YIELD_ADDRESS = 0
if hasattr(os, "sched_yield"):
    YIELD_ADDRESS = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


def dismiss(board: Array) -> None:
    board[_DISMISSED] = 1


@device
def offer(board: Pointer, subject: int, tasks: int) -> None:
    """All earlier tasks must have been finished."""
    board[SUBJECT] = subject
    board[_FIRST] = board[_OFFERED]
    atomics.add(at(board, _OFFERED), tasks)


@device
def claim(board: Pointer) -> int:
    """Return the number of a task within the present offer, or `NO_TASK`."""
    ticket = atomics.load(at(board, _CLAIMED))
    is_open = ticket < atomics.load(at(board, _OFFERED))
    if is_open and atomics.advance_from(at(board, _CLAIMED), ticket):
        return ticket - board[_FIRST]
    return NO_TASK


@device
def finish(board: Pointer) -> None:
    atomics.add(at(board, _FINISHED), 1)


@device
def is_finished(board: Pointer) -> bool:
    return atomics.load(at(board, _FINISHED)) == board[_OFFERED]


@device
def is_dismissed(board: Pointer) -> bool:
    return atomics.load(at(board, _DISMISSED)) != 0


@device
def lend_core(yield_address: int) -> None:
    call_routine(yield_address, ())
