"""Starts a function in several processes that form a group, and sees them all to their end."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from .. import checks
from ..errors import WorkerError
from .portable import Portable
from .shared_memory import Rendezvous, SharedMemoryGroup
from .waiting import parting_words

_GRACE_SECONDS = 3.0  # After a failure, for the other ranks to notice it and end by themselves.
_PARENT = 2**20  # The byte of the rendezvous that the parent holds while it lives.


class _WorkerTracebackError(Exception):
    """Carries a worker's traceback, as the cause of its error."""


def run_workers(
    function: Callable[..., Any],
    workers: int,
    *args: Any,
    start_method: str | None = None,
    timeout: float = 3600,
) -> list[Any]:
    """``[function(group, *args), ...]``, from one new process per rank.

    If a worker raises or dies, the rest are stopped and WorkerError names it. ``timeout`` is how
    long a rank waits for the others at any one exchange.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    checks.choice("start_method", start_method, (None, *multiprocessing.get_all_start_methods()))
    context: Any = multiprocessing.get_context(start_method)
    rendezvous = Rendezvous(checks.integer("workers", workers), timeout)
    rendezvous.segment.claim(_PARENT)
    processes, pipes = [], []
    try:
        for rank in range(rendezvous.size):
            receiver, sender = context.Pipe(duplex=False)
            pipes.append(receiver)
            with sender:
                process = context.Process(
                    target=_work, args=(rendezvous, rank, sender, Portable(function), args)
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


def _work(rendezvous: Rendezvous, rank: int, pipe: Any, function: Portable, args: Any) -> None:
    # Ctrl-C reaches all processes of a terminal; the parent answers it for them.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=(rendezvous,), daemon=True).start()
    group = SharedMemoryGroup(rendezvous, rank)
    try:
        outcome = pickle.dumps((True, function.value(group, *args)))
        rendezvous.post(rank, f"rank {rank} has returned, and takes part in no more exchanges")
    except BaseException as error:
        group.abandon(error)
        own = None
        with suppress(Exception):  # Not every exception survives a pickle.
            own = pickle.loads(pickle.dumps(error))
        outcome = pickle.dumps((False, (parting_words(rank, error), own, traceback.format_exc())))
    pipe.send_bytes(outcome)


def _end_with_parent(rendezvous: Rendezvous) -> None:
    while rendezvous.segment.claimed_elsewhere(_PARENT):
        time.sleep(0.1)
    os._exit(1)


def _outcomes(processes: list[Any], pipes: list[Any], deadline: list[float]) -> Iterator[Any]:
    """Each rank's (rank, succeeded, value) as it ends, until a deadline that the caller may add."""
    pending = set(range(len(processes)))
    while pending and not (deadline and time.monotonic() > deadline[0]):
        # A worker's own children may hold its pipe open, so its end is polled as well.
        wait([pipes[rank] for rank in pending], 0.2)
        for rank in [r for r in sorted(pending) if pipes[r].poll() or not processes[r].is_alive()]:
            pending.remove(rank)
            data = None
            with suppress(EOFError, OSError):
                data = pipes[rank].recv_bytes() if pipes[rank].poll() else None
            if data is not None:
                yield rank, *pickle.loads(data)
                continue
            processes[rank].join(1)
            code = processes[rank].exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            yield rank, False, (f"rank {rank} {how}", None, "")


def _collect(rendezvous: Rendezvous, processes: list[Any], pipes: list[Any]) -> list[Any]:
    results, failures, deadline = {}, [], list[float]()
    for rank, succeeded, value in _outcomes(processes, pipes, deadline):
        if succeeded:
            results[rank] = value
        else:
            rendezvous.post(rank, value[0])
            failures.append(value)
            deadline.append(time.monotonic() + _GRACE_SECONDS)
    if not failures:
        return [results[rank] for rank in range(len(processes))]
    # The first cause, not a report of it from a rank that was waiting.
    message, error, trace = min(failures, key=lambda failure: isinstance(failure[1], WorkerError))
    cause = _WorkerTracebackError("\n" + trace) if trace else None
    if error is not None:
        error.__cause__, cause = cause, error
    raise WorkerError(message) from cause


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
