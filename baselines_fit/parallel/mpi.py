"""A group across machines, on mpi4py.

Sums go up a binomial tree and the result comes back down it, so every rank gets rank 0's bits.
Nothing blocks in MPI: a rank that waits also listens for notices from ranks that are gone.
"""

import atexit
import json
import sys
import time
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import WorkerError
from .exchange import Exchange
from .waiting import out_of_step, timed_out, wait_until

_DATA, _NOTICE = 1, 2
_HEADER_BYTES = 8
_ROLL_CALL_SECONDS = 1.0


def load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            f'MPI needs the mpi extra (pip install ".[mpi]" in a clone); the import said: {error}'
        ) from error
    return MPI


class MPIGroup(Exchange):
    """The ranks of an MPI communicator, by default the world. Every rank must construct it."""

    def __init__(self, comm: Any = None, *, timeout: float = 3600) -> None:
        self._mpi = load_mpi()
        self._timeout = checks.number("timeout", timeout, closed="]")
        comm = self._mpi.COMM_WORLD if comm is None else comm
        if not isinstance(comm, self._mpi.Intracomm):
            raise TypeError(f"comm must be an mpi4py communicator or None, got {comm!r}")
        # A communicator of its own, so that these messages never meet the user's.
        self._comm = comm.Dup()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        span = self.rank & -self.rank or 2 * self.size
        self._parent = self.rank - span if self.rank else None
        steps = (2**power for power in range(self.size.bit_length()))
        self._children = [self.rank + s for s in steps if s < span and self.rank + s < self.size]
        self._rounds = 0
        self._notices: list[dict[str, Any]] = []
        self._sending: list[Any] = []  # Requests keep their buffers alive.
        self._roll_call: float | None = None  # When this rank called out.
        self._watch_exit()

    def _watch_exit(self) -> None:
        """MPI_Finalize waits for all ranks, so one that ends must first release the others."""
        previous = sys.excepthook

        def hook(kind: Any, error: BaseException, traceback: Any) -> None:
            self.abandon(error)
            previous(kind, error, traceback)

        sys.excepthook = hook
        atexit.register(self._leave)

    def _leave(self) -> None:
        if self._mpi.Is_finalized():
            return
        self.abandon(WorkerError(f"rank {self.rank} has exited"))
        gone: set[int] = set()

        def all_gone() -> bool:
            # Some transports fail in MPI_Finalize on a message that nobody took.
            while self._receive(self._mpi.ANY_SOURCE, _DATA) is not None:
                pass
            self._read_notices()
            gone.update(notice["rank"] for notice in self._notices if notice["message"])
            return len(gone) == self.size - 1

        def check(waited: float) -> None:
            if self._roll_call is not None and waited > 5 * _ROLL_CALL_SECONDS:
                self._comm.Abort(1)  # A rank is stuck, and MPI_Finalize would wait for it.

        wait_until(all_gone, check)
        self._mpi.Request.Waitall(self._sending)

    def _exchange(self, vector: Array, adds: bool, signature: int) -> Array:
        # A broadcast goes up the tree too, with no data, so that ranks out of step are found.
        header, total = np.array([signature], np.int64).view(np.uint8), vector.copy()

        def receive(source: int) -> Array:
            found: list[Array] = []

            def arrived() -> bool:
                message = self._receive(source, _DATA)
                found.extend([] if message is None else [message])
                return bool(found)

            wait_until(arrived, self._check)
            if found[0][:_HEADER_BYTES].tobytes() != header.tobytes():
                raise out_of_step(self.rank, source)
            return found[0][_HEADER_BYTES:].view(vector.dtype)

        for child in self._children:
            part = receive(child)
            if adds:
                total += part
        if self._parent is not None:
            self._send(
                [self._parent],
                _DATA,
                np.append(header, (total if adds else total[:0]).view(np.uint8)),
            )
            total = receive(self._parent)
        if self._children:
            self._send(self._children[::-1], _DATA, np.append(header, total.view(np.uint8)))
        wait_until(lambda: self._mpi.Request.Testall(self._sending), self._check)
        self._sending.clear()
        self._rounds += 1
        self._roll_call = None
        return total

    def _send(self, ranks: list[int], tag: int, data: Any) -> None:
        self._sending += [self._comm.Isend([data, self._mpi.BYTE], rank, tag) for rank in ranks]

    def _receive(self, source: int, tag: int) -> Array | None:
        status = self._mpi.Status()
        message = self._comm.Improbe(source, tag, status)
        if message is None:
            return None
        data = np.empty(status.Get_count(self._mpi.BYTE), np.uint8)
        message.Recv([data, self._mpi.BYTE])
        return data

    def _read_notices(self) -> None:
        while (data := self._receive(self._mpi.ANY_SOURCE, _NOTICE)) is not None:
            self._notices.append(json.loads(data.tobytes()))

    def _check(self, waited: float) -> None:
        self._read_notices()
        # A rank that finished this round before it left has sent all that the round needs.
        current = [notice for notice in self._notices if notice["rounds"] <= self._rounds]
        for notice in current:
            if notice["message"]:
                raise WorkerError(notice["message"])
        # A rank sees only its neighbours. To learn who is missing, all who wait call out.
        present = {notice["rank"] for notice in current if notice["rounds"] == self._rounds}
        if self._roll_call is None and (present or waited > self._timeout):
            self._roll_call = time.monotonic()
            self._announce("")
        if self._roll_call and time.monotonic() - self._roll_call > _ROLL_CALL_SECONDS:
            raise timed_out(sorted(set(range(self.size)) - present - {self.rank}), self._timeout)

    def _announce(self, message: str) -> None:
        notice = {"rank": self.rank, "rounds": self._rounds, "message": message[:1000]}
        others = [rank for rank in range(self.size) if rank != self.rank]
        self._send(others, _NOTICE, json.dumps(notice).encode())

    def __reduce__(self) -> Any:
        raise TypeError("a group belongs to its process, and cannot be pickled")
