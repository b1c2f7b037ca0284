"""Reads raw images into a workspace, and normalises them on the way."""

import math
from typing import NamedTuple

import numpy as np

from ...checks import Array, frozen
from ...compiling.jit import device
from ..inputs import Inputs, RawImages
from .plan import Stem
from .vectors import Pointer, at, pointer_as


class Images(NamedTuple):
    """Raw images with their constants, and the plan of the convolutions that read them.

    The pixels come as bytes, so that one compilation serves uint8, float32 and float64.
    """

    plan: Array
    pixels: Array
    pixel_bytes: int
    mean: Array
    factor: Array
    limit: float


def images_of(plan: Array, inputs: Inputs) -> Images:
    """Return a column of inputs as the convolutions of this plan read it."""
    if not isinstance(inputs, RawImages):
        zeros = np.zeros((1, inputs.shape[1]))
        inputs = RawImages(inputs, mean=zeros, std=zeros + 1, clip=None)
    return Images(
        plan=plan,
        pixels=inputs.pixels.reshape(-1).view(np.uint8),
        pixel_bytes=inputs.pixels.itemsize,
        mean=frozen(inputs.mean[0]),
        factor=1 / inputs.std[0],
        limit=math.inf if inputs.clip is None else float(inputs.clip),
    )


@device
def _normalize(
    out: Pointer, pixels: Pointer, images: Images, stem: Stem, run_starts: Pointer
) -> None:
    """Write ``(pixels - mean) * factor``, computed in float64 and clipped. NaN stays NaN."""
    limit = images.limit
    for run in range(stem.runs):
        start = run * stem.run_length
        source = at(pixels, start)
        mean = at(images.mean, start)
        factor = at(images.factor, start)
        target = at(out, run_starts[run])
        for i in range(stem.run_length):
            value = (source[i] - mean[i]) * factor[i]
            value = limit if value > limit else value
            target[i] = -limit if value < -limit else value


@device
def read_image(out: Pointer, images: Images, index: int, stem: Stem, run_starts: Pointer) -> None:
    """Write one image inside the padding of its buffer."""
    pixels = at(images.pixels, index * stem.runs * stem.run_length * images.pixel_bytes)
    if images.pixel_bytes == 1:
        _normalize(out, pixels, images, stem, run_starts)
    elif images.pixel_bytes == 4:
        _normalize(out, pointer_as(pixels, np.float32), images, stem, run_starts)
    else:
        _normalize(out, pointer_as(pixels, np.float64), images, stem, run_starts)
