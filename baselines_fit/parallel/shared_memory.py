"""A group on one machine: each rank writes its own slot, waits, and adds the slots in rank order.

The barrier is a counter per rank, so nobody holds a lock that the others need. Rounds alternate
between two sets of slots; a rank can be at most one round ahead, so one barrier a round is enough.
"""

import os
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import WorkerError
from .exchange import Exchange, out_of_step, signature_of, timed_out, wait_until
from .segment import Segment, fence

SLOT_BYTES = 2**20  # A longer array takes several rounds. Pages that are never used cost nothing.

# Each rank has a header of int64 words. These are its length, and where its fields begin.
HEADER_WORDS = 128
ROUNDS = 0
SIGNATURES = 1  # There is one for even rounds and one for odd rounds.
_PID = 3
_MESSAGE_LENGTH = 4
_MESSAGE = 5  # The message may fill the rest of the header.


class Mailbox(NamedTuple):
    """What compiled code needs to add up one kind of vector, in rounds like `allreduce`'s."""

    words: Array  # These are all ranks' headers.
    slots: Array  # Its axes are the round's parity, the rank and the vector's.
    rank: int
    signature: int


class Rendezvous:
    """The memory of a group, made before its processes start."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self.timeout = checks.number("timeout", timeout, closed="]")
        self.segment = Segment.create(size * (8 * HEADER_WORDS + 2 * SLOT_BYTES))

    def _header(self, rank: int) -> Array:
        return self.segment.array(8 * HEADER_WORDS * rank, (HEADER_WORDS,), np.int64)

    def post(self, rank: int, message: str) -> None:
        """Say why a rank will not come again, unless that has been said."""
        header = self._header(rank)
        if not header[_MESSAGE_LENGTH]:
            room = header[_MESSAGE:].view(np.uint8)
            data = np.frombuffer(message.encode(errors="replace")[: len(room)], np.uint8)
            room[: len(data)] = data
            fence()
            header[_MESSAGE_LENGTH] = len(data)

    def why_gone(self, rank: int) -> str | None:
        """Return why a rank will not come again, or None if it still may."""
        header = self._header(rank)
        dead = header[_PID] not in (0, os.getpid()) and not self.segment.claimed_elsewhere(rank)
        if header[_MESSAGE_LENGTH]:
            return header[_MESSAGE:].tobytes()[: header[_MESSAGE_LENGTH]].decode(errors="replace")
        return f"rank {rank} (process {header[_PID]}) has died or exited" if dead else None


class SharedMemoryGroup(Exchange):
    """One rank's view of a group whose processes share a `Rendezvous`."""

    def __init__(self, rendezvous: Rendezvous, rank: int) -> None:
        self.rank = rank
        self.size = rendezvous.size
        self._rendezvous = rendezvous
        self._words = rendezvous.segment.words(self.size * HEADER_WORDS)
        # These say where this rank's header, and each of the others, begins among the words.
        self._own = rank * HEADER_WORDS
        self._others = [other * HEADER_WORDS for other in range(self.size) if other != rank]
        self._slots: dict[Any, Array] = {}
        if not rendezvous.segment.claim(rank):
            raise ValueError(f"rank {rank} is taken by process {self._words[self._own + _PID]}")
        self._words[self._own + _PID] = os.getpid()

    def mailbox(self, vector: Array) -> Mailbox | None:
        """Return the way to add up vectors like this one in compiled code, if one round does it."""
        if self.broken is not None or self.size == 1 or vector.nbytes > SLOT_BYTES:
            return None
        words = self._rendezvous.segment.array(0, (self.size * HEADER_WORDS,), np.int64)
        signature = signature_of(True, vector.shape, vector.dtype)
        return Mailbox(words, self._slots_for(vector.dtype), self.rank, signature)

    def wait_for_others(self) -> None:
        """Wait for the ranks to reach the round that compiled code has posted."""
        try:
            self._wait(self._words[self._own + ROUNDS])
        except BaseException as error:
            self.abandon(error)
            raise

    def _slots_for(self, dtype: np.dtype) -> Array:
        if dtype not in self._slots:
            shape = (2, self.size, SLOT_BYTES // dtype.itemsize)
            offset = 8 * HEADER_WORDS * self.size
            self._slots[dtype] = self._rendezvous.segment.array(offset, shape, dtype)
        return self._slots[dtype]

    def _exchange(self, vector: Array, adds: bool, signature: int) -> Array:
        slot_sets = self._slots_for(vector.dtype)
        slot_length = slot_sets.shape[2]
        result = np.empty_like(vector)
        # An empty vector takes a round too, so that ranks out of step are found.
        for start in range(0, max(len(vector), 1), slot_length):
            part = vector[start : start + slot_length]
            out = result[start : start + slot_length]
            turn = self._words[self._own + ROUNDS] + 1
            slots = slot_sets[turn % 2, :, : len(part)]
            if adds or self.rank == 0:
                slots[self.rank] = part
            self._words[self._own + SIGNATURES + turn % 2] = signature
            fence()  # The slot and the signature must be visible before the counter is.
            self._words[self._own + ROUNDS] = turn
            self._wait(turn)
            if adds and self.size > 1:
                np.add(slots[0], slots[1], out)
                for rank in range(2, self.size):
                    out += slots[rank]
            else:
                out[:] = slots[0]
        return result

    def _wait(self, turn: int) -> None:
        """Wait until every rank has written its slot for this round, in the same call as ours."""
        words = self._words
        signature_word = SIGNATURES + turn % 2
        for other in self._others:
            if words[other + ROUNDS] < turn:
                wait_until(
                    lambda other=other: words[other + ROUNDS] >= turn,  # type: ignore[misc]
                    lambda waited: self._check(turn, waited),
                )
        fence()  # The others' signatures and slots must be read after their counters.
        for other in self._others:
            if words[other + signature_word] != words[self._own + signature_word]:
                raise out_of_step(self.rank, other // HEADER_WORDS)

    def _check(self, turn: int, waited: float) -> None:
        """Raise WorkerError if an awaited rank is gone, or has stayed away past the time-out."""

        def is_late(rank: int) -> bool:
            return bool(self._words[rank * HEADER_WORDS + ROUNDS] < turn)

        late = list(filter(is_late, range(self.size)))
        for rank in late:
            message = self._rendezvous.why_gone(rank)
            # Look at its counter again, since it may have arrived and then finished meanwhile.
            if message and is_late(rank):
                raise WorkerError(message)
        if late and waited > self._rendezvous.timeout:
            raise timed_out(late, self._rendezvous.timeout)

    def _announce(self, message: str) -> None:
        self._rendezvous.post(self.rank, message)
