"""Threads within one process: ours for the fused engine, and BLAS's held at one."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any


def available_threads() -> int:
    """Count the cores that this process may use, within CPU affinity and OMP_NUM_THREADS."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if limit.isdecimal() and int(limit) > 0:
        return min(cores, int(limit))
    return cores


def run_tasks(make_worker: Callable[[], Callable[[int], Any]], tasks: int, threads: int) -> None:
    """Run tasks 0 to ``tasks - 1`` on threads that each make their own worker.

    No thread outlives the call, so a later ``fork`` is safe.
    """
    pending = iter(range(tasks))
    errors: list[BaseException] = []

    def work() -> None:
        try:
            worker = make_worker()
            for task in pending:
                if errors:
                    return
                worker(task)
        except BaseException as error:
            errors.append(error)

    helpers = []
    for _ in range(min(threads, tasks) - 1):
        helper = threading.Thread(target=work, daemon=True)
        try:
            helper.start()
        except RuntimeError:  # At the system's thread limit, fewer threads give the same result.
            break
        helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]


@cache
def _blas_controller() -> Any:
    import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """Counts the fits that hold the process's limit, so that the last one to end lifts it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.limiter: Any = None


_limit = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.reset)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Hold BLAS at one thread within the block.

    BLAS gives other bits at other thread counts, and L-BFGS magnifies the difference.
    """
    with _limit.lock:
        if _limit.holders == 0:
            _limit.limiter = _blas_controller().limit(limits=1)
        _limit.holders += 1
    try:
        yield
    finally:
        with _limit.lock:
            _limit.holders -= 1
            if _limit.holders == 0:
                _limit.limiter.restore_original_limits()
