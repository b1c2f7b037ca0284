"""Hands out the places in a packed vector or a workspace."""

import math
from typing import Any

import numpy as np

from ...checks import Array

LINE_BYTES = 64


def aligned_zeros(size: int, dtype: Any) -> Array:
    """Return a vector of zeros whose first element begins a cache line."""
    padded = np.zeros(size + LINE_BYTES, dtype)
    bytes_to_next_line = -padded.ctypes.data % LINE_BYTES
    start = bytes_to_next_line // padded.itemsize
    return padded[start : start + size]


class Allocator:
    """Hands out offsets into a vector, each at the start of a cache line."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.values_per_line = LINE_BYTES // dtype.itemsize
        self.used = 0

    def take(self, count: int) -> int:
        """Reserve ``count`` values, and return the offset of the first."""
        start = self.used
        self.used += self.padded(count)
        return start

    def take_images(self, count: int) -> int:
        """Reserve values with room to spare, since tanh takes four vectors at a time."""
        return self.take(count + 3 * self.values_per_line)

    def padded(self, count: int) -> int:
        """Round a count up to whole cache lines."""
        return math.ceil(count / self.values_per_line) * self.values_per_line

    def stride(self, width: int) -> int:
        """Return the padded length of a matrix's rows."""
        stride = self.padded(width)
        if stride % (8 * self.values_per_line) == 0:
            # At a multiple of 512 bytes, the rows of a panel would share a few cache sets.
            return stride + self.values_per_line
        return stride
