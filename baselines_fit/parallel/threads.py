"""The threads on which the fused engine works."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, TypeVar

Result = TypeVar("Result")


def available_threads() -> int:
    """Count the cores that this process may use, within CPU affinity and OMP_NUM_THREADS."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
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

    The calling thread takes task 0. No thread outlives the call, so a later ``fork`` is safe.
    ``dismiss`` ends tasks that would wait for task 0 for ever, should Ctrl-C keep it from running.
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

    helpers = []
    for _ in range(min(threads, tasks) - 1):
        # The caller's context holds NumPy's `errstate`.
        helper = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
        try:
            helper.start()
        except RuntimeError:  # At the system's thread limit, fewer threads give the same result.
            break
        helpers.append(helper)
    work(range(tasks)[:1])
    if dismiss is not None:
        dismiss()
    for helper in helpers:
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
