"""A convolutional tower. Neither graph library has a usable convolution, so there it is a dot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import checks
from ..checks import Array
from ..symbolic import Library
from .activations import Nonlinearity, activate
from .mlp import MLP, glorot
from .network import Shape

_PADDING = -1  # This stands for a pixel that lies outside the image.
# Each named padding adds this many times (filter size - 1) pixels to an axis.
_NAMED_PADS = {"valid": 0, "same": 1, "full": 2}


class ConvLayer(NamedTuple):
    """One convolution. Its size, stride and pad are each a pair, for the height and the width.

    The pad counts both sides of an axis together, and the smaller half goes first.
    """

    filters: int
    size: Shape
    stride: Shape
    pad: Shape


def checked_layers(filters: Any, sizes: Any, strides: Any, pads: Any) -> tuple[ConvLayer, ...]:
    """Check the four ``conv_`` arguments, and return a layer for each of their entries."""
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
        layers.append(ConvLayer(count, size, _pair("conv_strides", stride, 1), total_pad))
    return tuple(layers)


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


def pixel_grid(shape: Shape, data_format: str | None) -> Array:
    """Return each value's place in the flat image, arranged as (channels, height, width)."""
    checks.choice("data_format", data_format, (None, "channels_first", "channels_last"))
    if len(shape) not in (2, 3):
        raise ValueError(f"input_shape must be that of an image, with 2 or 3 axes, got {shape}")
    places = np.arange(math.prod(shape)).reshape(shape)
    if len(shape) == 2:
        return places[None]
    if data_format is None and shape[0] == shape[2]:
        raise ValueError(
            f"either end of input_shape {shape} could be the channels; "
            "pass data_format='channels_first' or 'channels_last'"
        )
    channels_first = data_format == "channels_first"
    if data_format is None:
        channels_first = shape[0] < shape[2]
    return places if channels_first else places.transpose(2, 0, 1)


class _Indices(NamedTuple):
    """Where a `ConvNet` finds its values.

    ``patches[layer][weight, position]`` is the place in the layer's flat input that a filter's
    weight meets at that position. ``features`` holds the places that the dense layers read.
    """

    patches: list[Array]
    features: Array
    map_shapes: list[Shape]


@dataclass(frozen=True)
class ConvNet:
    """A tower of convolutions and then an MLP, whose ``dense_sizes`` end in the outputs.

    A layer's weights have the shape (channels × height × width, filters).
    """

    image: Shape
    data_format: str | None
    layers: tuple[ConvLayer, ...]
    dense_sizes: Shape
    nonlinearity: Nonlinearity

    def __post_init__(self) -> None:
        _ = self._indices  # Filters that do not fit are refused now.

    @property
    def grid(self) -> Array:
        return pixel_grid(self.image, self.data_format)

    @property
    def map_shapes(self) -> list[Shape]:
        """The channels, height and width of the image, and of each convolution's result."""
        return self._indices.map_shapes

    @cached_property
    def _indices(self) -> _Indices:
        grid = self.grid
        patches = []
        map_shapes = [grid.shape]
        for number, layer in enumerate(self.layers):
            margins = [(total // 2, total - total // 2) for total in layer.pad]
            grid = np.pad(grid, [(0, 0), *margins], constant_values=_PADDING)
            if grid.shape[1] < layer.size[0] or grid.shape[2] < layer.size[1]:
                raise ValueError(
                    f"conv_filter_sizes[{number}] is {layer.size}, "
                    f"over its input's {grid.shape[1:]}"
                )
            windows = sliding_window_view(grid, layer.size, axis=(1, 2))  # type: ignore[call-overload]
            windows = windows[:, :: layer.stride[0], :: layer.stride[1]]
            height, width = windows.shape[1:3]
            # The axes become the channel, the place in the filter, and then the position.
            patches.append(windows.transpose(0, 3, 4, 1, 2).reshape(-1, height * width))
            grid = np.arange(layer.filters * height * width).reshape(layer.filters, height, width)
            map_shapes.append(grid.shape)
        return _Indices(patches, grid.ravel(), map_shapes)

    @property
    def dense(self) -> MLP:
        return MLP((len(self._indices.features), *self.dense_sizes), self.nonlinearity)

    @property
    def shapes(self) -> list[Shape]:
        shapes: list[Shape] = []
        for patches, layer in zip(self._indices.patches, self.layers, strict=True):
            shapes.append((len(patches), layer.filters))
            shapes.append((layer.filters,))
        return shapes + self.dense.shapes

    @property
    def values_per_row(self) -> int:
        patch_values = sum(patches.size for patches in self._indices.patches)
        return patch_values // 4 + sum(self.dense.sizes)

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        arrays = []
        for patches, layer in zip(self._indices.patches, self.layers, strict=True):
            fan_in = len(patches)
            fan_out = layer.filters * math.prod(layer.size)
            arrays.append(glorot(rng, (fan_in, layer.filters), fan_in, fan_out))
            arrays.append(np.zeros(layer.filters))
        return arrays + self.dense.initial_params(rng)

    def build(self, x: Any, params: Sequence[Any], library: Library) -> Any:
        tensor = library.tensor
        # With the images on the last axis, taking a patch's pixel copies one run of memory.
        h = x.T
        for number, layer in enumerate(self.layers):
            weights = params[2 * number]
            bias = params[2 * number + 1]
            patches = self._indices.patches[number]
            if (patches == _PADDING).any():
                # A row of zeros goes first, and the shift by one sends the padding to it.
                h = tensor.concatenate([tensor.zeros_like(h[:1]), h])
                patches = patches + 1
            columns = h[patches.ravel()].reshape((len(patches), -1))
            h = tensor.dot(weights.T, columns) + bias.dimshuffle(0, "x")
            h = activate(self.nonlinearity, h, tensor)
            h = h.reshape((layer.filters * patches.shape[1], -1))
        if not self.layers:
            h = h[self._indices.features]  # Even with no convolution, the channels come first.
        return self.dense.build(h.T, params[2 * len(self.layers) :], library)
