"""Where the kernels find things. Shapes are data, so one compilation serves every network.

Parameters are *packed*: every row is padded to whole cache lines, whatever the CPU, so packed
gradients can be added across machines. After them come the transposed weights and two constant
runs. The *workspace* holds one tile: its inputs and each hidden layer row by row, and the outputs
one after another (means, then log stds), so that a head works along the rows.
"""

from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from ...checks import Array
from ...networks.activations import NONLINEARITIES
from ...networks.mlp import MLP
from ...networks.network import Network
from ..aligned import LINE_BYTES, aligned_zeros

TILE = 64
IDENTITY, RECTIFIER, TANH, SIGMOID = range(len(NONLINEARITIES))
# What a product does with its result. A slope multiplies by the derivative at the activation held.
STORE, ADD, RELU, RELU_SLOPE, TANH_SLOPE, SIGMOID_SLOPE = range(6)
NO_STD, VECTOR_STD, ROW_STD = range(3)


class Header(NamedTuple):
    """Row 0 of a plan. All but the first six are offsets."""

    inputs: int
    outputs: int
    std: int
    layers: int
    trainable: int
    workspace: int
    log_std: int
    zeros: int
    ones: int
    out: int


class Layer(NamedTuple):
    """The other rows. An output layer has activation -1, and its weights are stored transposed."""

    inputs: int
    outputs: int
    in_stride: int
    out_stride: int
    activation: int
    weights: int
    bias: int
    transposed: int
    source: int  # 0 for the tile's inputs
    target: int


class _Allocator:
    def __init__(self, line: int) -> None:
        self.line, self.used = line, 0

    def take(self, count: int) -> int:
        start = self.used
        self.used += -(-count // self.line) * self.line
        return start

    def stride(self, width: int) -> int:
        lines = -(-width // self.line)
        # At a multiple of 512 bytes, the rows of a panel would share a few cache sets.
        return (lines + (lines % 8 == 0)) * self.line


class Layout:
    """A network's plan, and the position of each flat parameter in the packed vector."""

    def __init__(self, network: Network, dtype: np.dtype) -> None:
        self.dtype = dtype
        packed, work = (_Allocator(LINE_BYTES // dtype.itemsize) for _ in range(2))
        work.take(TILE * work.stride(network.inputs))
        out = work.take(2 * network.outputs * TILE)
        layers: list[Layer] = []
        ends = []
        for number, tower in enumerate(network.towers):
            layers += _layers(cast(MLP, tower), packed, work, out + number * network.outputs * TILE)
            ends.append(packed.used)
        positions = [part for layer in layers for part in _positions(layer)]
        log_std = packed.take(network.outputs if network.std_kind == "vector" else 0)
        self.positions = np.concatenate([*positions, log_std + np.arange(network.outputs)])
        self.positions = self.positions[: network.size]
        self.trainable_positions = self.positions[: network.trainable]
        self.size = packed.used
        for number, layer in enumerate(layers):
            if layer.source and layer.activation >= 0:
                room = packed.take(layer.in_stride * layer.out_stride)
                layers[number] = layer._replace(transposed=room)
        self.header = Header(
            inputs=network.inputs,
            outputs=network.outputs,
            std={"none": NO_STD, "vector": VECTOR_STD}.get(network.std_kind, ROW_STD),
            layers=len(layers),
            trainable=self.size if network.learn_std else ends[0],
            workspace=work.used,
            log_std=log_std,
            zeros=packed.take(max(max(layer[:4]) for layer in layers)),
            ones=packed.take(TILE),
            out=out,
        )
        self.packed_size = packed.used
        self.plan = np.array([self.header, *layers], np.int64)

    def pack(self, flat: Array) -> Array:
        """Pack parameters, or any prefix of them. The transposes are left to the kernels."""
        packed = aligned_zeros(self.packed_size, self.dtype)
        packed[self.positions[: len(flat)]] = flat
        packed[self.header.ones :] = 1
        return packed

    def workspace(self, copies: int = 1) -> Array:
        return aligned_zeros(copies * self.header.workspace, self.dtype)

    def gradient(self) -> Array:
        return aligned_zeros(self.size, self.dtype)


def _layers(mlp: MLP, packed: _Allocator, work: _Allocator, out: int) -> list[Layer]:
    layers, source = [], 0
    for number, (inputs, outputs) in enumerate(pairwise(mlp.sizes), start=2):
        in_stride = packed.stride(inputs)
        if number == len(mlp.sizes):
            out_stride, activation, target = TILE, -1, out
            weights = packed.take(outputs * in_stride)
        else:
            out_stride, activation = packed.stride(outputs), NONLINEARITIES.index(mlp.nonlinearity)
            target = work.take(TILE * out_stride)
            # Weights that get transposed need whole vectors of rows too.
            weights = packed.take((in_stride if source else inputs) * out_stride)
        sizes = (inputs, outputs, in_stride, out_stride)
        layers.append(Layer(*sizes, activation, weights, packed.take(outputs), -1, source, target))
        source = target
    return layers


def _positions(layer: Layer) -> tuple[Array, Array]:
    row, column = np.indices((layer.inputs, layer.outputs))
    hidden = layer.activation >= 0
    weights = row * layer.out_stride + column if hidden else column * layer.in_stride + row
    return layer.weights + weights.ravel(), layer.bias + np.arange(layer.outputs)
