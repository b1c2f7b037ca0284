"""The networks of the critics and the policies, which are convolutional on images."""

import math
from collections.abc import Sequence
from itertools import chain, groupby, pairwise

from .convolution import Filters, Image, convnet
from .layers import Branches, Dense, RMSNorm, Shape, Tower, mlp

# A smaller array is more likely a table of features than a picture.
_LEAST_SIDE = {4: 5, 3: 5, 2: 16}  # The key is the number of axes.
_LARGE_SIDE = 64
_FINAL_SIDE = 10
_FIRST_FILTERS = 16
_LATER_FILTERS = 32


Shapes = Sequence[Sequence[int]]


def is_image(shape: Sequence[int]) -> bool:
    """Say whether observations of this shape are images.

    The shorter end of three axes is the channels. A fourth axis, before those, is stacked frames.
    """
    return len(shape) in _LEAST_SIDE and min(_sides(shape)) >= _LEAST_SIDE[len(shape)]


def tower_for(shapes: Shapes, hidden_sizes: Shape, outputs: int) -> Tower:
    """Return a tanh MLP, or a ReLU network with convolutions if any part of a row is an image."""
    if not any(map(is_image, shapes)):
        return mlp((sum(map(math.prod, shapes)), *hidden_sizes, outputs), "tanh")
    if len(shapes) == 1:
        return _convolutional(shapes[0], (*hidden_sizes, outputs))
    width, *later = hidden_sizes or (outputs,)
    towers = []
    for are_images, parts in groupby(shapes, is_image):
        if are_images:
            towers += [_convolutional(shape, (width,)) for shape in parts]
        else:
            towers.append((Dense(sum(map(math.prod, parts)), width),))
    first = Branches(tuple(towers), width, "relu" if hidden_sizes else "identity")
    return (first, *mlp((width, *later, outputs), "relu"))


def _convolutional(shape: Sequence[int], dense_sizes: Shape) -> Tower:
    """Return convolutions that shrink the map, and then dense layers."""
    sides = _sides(shape)
    layers: list[Filters] = []
    while not layers or max(sides) > _FINAL_SIDE:
        strides = tuple(_stride(side, is_first=not layers) for side in sides)
        sizes = tuple(map(_filter_size, sides, strides))
        filters = _LATER_FILTERS if layers else _FIRST_FILTERS
        # There is no padding, so the first layer can take up a change in the inputs' mean.
        layers.append(Filters(filters, sizes, strides, pad=(0, 0)))
        sides = tuple((n - k) // s + 1 for n, k, s in zip(sides, sizes, strides, strict=True))
    data_format = "channels_first" if _channels_first(shape) else "channels_last"
    return convnet(Image(tuple(shape), data_format), layers, dense_sizes, "relu")


def normed_mlp(sizes: Sequence[int]) -> Tower:
    """Return an MLP with an RMS norm before each ReLU, which keeps it stable at high rates."""
    *hidden, last = pairwise(sizes)
    layers = [(Dense(*pair), RMSNorm(pair[1], "relu")) for pair in hidden]
    return (*chain.from_iterable(layers), Dense(*last))


def _channels_first(shape: Sequence[int]) -> bool:
    return len(shape) > 2 and shape[-3] < shape[-1]


def _sides(shape: Sequence[int]) -> Shape:
    return tuple(shape[-2:] if _channels_first(shape) else shape[-3:][:2])


def _stride(side: int, is_first: bool) -> int:
    if is_first and side >= _LARGE_SIDE:
        return 4
    return 2 if side > _FINAL_SIDE else 1


def _filter_size(side: int, stride: int) -> int:
    """Return about twice the stride, such that the last filter ends on the last pixel."""
    if stride == 1:
        return min(3, side)
    return 2 * stride - (-side % stride)
