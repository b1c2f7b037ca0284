"""What the shared-memory group and the MPI group have in common."""

import os
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import WorkerError


@lru_cache(maxsize=256)
def signature_of(adds: bool, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Return a checksum of a call, by which ranks can tell that they made the same one."""
    return zlib.crc32(f"{adds} {shape} {dtype.str}".encode())


class Exchange(ABC):
    """A group whose ranks are separate processes. A subclass moves the data between them.

    Once a rank is lost the group is broken, and every later call raises the same error.
    """

    rank: int
    size: int
    broken: str | None = None  # This says why the group can no longer be used.

    def allreduce(self, array: Any) -> Array:
        """Return the sum of all ranks' arrays, as a new array with the same bits on each.

        Every rank must call this, with an array of one shape and dtype. Booleans are counted.
        """
        array = checks.numeric("array", array)
        if array.dtype.kind == "b":
            array = array.astype(np.int64)
        return self._guarded(array, adds=True)

    def broadcast(self, array: Any) -> Array:
        """Return a copy of rank 0's array. The other ranks pass one of the same shape and dtype."""
        return self._guarded(checks.numeric("array", array), adds=False)

    def _guarded(self, array: Array, adds: bool) -> Array:
        if self.broken is not None:
            raise WorkerError(self.broken)
        try:
            signature = signature_of(adds, array.shape, array.dtype)
            return self._exchange(array.ravel(), adds, signature).reshape(array.shape)
        except BaseException as error:
            self.abandon(error)
            raise

    def abandon(self, error: BaseException) -> None:
        """Leave the group because of this error, and make the other ranks raise WorkerError."""
        if self.broken is None:
            self.broken = failure_message(self.rank, error)
            self._announce(self.broken)

    def __reduce__(self) -> Any:
        raise TypeError("a group belongs to its process, and cannot be pickled")

    @abstractmethod
    def _exchange(self, vector: Array, adds: bool, signature: int) -> Array:
        """Return the sum of all ranks' vectors if ``adds``, and otherwise rank 0's vector.

        Raise WorkerError if the ranks' signatures differ, since they are then out of step.
        """

    @abstractmethod
    def _announce(self, message: str) -> None:
        """Make the other ranks raise WorkerError with this message, when next they wait."""


_BUSY_SECONDS = 3e-5
_SPIN_SECONDS = 2e-3  # Ranks that are fitting arrive within this; sleeping would cost them more.
_LONGEST_SLEEP = 0.02
_yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))  # Windows has only the second.


def wait_until(ready: Callable[[], object], check: Callable[[float], None]) -> None:
    """Wait for ``ready``. ``check`` gets the seconds waited, and raises if the wait is in vain."""
    started = time.monotonic()
    while not ready():
        waited = time.monotonic() - started
        if waited < _BUSY_SECONDS:
            continue
        if waited < _SPIN_SECONDS:
            _yield_core()  # With more ranks than cores, the awaited one needs this core.
        else:
            check(waited)
            time.sleep(min(waited / 20, _LONGEST_SLEEP))


def timed_out(ranks: list[int], timeout: float) -> WorkerError:
    names = ", ".join(f"rank {rank}" for rank in ranks) or "another rank"
    return WorkerError(f"{names} stayed away for over {timeout:g} s; a larger timeout waits longer")


def failure_message(rank: int, error: BaseException) -> str:
    """Return what a rank that drops out tells the others."""
    if isinstance(error, WorkerError):  # It lost another rank, and passes on the first cause.
        return str(error)
    message = f"rank {rank} raised {type(error).__name__}"
    return f"{message}: {error}" if str(error) else message


def out_of_step(rank: int, other: int) -> WorkerError:
    return WorkerError(
        f"rank {rank} and rank {other} are out of step: all ranks must make the same calls, "
        "with arrays of one shape and dtype"
    )
