"""The form in which a network's inputs go to an engine."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..checks import Array, frozen
from ..stats.moments import kernel_ready
from ..stats.normalization import normalize_into

# The engines read images of these dtypes where they lie.
_IMAGE_DTYPES = tuple(map(np.dtype, ("bool", "uint8", "float32", "float64")))


@dataclass
class RawImages:
    """A column that stands for ``(pixels - mean) / std``, within ±``clip``.

    As floats, images would take four times the memory. So an engine normalises a few at a time.
    """

    pixels: Array
    mean: Array
    std: Array
    clip: float | None

    def __post_init__(self) -> None:
        if self.pixels.dtype not in _IMAGE_DTYPES:
            self.pixels = kernel_ready(self.pixels)
        pixels = np.ascontiguousarray(self.pixels)
        self.pixels = frozen(pixels.view(np.uint8) if pixels.dtype == bool else pixels)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, rows: slice | Array) -> "RawImages":
        return replace(self, pixels=self.pixels[rows])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        out = np.empty(self.pixels.shape, dtype)
        return normalize_into(out, self.pixels, self.mean, self.std, self.clip)


Inputs = Array | RawImages


def readable_in_place(images: Array) -> bool:
    return images.dtype in _IMAGE_DTYPES and images.flags.c_contiguous
