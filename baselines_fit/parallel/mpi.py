"""A group across machines, on mpi4py.

Sums go up a binomial tree and the result comes back down it, so every rank gets rank 0's bits.
Nothing blocks in MPI: a rank that waits also listens for notices from ranks that are gone.
"""

import atexit
import json
import sys
import time
from types import TracebackType
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import WorkerError
from .exchange import Exchange, out_of_step, timed_out, wait_until

# These are the tags of the two kinds of message.
_DATA = 1
_NOTICE = 2
_HEADER_BYTES = 8
_ROLL_CALL_SECONDS = 1.0


def _load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            f'MPI needs the mpi extra (pip install ".[mpi]" in a clone); the import said: {error}'
        ) from error
    return MPI


def _tree_neighbours(rank: int, size: int) -> tuple[int | None, list[int]]:
    """Return a rank's parent and its children in a binomial tree whose root is rank 0."""
    span = rank & -rank if rank else size  # The lowest bit that is set bounds its subtree's size.
    parent = rank - span if rank else None
    offsets = [2**power for power in range(size.bit_length())]
    children = [rank + offset for offset in offsets if offset < span and rank + offset < size]
    return parent, children


class MPIGroup(Exchange):
    """The ranks of an MPI communicator, to pass as the ``group`` of models and loggers.

    Start the program with ``mpiexec``, and construct the group on every rank. It needs the
    ``mpi`` extra. If a rank raises or ends, the others get a `WorkerError` that names it. An
    exception that a rank does not catch ends the whole job within seconds.

    Args:
        comm: An mpi4py communicator. None is the world.
        timeout: The seconds that a rank waits for the others at any one exchange.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.
    """

    def __init__(self, comm: Any = None, *, timeout: float = 3600) -> None:
        self._mpi = _load_mpi()
        self._timeout = checks.number("timeout", timeout, closed="]")
        comm = self._mpi.COMM_WORLD if comm is None else comm
        if not isinstance(comm, self._mpi.Intracomm):
            raise TypeError(f"comm must be an mpi4py communicator or None, got {comm!r}")
        # The group has a communicator of its own, so that its messages never meet the user's.
        self._comm = comm.Dup()
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()
        self._parent, self._children = _tree_neighbours(self.rank, self.size)
        self._rounds = 0
        self._notices: list[dict[str, Any]] = []
        self._sending: list[Any] = []  # Requests keep their buffers alive.
        self._roll_call: float | None = None  # This is when the rank asked who is present.
        _leave_at_exit(self._mpi, self)

    def announce_exit(self) -> None:
        self.broken = self.broken or f"rank {self.rank} has exited"
        self._announce(self.broken, exited=True)

    def all_have_exited(self) -> bool:
        # Some transports fail in MPI_Finalize on a message that nobody took.
        while self._receive(self._mpi.ANY_SOURCE, _DATA) is not None:
            pass
        self._read_notices()
        exited = sum(notice["exited"] for notice in self._notices)
        return exited == self.size - 1 and self._mpi.Request.Testall(self._sending)

    def has_timed_out(self) -> bool:
        return self._roll_call is not None

    def _exchange(self, vector: Array, adds: bool, signature: int) -> Array:
        header = np.array([signature], np.int64).view(np.uint8)
        total = vector.copy()
        for child in self._children:
            part = self._wait_for_data(child, header).view(vector.dtype)
            if adds:
                total += part
        if self._parent is not None:
            # A broadcast goes up the tree too, with no data, so that ranks out of step are found.
            upwards = total if adds else total[:0]
            self._send([self._parent], _DATA, np.append(header, upwards.view(np.uint8)))
            total = self._wait_for_data(self._parent, header).view(vector.dtype)
        if self._children:
            self._send(self._children[::-1], _DATA, np.append(header, total.view(np.uint8)))
        wait_until(lambda: self._mpi.Request.Testall(self._sending), self._check)
        self._sending.clear()
        self._rounds += 1
        self._roll_call = None
        return total

    def _wait_for_data(self, source: int, header: Array) -> Array:
        """Return the bytes that follow the header in a rank's next message."""
        message: Any = None

        def arrived() -> bool:
            nonlocal message
            message = self._receive(source, _DATA)
            return message is not None

        wait_until(arrived, self._check)
        if message[:_HEADER_BYTES].tobytes() != header.tobytes():
            raise out_of_step(self.rank, source)
        return message[_HEADER_BYTES:]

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
        """Raise WorkerError if a rank has left, or has stayed away past the time-out."""
        self._read_notices()
        # A rank that finished this round before it left has sent all that the round needs.
        current = [notice for notice in self._notices if notice["rounds"] <= self._rounds]
        for notice in current:
            if notice["message"]:
                raise WorkerError(notice["message"])
        # A rank sees only its neighbours. To learn who is missing, every rank that waits answers
        # a roll call, by a notice with no message.
        present = {notice["rank"] for notice in current if notice["rounds"] == self._rounds}
        if self._roll_call is None and (present or waited > self._timeout):
            self._roll_call = time.monotonic()
            self._announce("")
        if self._roll_call and time.monotonic() - self._roll_call > _ROLL_CALL_SECONDS:
            missing = set(range(self.size)) - present - {self.rank}
            raise timed_out(sorted(missing), self._timeout)

    def _announce(self, message: str, exited: bool = False) -> None:
        notice = {
            "rank": self.rank,
            "rounds": self._rounds,
            "message": message[:1000],
            "exited": exited,
        }
        others = [rank for rank in range(self.size) if rank != self.rank]
        self._send(others, _NOTICE, json.dumps(notice).encode())


_GRACE_SECONDS = 5.0  # After a failure, the other ranks have this long to end by themselves.
_groups: list[MPIGroup] = []


def _leave_at_exit(mpi: Any, group: MPIGroup) -> None:
    """End a rank's groups together when it exits, so that no job hangs.

    MPI_Finalize waits for all ranks. So a rank that ends must first release those that wait for it
    in a group, and one that has failed must abort the job, since the others may wait anywhere.
    One handler serves all groups. With one for each group, each would wait for the next.
    """
    if not _groups:
        _abandon_on_uncaught(mpi)
        atexit.register(_leave, mpi)
    _groups.append(group)


def _abandon_on_uncaught(mpi: Any) -> None:
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous_hook(kind, error, trace)
        if not mpi.Is_finalized():
            for group in _groups:
                group.abandon(error)

    sys.excepthook = hook


def _leave(mpi: Any) -> None:
    if mpi.Is_finalized():
        return
    for group in _groups:
        group.announce_exit()
    # Python keeps an uncaught exception here, even if the program has replaced our hook.
    raised = hasattr(sys, "last_value")
    failed = raised or any(group.has_timed_out() for group in _groups)
    # Nothing is known of the ranks that share no group with this one.
    knows_all = max(group.size for group in _groups) == mpi.COMM_WORLD.Get_size()
    # Under `python -m mpi4py`, mpi4py aborts after this handler if the exit status is not 0.
    may_give_up = failed or "mpi4py.run" in sys.modules

    def all_have_exited() -> bool:
        exited = [group.all_have_exited() for group in _groups]  # Each must take messages.
        return all(exited) and (knows_all or not failed)

    def check(waited: float) -> None:
        if may_give_up and waited > _GRACE_SECONDS:
            raise TimeoutError

    try:
        wait_until(all_have_exited, check)
    except TimeoutError:
        if failed:
            sys.stdout.flush()
            sys.stderr.flush()
            mpi.COMM_WORLD.Abort(1)
