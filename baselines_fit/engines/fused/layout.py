"""Where the kernels find things. Shapes are data, so one compilation serves every network.

Parameters are *packed*: every row is padded to whole cache lines, whatever the CPU, so packed
gradients can be added across machines. After them come the transposed weights and two constant
runs. The *workspace* holds one tile: its inputs and each hidden layer row by row, and the outputs
one after another (means, then log stds), so that a loss works along the rows. The *plan* is a
vector of integers that says where all of these lie: a `Header`, each `Layer`, and then the
network's `choice_edges`.
"""

import math
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from ...checks import Array
from ...networks.activations import NONLINEARITIES
from ...networks.mlp import MLP
from ...networks.network import Network
from ..aligned import LINE_BYTES, aligned_zeros

TILE = 64  # The kernels take this many rows at a time.

# A hidden layer's activation is its place in NONLINEARITIES.
IDENTITY, RECTIFIER, TANH, SIGMOID = range(len(NONLINEARITIES))
OUTPUT_LAYER = -1

# An epilogue is what a matrix product does with its result. The last three multiply it by the
# nonlinearity's derivative, at the activation that the destination holds.
STORE, ADD, RELU, RELU_GRADIENT, TANH_GRADIENT, SIGMOID_GRADIENT = range(6)

# A network has no std, one std for all rows, or a std that it computes for each row.
NO_STD, VECTOR_STD, ROW_STD = range(3)
_STD_CODES = {"none": NO_STD, "vector": VECTOR_STD, "network": ROW_STD, "shared": ROW_STD}

NOT_TRANSPOSED = -1


class Header(NamedTuple):
    """The start of a plan. It is as long as a `Layer`."""

    inputs: int
    outputs: int
    std: int
    layers: int
    # These are the lengths of the trainable part of the packed vector, and of a workspace.
    trainable: int
    workspace: int
    # These are offsets into the packed vector.
    log_std: int
    zeros: int
    ones: int
    # This is the offset of the outputs in the workspace.
    out: int


class Layer(NamedTuple):
    """One layer in a plan. An output layer's weights are stored transposed."""

    inputs: int
    outputs: int
    in_stride: int
    out_stride: int
    activation: int
    # These are offsets into the packed vector.
    weights: int
    bias: int
    transposed: int
    # These are offsets into the workspace. A first layer's source is 0, the tile's inputs.
    source: int
    target: int


class _Allocator:
    """Hands out offsets into a vector, each at the start of a cache line."""

    def __init__(self, dtype: np.dtype) -> None:
        self.values_per_line = LINE_BYTES // dtype.itemsize
        self.used = 0

    def take(self, count: int) -> int:
        """Reserve ``count`` values, and return the offset of the first."""
        start = self.used
        self.used += math.ceil(count / self.values_per_line) * self.values_per_line
        return start

    def stride(self, width: int) -> int:
        """Return the padded length of a matrix's rows."""
        lines = math.ceil(width / self.values_per_line)
        if lines % 8 == 0:
            # At a multiple of 512 bytes, the rows of a panel would share a few cache sets.
            lines += 1
        return lines * self.values_per_line


class Layout:
    """A network's plan, and the position of each flat parameter in the packed vector."""

    def __init__(self, network: Network, dtype: np.dtype) -> None:
        self.dtype = dtype
        packed = _Allocator(dtype)
        work = _Allocator(dtype)
        work.take(TILE * work.stride(network.inputs))
        out = work.take(2 * network.outputs * TILE)

        layers = _layers(cast(MLP, network.mean), packed, work, out)
        mean_size = packed.used
        if network.std is not None:
            layers += _layers(cast(MLP, network.std), packed, work, out + network.outputs * TILE)
        positions = [part for layer in layers for part in _positions(layer)]
        log_std = packed.used
        if network.std_kind == "vector":
            packed.take(network.outputs)
            positions.append(log_std + np.arange(network.outputs))
        self.positions = np.concatenate(positions)
        self.trainable_positions = self.positions[: network.trainable]
        self.size = packed.used

        # No gradient passes back through a first layer, and an output layer is transposed already.
        for number, layer in enumerate(layers):
            if layer.source != 0 and layer.activation != OUTPUT_LAYER:
                transposed = packed.take(layer.in_stride * layer.out_stride)
                layers[number] = layer._replace(transposed=transposed)
        widest = max(max(layer.in_stride, layer.out_stride, layer.outputs) for layer in layers)
        zeros = packed.take(widest)
        ones = packed.take(TILE)
        self.packed_size = packed.used

        self.header = Header(
            inputs=network.inputs,
            outputs=network.outputs,
            std=_STD_CODES[network.std_kind],
            layers=len(layers),
            trainable=self.size if network.learn_std else mean_size,
            workspace=work.used,
            log_std=log_std,
            zeros=zeros,
            ones=ones,
            out=out,
        )
        self.plan = np.concatenate([self.header, *layers, network.choice_edges], dtype=np.int64)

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
    """Reserve room for a tower's layers. Its last one writes to ``out`` in the workspace."""
    layers = []
    source = 0
    hidden_layers = len(mlp.sizes) - 2
    for number, (inputs, outputs) in enumerate(pairwise(mlp.sizes)):
        in_stride = packed.stride(inputs)
        if number < hidden_layers:
            out_stride = packed.stride(outputs)
            activation = NONLINEARITIES.index(mlp.nonlinearity)
            target = work.take(TILE * out_stride)
            # Weights that get transposed need whole vectors of rows too.
            weight_rows = inputs if number == 0 else in_stride
            weights = packed.take(weight_rows * out_stride)
        else:
            out_stride = TILE
            activation = OUTPUT_LAYER
            target = out
            weights = packed.take(outputs * in_stride)
        layers.append(
            Layer(
                inputs=inputs,
                outputs=outputs,
                in_stride=in_stride,
                out_stride=out_stride,
                activation=activation,
                weights=weights,
                bias=packed.take(outputs),
                transposed=NOT_TRANSPOSED,
                source=source,
                target=target,
            )
        )
        source = target
    return layers


def _positions(layer: Layer) -> tuple[Array, Array]:
    """Return where a layer's weights and its biases lie in the packed vector."""
    row, column = np.indices((layer.inputs, layer.outputs))
    if layer.activation == OUTPUT_LAYER:
        offsets = column * layer.in_stride + row
    else:
        offsets = row * layer.out_stride + column
    return layer.weights + offsets.ravel(), layer.bias + np.arange(layer.outputs)
