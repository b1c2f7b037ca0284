"""Shared memory that has no name, so that nothing is left behind however its users end."""

import errno
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..checks import Array

with suppress(ImportError):  # Windows does not have it, and makes no segment.
    import fcntl

# Closing any handle of a file frees all of a process's locks on it, so each process keeps one.
_open: "weakref.WeakValueDictionary[tuple[int, int], Segment]" = weakref.WeakValueDictionary()


class Segment:
    """Zeroed bytes, with locks on them that the kernel frees when their process dies."""

    def __init__(self, handle: int) -> None:
        status = os.fstat(handle)
        self._handle = handle
        self._map = mmap.mmap(handle, status.st_size)
        self.reset_thread_lock()
        weakref.finalize(self, os.close, handle).atexit = False
        _open[status.st_dev, status.st_ino] = self

    @classmethod
    def create(cls, size: int) -> "Segment":
        if find_spec("fcntl") is None:
            raise OSError("shared-memory groups and statistics need Linux or macOS")
        if hasattr(os, "memfd_create"):
            handle = os.memfd_create("baselines-fit")
        else:
            handle, name = tempfile.mkstemp()
            os.unlink(name)
        os.ftruncate(handle, size)
        return cls(handle)

    def reset_thread_lock(self) -> None:
        """Make a new lock between threads. After a fork, the old one's holder may not exist."""
        self._thread_lock = threading.Lock()

    def array(self, offset: int, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.ndarray(shape, dtype, self._map, offset)

    def words(self, count: int) -> Any:
        """Return the first int64 values, as a view that Python reads faster than an array."""
        return memoryview(self._map)[: 8 * count].cast("q")

    def claim(self, byte: int) -> bool:
        """Lock a byte for as long as this process lives. Return False if another process has it."""
        return self._try_lock(fcntl.LOCK_EX, byte)

    def claimed_elsewhere(self, byte: int) -> bool:
        """Return whether another living process has claimed the byte."""
        # The lock is shared, so that two processes that probe at once do not see each other.
        if not self._try_lock(fcntl.LOCK_SH, byte):
            return True
        fcntl.lockf(self._handle, fcntl.LOCK_UN, 1, byte)
        return False

    def _try_lock(self, kind: int, byte: int) -> bool:
        try:
            fcntl.lockf(self._handle, kind | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep other threads and processes out of such a block while this one runs."""
        with self._thread_lock:
            try:
                self._lock_first_byte()
                yield
            finally:
                fcntl.lockf(self._handle, fcntl.LOCK_UN, 1)

    def _lock_first_byte(self) -> None:
        while True:
            try:
                fcntl.lockf(self._handle, fcntl.LOCK_EX, 1)
                return
            except OSError as error:
                # These locks belong to the process, so the kernel sees a deadlock when one thread
                # waits while another holds some other lock. That thread will let go by itself.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(1e-4)

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd  # Windows does not have it.

        return _attach, (DupFd(self._handle),)


def _attach(duplicate: Any) -> Segment:
    handle = duplicate.detach()
    status = os.fstat(handle)
    return _open.get((status.st_dev, status.st_ino)) or Segment(handle)


def _reset_thread_locks() -> None:
    for segment in _open.values():
        segment.reset_thread_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_thread_locks)


def fence() -> None:
    """Order memory accesses on CPUs that would reorder them, by a release and an acquire."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
