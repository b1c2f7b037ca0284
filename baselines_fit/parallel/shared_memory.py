"""A group on one machine: each rank writes its own slot, waits, and adds the slots in rank order.

The barrier is a counter per rank, so nobody holds a lock that the others need. Rounds alternate
between two sets of slots; a rank can be at most one round ahead, so one barrier a round is enough.
"""

import os
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import WorkerError
from .exchange import Exchange
from .segment import Segment, fence
from .waiting import out_of_step, timed_out, wait_until

SLOT_BYTES = 2**20  # A longer array takes several rounds. Pages that are never used cost nothing.
# Each rank's header, in int64 words; the rest of it is a message.
_HEADER_WORDS = 128
_ROUNDS, _SIGNATURES, _PID, _MESSAGE_LENGTH, _MESSAGE = 0, 1, 3, 4, 5


class Rendezvous:
    """The memory of a group, made before its processes start."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size, self.timeout = size, checks.number("timeout", timeout, closed="]")
        self.segment = Segment.create(size * (8 * _HEADER_WORDS + 2 * SLOT_BYTES))

    def _header(self, rank: int) -> Array:
        return self.segment.array(8 * _HEADER_WORDS * rank, (_HEADER_WORDS,), np.int64)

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
        header = self._header(rank)
        dead = header[_PID] not in (0, os.getpid()) and not self.segment.claimed_elsewhere(rank)
        if header[_MESSAGE_LENGTH]:
            return header[_MESSAGE:].tobytes()[: header[_MESSAGE_LENGTH]].decode(errors="replace")
        return f"rank {rank} (process {header[_PID]}) has died or exited" if dead else None


class SharedMemoryGroup(Exchange):
    def __init__(self, rendezvous: Rendezvous, rank: int) -> None:
        self.rank, self.size, self._rendezvous = rank, rendezvous.size, rendezvous
        self._words = rendezvous.segment.words(self.size * _HEADER_WORDS)
        self._own = rank * _HEADER_WORDS
        self._others = [other * _HEADER_WORDS for other in range(self.size) if other != rank]
        self._slots: dict[Any, Array] = {}
        if not rendezvous.segment.claim(rank):
            raise ValueError(f"rank {rank} is taken by process {self._words[self._own + _PID]}")
        self._words[self._own + _PID] = os.getpid()

    def _exchange(self, vector: Array, adds: bool, signature: int) -> Array:
        if vector.dtype not in self._slots:
            shape = (2, self.size, SLOT_BYTES // vector.itemsize)
            offset = 8 * _HEADER_WORDS * self.size
            self._slots[vector.dtype] = self._rendezvous.segment.array(offset, shape, vector.dtype)
        both, result = self._slots[vector.dtype], np.empty_like(vector)
        for start in range(0, len(vector) or 1, both.shape[2]):
            part, out = vector[start : start + both.shape[2]], result[start : start + both.shape[2]]
            turn = self._words[self._own + _ROUNDS] + 1
            slots = both[turn % 2, :, : len(part)]
            if adds or self.rank == 0:
                slots[self.rank] = part
            self._barrier(turn, signature)
            out[:] = slots[0]
            for rank in range(1, self.size if adds else 0):
                out += slots[rank]
        return result

    def _barrier(self, turn: int, signature: int) -> None:
        words, signed = self._words, _SIGNATURES + turn % 2
        words[self._own + signed] = signature
        fence()
        words[self._own + _ROUNDS] = turn
        for other in self._others:
            if words[other + _ROUNDS] < turn:
                wait_until(
                    lambda other=other: words[other + _ROUNDS] >= turn,  # type: ignore[misc]
                    lambda waited: self._check(turn, waited),
                )
        fence()
        for other in self._others:
            if words[other + signed] != signature:
                raise out_of_step(self.rank, other // _HEADER_WORDS)

    def _check(self, turn: int, waited: float) -> None:
        def is_late(rank: int) -> bool:
            return bool(self._words[rank * _HEADER_WORDS + _ROUNDS] < turn)

        late = list(filter(is_late, range(self.size)))
        for rank in late:
            # Asked again, since the rank may have arrived and then finished meanwhile.
            if (message := self._rendezvous.why_gone(rank)) and is_late(rank):
                raise WorkerError(message)
        if late and waited > self._rendezvous.timeout:
            raise timed_out(late, self._rendezvous.timeout)

    def _announce(self, message: str) -> None:
        self._rendezvous.post(self.rank, message)

    def __reduce__(self) -> Any:
        raise TypeError("a group belongs to its process, and cannot be pickled")
