"""Starts a function in several processes that form a group, and sees them all to their end."""

import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from .. import checks, limits
from ..errors import WorkerError, WorkerTracebackError, is_from_users_code
from .exchange import failure_message
from .shared_memory import Rendezvous, SharedMemoryGroup


@dataclass(frozen=True)
class Portable:
    """A value that is pickled as usual where it can be, and otherwise with its code.

    The usual way comes first, because it keeps a class the same class in both processes.
    """

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            data = bytes(ForkingPickler.dumps(self.value))
        except (pickle.PicklingError, AttributeError):
            import cloudpickle

            data = cloudpickle.dumps(self.value)
        return _unpickled, (data,)


def _unpickled(data: bytes) -> Portable:
    return Portable(pickle.loads(data))


_GRACE_SECONDS = 3.0  # After a failure, the other ranks have this long to end by themselves.
_PARENT = 2**20  # The parent locks this byte of the rendezvous for as long as it lives.


class _Failure(NamedTuple):
    """What the parent knows of a worker that gave no result."""

    message: str
    error: BaseException | None = None
    traceback: str = ""
    is_users: bool = False

    def cause(self) -> BaseException | None:
        trace = (
            WorkerTracebackError("\n" + self.traceback, self.is_users) if self.traceback else None
        )
        if self.error is None:
            return trace
        self.error.__cause__ = trace
        return self.error


class _Warning(NamedTuple):
    """A worker's warning, which the parent shows in its own way."""

    text: str
    category: Portable
    file: str
    line: int


def run_workers(
    function: Callable[..., Any],
    workers: int,
    *args: Any,
    start_method: str | None = None,
    timeout: float = 3600,
) -> list[Any]:
    """Call ``function(group, *args)`` in one new process per rank, and wait for them all.

    Args:
        function: Gets the group, which has ``rank``, ``size``, ``allreduce`` and ``broadcast``.
            Models that are built with that group fit all ranks' rows. It may be a lambda.
        workers: The number of processes, which may exceed the number of cores.
        *args: Further arguments of the function, the same for every rank.
        start_method: "fork", "spawn" or "forkserver". None is multiprocessing's default.
        timeout: The seconds that a rank waits for the others at any one exchange.

    Returns:
        The function's results, in rank order. They must be picklable.

    Raises:
        WorkerError: A worker raised or died, and the rest were stopped. The message names the
            rank, and the cause is the worker's exception.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    checks.choice("start_method", start_method, (None, *multiprocessing.get_all_start_methods()))
    context: Any = multiprocessing.get_context(start_method)
    rendezvous = Rendezvous(limits.integer_up_to(limits.WORKERS)("workers", workers), timeout)
    rendezvous.segment.claim(_PARENT)
    forks = context.get_start_method() == "fork"
    processes = []
    pipes = []
    try:
        for rank in range(rendezvous.size):
            receiver, sender = context.Pipe(duplex=False)
            pipes.append(receiver)
            with sender:
                process = context.Process(
                    target=_work, args=(rendezvous, rank, sender, Portable(function), args, forks)
                )
                process.start()
            processes.append(process)
        results = _collect(rendezvous, processes, pipes)
        _join(processes)
        return results
    finally:
        _stop(processes)
        for pipe in pipes:
            pipe.close()


def _work(
    rendezvous: Rendezvous, rank: int, pipe: Any, function: Portable, args: Any, is_forked: bool
) -> None:
    # Ctrl-C reaches all processes of a terminal; the parent answers it for them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=(rendezvous,), daemon=True).start()
    group = SharedMemoryGroup(rendezvous, rank)

    def pass_on(text: object, category: type, file: str, line: int, *_: object) -> None:
        pipe.send_bytes(pickle.dumps(_Warning(str(text), Portable(category), file, line)))

    if not is_forked:  # Only a fork inherits the parent's way of showing warnings.
        warnings.showwarning = pass_on  # type: ignore[assignment]
    try:
        outcome = pickle.dumps(function.value(group, *args))
        rendezvous.post(rank, f"rank {rank} has returned, and takes part in no more exchanges")
    except BaseException as error:
        group.abandon(error)
        copy = None
        with suppress(Exception):  # Not every exception survives a pickle.
            copy = pickle.loads(pickle.dumps(error))
        trace = traceback.format_exc(), is_from_users_code(error)
        outcome = pickle.dumps(_Failure(failure_message(rank, error), copy, *trace))
    pipe.send_bytes(outcome)


def _end_with_parent(rendezvous: Rendezvous) -> None:
    while rendezvous.segment.claimed_elsewhere(_PARENT):
        time.sleep(0.1)
    os._exit(1)


def _outcome(rank: int, process: Any, pipe: Any) -> Any:
    """Return a worker's next `_Warning`, or at its end its result or a `_Failure`."""
    data = None
    with suppress(EOFError, OSError):
        if pipe.poll():
            data = pipe.recv_bytes()
    if data is not None:
        return pickle.loads(data)
    process.join(1)
    code = process.exitcode or 0
    if code < 0:
        return _Failure(f"rank {rank} was killed by signal {-code}")
    return _Failure(f"rank {rank} exited with status {code}")


def _collect(rendezvous: Rendezvous, processes: list[Any], pipes: list[Any]) -> list[Any]:
    """Wait for every rank's result. After a failure, wait only a short while, and raise."""
    results = {}
    failures: list[_Failure] = []
    pending = set(range(len(processes)))
    deadline = math.inf
    while pending and time.monotonic() <= deadline:
        # A worker's own children may hold its pipe open, so its end is polled as well.
        wait([pipes[rank] for rank in pending], 0.2)
        ready = [rank for rank in pending if pipes[rank].poll() or not processes[rank].is_alive()]
        for rank in sorted(ready):
            outcome = _outcome(rank, processes[rank], pipes[rank])
            if isinstance(outcome, _Warning):
                text, category, file, line = outcome
                warnings.showwarning(text, category.value, file, line)
                continue
            pending.remove(rank)
            if isinstance(outcome, _Failure):
                rendezvous.post(rank, outcome.message)
                failures.append(outcome)
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            else:
                results[rank] = outcome
    if failures:
        # The other ranks only repeat the error of the one that failed, or were waiting for it.
        first = min(failures, key=lambda f: (isinstance(f.error, WorkerError), not f.is_users))
        raise WorkerError(first.message) from first.cause()
    return [results[rank] for rank in range(len(processes))]


def _join(processes: list[Any]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))


def _stop(processes: list[Any]) -> None:
    try:
        for process in processes:
            process.terminate()
        _join(processes)
    finally:
        for process in processes:
            process.kill()
            process.join()
            process.close()
