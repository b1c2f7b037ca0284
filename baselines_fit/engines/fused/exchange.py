"""A round of `SharedMemoryGroup.allreduce`, compiled. Other ranks may take theirs in Python."""

from ...compiling.jit import device
from ...parallel.shared_memory import HEADER_WORDS, ROUNDS, SIGNATURES, Mailbox
from .task_queue import atomic_add, atomic_load, lend_core
from .vectors import Pointer, at

_BUSY_LOOKS = 2000  # These take a few microseconds. After them a rank lends its core between looks.
_MOST_LOOKS = 4000  # After these it leaves the waiting to Python, which notices a dead rank.


@device
def _slot(mailbox: Mailbox, turn: int, rank: int) -> Pointer:
    _, ranks, length = mailbox.slots.shape
    return at(mailbox.slots, (turn % 2 * ranks + rank) * length)


@device
def post(mailbox: Mailbox, vector: Pointer, count: int) -> None:
    header = at(mailbox.words, mailbox.rank * HEADER_WORDS)
    turn = header[ROUNDS] + 1
    slot = _slot(mailbox, turn, mailbox.rank)
    for i in range(count):
        slot[i] = vector[i]
    header[SIGNATURES + turn % 2] = mailbox.signature
    atomic_add(at(header, ROUNDS), 1)


@device
def collect(mailbox: Mailbox, vector: Pointer, count: int, yield_address: int) -> bool:
    """Write the ranks' sum to the vector. Return False if a rank is late or out of step."""
    turn = mailbox.words[mailbox.rank * HEADER_WORDS + ROUNDS]
    ranks = mailbox.slots.shape[1]
    looks = 0
    for rank in range(ranks):
        header = at(mailbox.words, rank * HEADER_WORDS)
        while atomic_load(at(header, ROUNDS)) < turn:
            looks += 1
            if looks > _MOST_LOOKS:
                return False
            if looks > _BUSY_LOOKS:
                lend_core(yield_address)
        if header[SIGNATURES + turn % 2] != mailbox.signature:
            return False
    first, second = _slot(mailbox, turn, 0), _slot(mailbox, turn, 1)
    for i in range(count):
        vector[i] = first[i] + second[i]
    for rank in range(2, ranks):
        slot = _slot(mailbox, turn, rank)
        for i in range(count):
            vector[i] += slot[i]
    return True
