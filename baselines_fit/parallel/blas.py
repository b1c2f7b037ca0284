"""Holds BLAS at one thread while any fit runs."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Hold BLAS at one thread within the block.

    BLAS gives other bits at other thread counts, and L-BFGS magnifies the difference.
    """
    keeping = _keeper.keeping() if _keeper.is_needed() else nullcontext()
    # Some libraries have a limit for each thread, which only that thread can set.
    with keeping, _controller().limit(limits=1):
        yield


@cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _Keeper:
    """Holds the process's limit from the first of several overlapping fits to the last.

    Only the thread that entered threadpoolctl's context can leave it. The first fit's thread may
    end before the others, so the context is held by a thread of its own.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._fits = 0
        self._stop = ExitStack()
        self._others_have_fitted = False

    def is_needed(self) -> bool:
        """Say whether fits may overlap. Starting a thread can cost more than a small fit.

        Daemons, such as a progress bar's or a notebook's, count only once one has fitted.
        """
        main = threading.main_thread()
        if threading.current_thread() is not main:
            self._others_have_fitted = True
        others = (thread for thread in threading.enumerate() if thread is not main)
        return self._others_have_fitted or not all(thread.daemon for thread in others)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        try:
            with self._lock:
                self._fits += 1
                if self._fits == 1:
                    self._start()
            yield
        finally:
            with self._lock:
                self._fits -= 1
                if self._fits == 0:
                    self._stop.close()

    def _start(self) -> None:
        controller = _controller()
        held = threading.Event()
        done = threading.Event()

        def hold() -> None:
            with controller.limit(limits=1):
                held.set()
                done.wait()

        thread = threading.Thread(target=hold, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # At the system's thread limit, each fit still has its own context.
            return
        self._stop.callback(thread.join)
        self._stop.callback(done.set)
        held.wait()


_keeper = _Keeper()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keeper.reset)
