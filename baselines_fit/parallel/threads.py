"""The threads on which the fused engine works."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from .. import cgroups

Result = TypeVar("Result")


def available_threads() -> int:
    """Count the cores that this process may use, within affinity, quota and OMP_NUM_THREADS."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    cores = max(1, int(min(cores, cgroups.cores())))
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if limit.isdecimal() and int(limit) > 0:
        return min(cores, int(limit))
    return cores


def run_tasks(
    make_worker: Callable[[], Callable[[int], Any]],
    tasks: int,
    threads: int,
    dismiss: Callable[[], None] | None = None,
) -> None:
    """Run tasks 0 to ``tasks - 1`` on threads that each make their own worker.

    The calling thread takes task 0. It waits for the others, so a later ``fork`` is safe.
    After an error, ``dismiss`` must end any tasks that wait for another.
    """
    pending = iter(range(1, tasks))
    errors: list[BaseException] = []

    def work(first: Iterable[int] = ()) -> None:
        try:
            worker = make_worker()
            for task in chain(first, pending):
                if errors:
                    return
                worker(task)
        except BaseException as error:
            errors.append(error)

    # The caller's context holds NumPy's `errstate`.
    helpers = [
        threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
        for _ in range(min(threads, tasks) - 1)
    ]
    try:
        with suppress(RuntimeError):  # At the system's limit, fewer threads give the same result.
            for helper in helpers:
                helper.start()
        work(range(tasks)[:1])
    except BaseException as error:  # This is Ctrl-C.
        errors.append(error)
    if errors and dismiss is not None:
        dismiss()
    for helper in filter(threading.Thread.is_alive, helpers):
        helper.join()
    if errors:
        raise errors[0]


def mapped(function: Callable[[Any], Result], items: Sequence[Any], threads: int) -> list[Result]:
    """Return the function's result for each item, from up to so many threads."""
    results: dict[int, Result] = {}

    def compute(number: int) -> None:
        results[number] = function(items[number])

    run_tasks(lambda: compute, len(items), threads)
    return [results[number] for number in range(len(items))]
