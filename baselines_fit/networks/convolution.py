"""A convolutional tower. Neither graph library has a usable convolution, so it is take and dot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..symbolic import Library
from .activations import Nonlinearity, activate
from .mlp import MLP, glorot
from .network import Shape


class ConvLayer(NamedTuple):
    filters: int
    size: Shape  # Each of these is for the height and the width.
    stride: Shape
    pad: Shape  # In all; the smaller half goes first.


def checked_layers(filters: Any, sizes: Any, strides: Any, pads: Any) -> tuple[ConvLayer, ...]:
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
        if isinstance(pad, str):
            kind = checks.choice(
                "each of conv_pads, if not a number,", pad.lower(), ("valid", "same", "full")
            )
            total = tuple(("valid", "same", "full").index(kind) * (n - 1) for n in size)
        else:
            total = tuple(2 * n for n in _pair("conv_pads", pad, 0))
        layers.append(ConvLayer(count, size, _pair("conv_strides", stride, 1), total))
    return tuple(layers)


def _pair(name: str, value: Any, minimum: int) -> Shape:
    pair = (value, value) if isinstance(value, Integral) else value
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"each of {name} must be an integer or a pair, got {value!r}")
    return tuple(checks.integer(f"each of {name}", n, minimum) for n in pair)


def pixel_grid(shape: Shape, data_format: str | None) -> Array:
    """Each value's place in the flat image, as (channels, height, width)."""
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
    first = shape[0] < shape[2] if data_format is None else data_format == "channels_first"
    return places if first else places.transpose(2, 0, 1)


@dataclass(frozen=True)
class ConvNet:
    """Convolutions, then an MLP. A filter bank has shape (channels × height × width, filters)."""

    image: Shape
    data_format: str | None
    layers: tuple[ConvLayer, ...]
    dense_sizes: Shape  # Ending in the outputs.
    nonlinearity: Nonlinearity

    def __post_init__(self) -> None:
        _ = self._patches  # Filters that do not fit are refused now.

    @cached_property
    def _patches(self) -> tuple[list[Array], Array]:
        """Each layer's input for each (weight, position), -1 for padding; and the outputs."""
        grid, patches = pixel_grid(self.image, self.data_format), []
        for number, (filters, size, stride, pad) in enumerate(self.layers):
            grid = np.pad(grid, [(0, 0), *((n // 2, n - n // 2) for n in pad)], constant_values=-1)
            if grid.shape[1] < size[0] or grid.shape[2] < size[1]:
                raise ValueError(
                    f"conv_filter_sizes[{number}] is {size}, over its input's {grid.shape[1:]}"
                )
            windows = np.lib.stride_tricks.sliding_window_view(grid, size, axis=(1, 2))  # type: ignore[call-overload]
            windows = windows[:, :: stride[0], :: stride[1]].transpose(0, 3, 4, 1, 2)
            patches.append(windows.reshape(-1, math.prod(windows.shape[3:])))
            grid = np.arange(filters * patches[-1].shape[1]).reshape(filters, *windows.shape[3:])
        return patches, grid.ravel()

    @property
    def _dense(self) -> MLP:
        return MLP((len(self._patches[1]), *self.dense_sizes), self.nonlinearity)

    @property
    def shapes(self) -> list[Shape]:
        banks = zip(self._patches[0], self.layers, strict=True)
        own = [s for patch, layer in banks for s in ((len(patch), layer.filters), (layer.filters,))]
        return [*own, *self._dense.shapes]

    @property
    def values_per_row(self) -> int:
        return sum(patch.size for patch in self._patches[0]) // 4 + sum(self._dense.sizes)

    def initial_params(self, rng: np.random.Generator) -> list[Array]:
        arrays = []
        for shape, layer in zip(self.shapes[::2], self.layers, strict=False):
            fan_out = layer.filters * math.prod(layer.size)
            arrays.append(glorot(rng, shape, shape[0], fan_out))
            arrays.append(np.zeros(layer.filters))
        return arrays + self._dense.initial_params(rng)

    def build(self, x: Any, params: Sequence[Any], library: Library) -> Any:
        # With the images last, taking a patch's pixel copies one run of memory.
        tensor, h = library.tensor, x.T
        for patch, layer, weights, bias in zip(
            self._patches[0], self.layers, params[::2], params[1::2], strict=False
        ):
            if (patch < 0).any():
                h, patch = tensor.concatenate([tensor.zeros_like(h[:1]), h]), patch + 1
            columns = h[patch.ravel()].reshape((len(patch), -1))
            h = activate(
                self.nonlinearity, tensor.dot(weights.T, columns) + bias.dimshuffle(0, "x"), tensor
            )
            h = h.reshape((layer.filters * patch.shape[1], -1))
        h = h if self.layers else h[self._patches[1]]
        return self._dense.build(h.T, params[2 * len(self.layers) :], library)
