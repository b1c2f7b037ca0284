"""What the shared-memory group and the MPI group have in common."""

import zlib
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import WorkerError
from .waiting import failure_message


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
