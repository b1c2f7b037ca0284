"""Arrays that begin on a cache line, so that a vector or a row spans as few lines as it can."""

from typing import Any

import numpy as np

from ..checks import Array

LINE_BYTES = 64


def aligned_zeros(size: int, dtype: Any) -> Array:
    spare = np.zeros(size + LINE_BYTES, dtype)
    start = -spare.ctypes.data % LINE_BYTES // spare.itemsize
    return spare[start : start + size]
