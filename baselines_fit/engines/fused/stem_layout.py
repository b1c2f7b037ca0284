"""Lays out the convolutions of a network, and writes the tables through which they are read."""

import math
from typing import NamedTuple

import numpy as np

from ...checks import Array
from ...networks import convolution as layers
from ...networks.layers import NONLINEARITIES
from .allocator import Allocator
from .plan import INPUTS, TILE, Convolution, Stem, Transpose
from .products import product_address

_SLOT_VALUES = 2**15  # A bundle has as many images as fit in this, so that it stays in the cache.


class Features(NamedTuple):
    """The rows in the workspace that a tower's dense layers read, and each feature's column."""

    start: int
    width: int
    columns: Array


class _Buffer(NamedTuple):
    """The offsets of one image's values, as (channels, height, width), with and without padding."""

    padded: Array
    inner: Array


def _buffer(shape: tuple[int, ...], channels: int, pad: tuple[int, ...], planar: bool) -> _Buffer:
    """Arrange a map of this shape with room for ``channels``, which come first if ``planar``."""
    height = shape[1] + pad[0]
    width = shape[2] + pad[1]
    offsets = np.arange(channels * height * width)
    if planar:
        padded = offsets.reshape(channels, height, width)
    else:
        padded = offsets.reshape(height, width, channels).transpose(2, 0, 1)
    top = pad[0] // 2
    left = pad[1] // 2
    return _Buffer(padded, padded[: shape[0], top : top + shape[1], left : left + shape[2]])


class StemLayout:
    """Call `add_tower` for each tower, and then `complete`. The towers have the same geometry."""

    def __init__(
        self, grid: Array, tower: list[layers.Convolution], packed: Allocator, work: Allocator
    ) -> None:
        self._packed = packed
        self._work = work
        self._slot = Allocator(work.dtype)
        self._convolutions: list[Convolution] = []
        self._tables: list[Array] = []
        self.multiplications = 0  # This counts those of one image's forward pass.

        # The image keeps the order of its axes, so that it is read in long runs.
        planar = grid[0, -1, -1] == grid[0].size - 1
        shapes = [grid.shape, *(layer.target for layer in tower)]
        pads = [layer.filters.pad for layer in tower]
        self._buffers = [_buffer(shapes[0], len(grid), pads[0], planar)]
        for shape, pad in zip(shapes[1:], [*pads[1:], (0, 0)], strict=True):
            self._buffers.append(_buffer(shape, work.padded(shape[0]), pad, planar=False))
        sizes = [buffer.padded.size for buffer in self._buffers]
        self._bundle = min(max(_SLOT_VALUES // sum(sizes), 1), TILE)
        self._slot.take_images(self._bundle * sizes[0])
        self._scratch = work.take(self._bundle * max(sizes[1:]))

        places = np.empty(grid.size, np.int64)
        places[grid] = self._buffers[0].inner
        breaks = np.flatnonzero(np.diff(places) != 1)
        self._run_length = int(breaks[0]) + 1 if len(breaks) else len(places)
        self._run_starts = places[:: self._run_length]

    def add_tower(self, tower: list[layers.Convolution]) -> tuple[list[Array], Features]:
        """Return where the tower's filters and biases lie in the packed vector, and its outputs."""
        last_map = self._buffers[-1]
        stride = self._work.stride(last_map.padded.size)
        start = self._work.take_images(TILE * stride)

        positions = []
        source = 0
        source_activation = INPUTS
        for number, layer in enumerate(tower):
            count, size, step, _ = layer.filters
            inputs, outputs = self._buffers[number : number + 2]
            is_last = number == len(tower) - 1
            target_size = stride if is_last else outputs.padded.size
            target = start if is_last else self._slot.take_images(self._bundle * target_size)
            taps, tap_of_weight = _taps(inputs, size)
            padded_filters = len(outputs.padded)
            out_height, out_width = outputs.inner.shape[1:]
            corners = inputs.padded[0, :: step[0], :: step[1]]
            convolution = Convolution(
                positions=out_height * out_width,
                out_width=out_width,
                taps=len(taps),
                filters=count,
                padded_filters=padded_filters,
                filter_height=size[0],
                activation=NONLINEARITIES.index(layer.activation),
                source_activation=source_activation,
                weights=self._packed.take(len(taps) * padded_filters),
                bias=self._packed.take(count),
                transposed=0,
                source=source,
                source_size=inputs.padded.size,
                source_pitch=inputs.padded[:, 0].size,
                target=target,
                target_size=target_size,
                is_last=is_last,
                patch_starts=self._bundled(corners[:out_height, :out_width], inputs.padded.size),
                tap_offsets=self._table(taps),
                output_starts=self._bundled(outputs.inner[0], target_size),
                weight_rows=self._table(np.arange(len(taps)) * padded_filters),
                transposed_rows=self._table(np.arange(count) * self._work.stride(len(taps))),
            )
            self._convolutions.append(convolution)
            self.multiplications += convolution.positions * len(taps) * count
            filters = np.arange(count)
            offsets = tap_of_weight[:, None] * padded_filters + filters
            positions += [convolution.weights + offsets.ravel(), convolution.bias + filters]
            source = target
            source_activation = convolution.activation
        return positions, Features(start, last_map.padded.size, last_map.inner.ravel())

    def complete(self) -> list[Transpose]:
        """Reserve the slots and the transposed weights, which it returns, and write the plan."""
        transposes = []
        for number, convolution in enumerate(self._convolutions):
            if convolution.source_activation == INPUTS:
                continue
            stride = self._packed.stride(convolution.taps)
            transposed = self._packed.take(convolution.padded_filters * stride)
            self._convolutions[number] = convolution._replace(transposed=transposed)
            transposes.append(
                Transpose(
                    target=transposed,
                    target_stride=stride,
                    source=convolution.weights,
                    source_stride=convolution.padded_filters,
                    rows=convolution.taps,
                    columns=convolution.filters,
                )
            )

        self.widest = max(max(each.taps, each.padded_filters) for each in self._convolutions)
        most_positions = max(each.positions for each in self._convolutions)
        slot_size = self._slot.used
        stem = Stem(
            convolutions=len(self._convolutions),
            bundle=self._bundle,
            slots=self._work.take(math.ceil(TILE / self._bundle) * slot_size),
            slot_size=slot_size,
            image_size=self._buffers[0].padded.size,
            runs=len(self._run_starts),
            run_length=self._run_length,
            scratch=self._scratch,
            run_starts=self._table(self._run_starts),
            zeros=self._table(np.zeros(self._bundle * most_positions, np.int64)),
            counting=self._table(np.arange(self.widest)),
            product=product_address(self._work.dtype, indexed=True),
        )
        self.plan = np.concatenate([stem, *self._convolutions, *self._tables], dtype=np.int64)
        # The slots end the workspace, and a forward pass alone uses only the first.
        self.forward_workspace = stem.slots + slot_size
        return transposes

    def _table(self, offsets: Array) -> int:
        """Add a table, and return where it begins among the tables."""
        self._tables.append(offsets.ravel())
        return sum(map(len, self._tables[:-1]))

    def _bundled(self, offsets: Array, image_size: int) -> int:
        """Add a table that repeats one image's offsets for each image of a bundle."""
        return self._table(np.add.outer(np.arange(self._bundle) * image_size, offsets))


def _taps(inputs: _Buffer, size: tuple[int, ...]) -> tuple[Array, Array]:
    """Return a patch's offsets in rising order, and the tap that each row of weights belongs to."""
    window = inputs.padded[:, : size[0], : size[1]]
    taps = np.sort(window, axis=None)
    return taps, np.searchsorted(taps, window[: len(inputs.inner)].ravel())
