"""What the shared-memory group and the MPI group have in common."""

import zlib
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import WorkerError
from .waiting import parting_words


@lru_cache(maxsize=256)
def _signature(adds: bool, shape: tuple[int, ...], dtype: np.dtype) -> int:
    return zlib.crc32(f"{adds} {shape} {dtype.str}".encode())


class Exchange(ABC):
    """Once a rank is lost the group is broken, and every later call raises the same error."""

    rank: int
    size: int
    broken: str | None = None  # This says why the group can no longer be used.

    def allreduce(self, array: Any) -> Array:
        """The sum over ranks, as a new array with the same bits on each."""
        array = checks.numeric("array", array)
        return self._guarded(array.astype(np.int64) if array.dtype.kind == "b" else array, True)

    def broadcast(self, array: Any) -> Array:
        """Rank 0's array, as a new array. The others pass one of the same shape and dtype."""
        return self._guarded(checks.numeric("array", array), False)

    def _guarded(self, array: Array, adds: bool) -> Array:
        if self.broken is not None:
            raise WorkerError(self.broken)
        try:
            signature = _signature(adds, array.shape, array.dtype)
            return self._exchange(array.ravel(), adds, signature).reshape(array.shape)
        except BaseException as error:
            self.abandon(error)
            raise

    def abandon(self, error: BaseException) -> None:
        """Leave the group because of this error, and make the other ranks raise WorkerError."""
        if self.broken is None:
            self.broken = parting_words(self.rank, error)
            self._announce(self.broken)

    @abstractmethod
    def _exchange(self, vector: Array, adds: bool, signature: int) -> Array:
        """Ranks that are in step have the same signature."""

    @abstractmethod
    def _announce(self, message: str) -> None:
        """Make the other ranks raise WorkerError with this message, when next they wait."""
