"""Arrays that begin on a cache line, so that a vector or a row spans as few lines as it can."""

from typing import Any

import numpy as np

from ..checks import Array

LINE_BYTES = 64


def aligned_zeros(size: int, dtype: Any) -> Array:
    """Return a vector of zeros whose first element begins a cache line."""
    padded = np.zeros(size + LINE_BYTES, dtype)
    bytes_to_next_line = -padded.ctypes.data % LINE_BYTES
    start = bytes_to_next_line // padded.itemsize
    return padded[start : start + size]
