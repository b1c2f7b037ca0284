"""The layers that read images, and the checks of their arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from .layers import Layer, Nonlinearity, Shape, Tower, glorot, mlp

# Each named padding adds this many times (filter size - 1) pixels to an axis.
_NAMED_PADS = {"valid": 0, "same": 1, "full": 2}


class Filters(NamedTuple):
    """A convolution's filters. Size, stride and pad are each a pair, for the height and the width.

    The pad counts both sides of an axis together, and the smaller half goes first.
    """

    number: int
    size: Shape
    stride: Shape
    pad: Shape


@dataclass(frozen=True)
class Image(Layer):
    """Begins a convolutional tower. It arranges a flat image as (channels, height, width)."""

    shape: Shape
    data_format: str | None

    @cached_property
    def grid(self) -> Array:
        """Each value's place in the flat image, as (channels, height, width)."""
        shape = self.shape
        checks.choice("data_format", self.data_format, (None, "channels_first", "channels_last"))
        if len(shape) not in (2, 3, 4):
            raise ValueError(f"input_shape must be that of an image, with 2 to 4 axes, got {shape}")
        places = np.arange(math.prod(shape)).reshape(shape)
        if len(shape) == 2:
            return places[None]

        if self.data_format is None and shape[-3] == shape[-1]:
            raise ValueError(
                f"either end of input_shape {shape} could be the channels; "
                "pass data_format='channels_first' or 'channels_last'"
            )
        channels_first = self.data_format == "channels_first"
        if self.data_format is None:
            channels_first = shape[-3] < shape[-1]
        places = places if channels_first else np.moveaxis(places, -1, -3)
        return places.reshape(-1, *places.shape[-2:])  # Stacked frames are more channels.

    @cached_property
    def channels(self) -> Array:
        """A row for each channel, which lists that channel's places."""
        return self.grid.reshape(len(self.grid), -1)

    @cached_property
    def outputs(self) -> int:  # type: ignore[override]
        return self.grid.size


@dataclass(frozen=True)
class Convolution(Layer):
    """Reads a ``source`` map of (channels, height, width), and gives a ``target`` map likewise.

    Its weights have the shape (channels × height × width, filters).
    """

    source: Shape
    filters: Filters
    activation: Nonlinearity = "identity"

    @property
    def inputs(self) -> int:
        return math.prod(self.source)

    @cached_property
    def target(self) -> Shape:
        number, size, stride, pad = self.filters
        return (number, *((np.add(self.source[1:], pad) - size) // stride + 1).tolist())

    @cached_property
    def outputs(self) -> int:  # type: ignore[override]
        return math.prod(self.target)

    @property
    def shapes(self) -> list[Shape]:
        number, size, *_ = self.filters
        return [(self.source[0] * math.prod(size), number), (number,)]

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        number, size, *_ = self.filters
        return [glorot(rng, self.shapes[0], number * math.prod(size)), np.zeros(number)]


def convnet(
    image: Image, banks: Sequence[Filters], dense_sizes: Shape, activation: Nonlinearity
) -> Tower:
    """Return convolutions and then an MLP, whose ``dense_sizes`` end in the outputs."""
    layers = []
    shape = image.grid.shape
    for number, filters in enumerate(banks):
        layers.append(Convolution(shape, filters, activation))
        if min(layers[-1].target) < 1:
            padded = tuple(np.add(shape[1:], filters.pad).tolist())
            raise ValueError(
                f"conv_filter_sizes[{number}] is {filters.size}, over its input's {padded}"
            )
        shape = layers[-1].target
    return (image, *layers, *mlp((math.prod(shape), *dense_sizes), activation))


def checked_filters(filters: Any, sizes: Any, strides: Any, pads: Any) -> list[Filters]:
    """Check the four ``conv_`` arguments, and return the filters of each of their entries."""
    filters = checks.integers("conv_filters", filters)
    for name, values in (
        ("conv_filter_sizes", sizes),
        ("conv_strides", strides),
        ("conv_pads", pads),
    ):
        if not isinstance(values, tuple) or len(values) != len(filters):
            raise ValueError(
                f"{name} must have an entry for each of conv_filters {filters}, got {values!r}"
            )
    layers = []
    for count, size, stride, pad in zip(filters, sizes, strides, pads, strict=True):
        size = _pair("conv_filter_sizes", size, 1)
        total_pad = _total_pad(pad, size)
        layers.append(Filters(count, size, _pair("conv_strides", stride, 1), total_pad))
    return layers


def _total_pad(pad: Any, size: Shape) -> Shape:
    if isinstance(pad, str):
        kind = checks.choice("each of conv_pads, if not a number,", pad.lower(), _NAMED_PADS)
        return tuple(_NAMED_PADS[kind] * (length - 1) for length in size)
    return tuple(2 * side for side in _pair("conv_pads", pad, 0))


def _pair(name: str, value: Any, minimum: int) -> Shape:
    pair = (value, value) if isinstance(value, Integral) else value
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"each of {name} must be an integer or a pair, got {value!r}")
    return tuple(checks.integer(f"each of {name}", number, minimum) for number in pair)
