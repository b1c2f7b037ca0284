"""Lays a network out in memory, and writes its plan.

Parameters are *packed*: every row is padded to whole cache lines, whatever the CPU, so packed
gradients can be added across machines. After them come the transposed weights and two constant
runs. The *workspace* holds one tile: its inputs and each hidden layer row by row, and the outputs
one after another (means, then log stds), so that a loss works along the rows.
"""

from itertools import pairwise
from typing import cast

import numpy as np

from ...checks import Array
from ...networks.activations import NONLINEARITIES
from ...networks.convolution import ConvNet
from ...networks.mlp import MLP
from ...networks.network import Network, Tower
from ..aligned import aligned_zeros
from .allocator import Allocator
from .plan import INPUTS, NO_STD, OUTPUT_LAYER, ROW_STD, TILE, VECTOR_STD, Header, Layer, Transpose
from .products import product_address
from .stem_layout import StemLayout

_STD_CODES = {"none": NO_STD, "vector": VECTOR_STD, "network": ROW_STD, "shared": ROW_STD}


class Layout:
    """A network's plans, and the position of each flat parameter in the packed vector."""

    def __init__(self, network: Network, dtype: np.dtype) -> None:
        self.dtype = dtype
        self._packed = packed = Allocator(dtype)
        self._work = work = Allocator(dtype)
        self._layers: list[Layer] = []
        self._positions: list[Array] = []
        self.stem: StemLayout | None = None
        if isinstance(network.mean, ConvNet):
            self.stem = StemLayout(network.mean, packed, work)
        else:
            work.take(TILE * work.stride(network.inputs))
        out = work.take(2 * network.outputs * TILE)

        self._add_tower(network.mean, out)
        mean_size = packed.used
        if network.std is not None:
            self._add_tower(network.std, out + network.outputs * TILE)
        log_std = packed.used
        if network.std_kind == "vector":
            packed.take(network.outputs)
            self._positions.append(log_std + np.arange(network.outputs))
        self.positions = np.concatenate(self._positions)
        self.trainable_positions = self.positions[: network.trainable]
        self.size = packed.used

        transposes = self._add_transposes()
        widths = [max(layer.in_stride, layer.out_stride, layer.outputs) for layer in self._layers]
        # A weight takes a multiplication and an addition forwards, and twice that backwards.
        self.row_flop = 6 * self.size
        if self.stem is not None:
            transposes += self.stem.complete()
            widths.append(self.stem.widest)
            self.row_flop += 6 * self.stem.multiplications
        zeros = packed.take(max(widths))
        ones = packed.take(TILE)

        self.header = Header(
            inputs=network.inputs,
            outputs=network.outputs,
            std=_STD_CODES[network.std_kind],
            layers=len(self._layers),
            transposes=len(transposes),
            trainable=self.size if network.learn_std else mean_size,
            workspace=work.used,
            log_std=log_std,
            zeros=zeros,
            ones=ones,
            out=out,
            product=product_address(dtype, indexed=False),
        )
        records = [self.header, *self._layers, *transposes, network.choice_edges]
        self.plan = np.concatenate(records, dtype=np.int64)

    def pack(self, flat: Array) -> Array:
        """Pack parameters, or any prefix of them. The transposes are left to the kernels."""
        packed = aligned_zeros(self._packed.used, self.dtype)
        packed[self.positions[: len(flat)]] = flat
        packed[self.header.ones :] = 1
        return packed

    def workspace(self, copies: int = 1) -> Array:
        return aligned_zeros(copies * self.header.workspace, self.dtype)

    def gradient(self) -> Array:
        return aligned_zeros(self.size, self.dtype)

    def _add_tower(self, tower: Tower, out: int) -> None:
        """Reserve room for a tower's layers. Its last one writes to ``out`` in the workspace."""
        if self.stem is None:
            mlp = cast(MLP, tower)
            self._add_dense(mlp, 0, INPUTS, np.arange(mlp.sizes[0]), mlp.sizes[0], out)
            return
        convnet = cast(ConvNet, tower)
        positions, features = self.stem.add_tower(convnet)
        self._positions += positions
        activation = NONLINEARITIES.index(convnet.nonlinearity)
        self._add_dense(
            convnet.dense, features.start, activation, features.columns, features.width, out
        )

    def _add_dense(
        self, mlp: MLP, source: int, source_activation: int, columns: Array, width: int, out: int
    ) -> None:
        """Add an MLP whose inputs are these ``columns`` of rows that have this ``width``."""
        packed = self._packed
        hidden_layers = len(mlp.sizes) - 2
        for number, (inputs, outputs) in enumerate(pairwise((width, *mlp.sizes[1:]))):
            in_stride = packed.stride(inputs)
            if number < hidden_layers:
                out_stride = packed.stride(outputs)
                activation = NONLINEARITIES.index(mlp.nonlinearity)
                target = self._work.take(TILE * out_stride)
                # Weights that get transposed need whole vectors of rows too.
                weight_rows = inputs if source_activation == INPUTS else in_stride
                weights = packed.take(weight_rows * out_stride)
                offsets = columns[:, None] * out_stride + np.arange(outputs)
            else:
                out_stride = TILE
                activation = OUTPUT_LAYER
                target = out
                weights = packed.take(outputs * in_stride)
                offsets = columns[:, None] + np.arange(outputs) * in_stride
            bias = packed.take(outputs)
            self._positions += [weights + offsets.ravel(), bias + np.arange(outputs)]
            self._layers.append(
                Layer(
                    inputs=inputs,
                    outputs=outputs,
                    in_stride=in_stride,
                    out_stride=out_stride,
                    activation=activation,
                    source_activation=source_activation,
                    weights=weights,
                    bias=bias,
                    transposed=weights,
                    source=source,
                    target=target,
                )
            )
            source = target
            source_activation = activation
            columns = np.arange(outputs)

    def _add_transposes(self) -> list[Transpose]:
        """Reserve room for the transposed weights of hidden layers that pass a gradient back."""
        transposes = []
        for number, layer in enumerate(self._layers):
            if layer.source_activation == INPUTS or layer.activation == OUTPUT_LAYER:
                continue
            transposed = self._packed.take(layer.in_stride * layer.out_stride)
            self._layers[number] = layer._replace(transposed=transposed)
            transposes.append(
                Transpose(
                    target=transposed,
                    target_stride=layer.in_stride,
                    source=layer.weights,
                    source_stride=layer.out_stride,
                    rows=layer.inputs,
                    columns=layer.outputs,
                )
            )
        return transposes
