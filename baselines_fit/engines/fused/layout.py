"""Lays a network out in memory, and writes its plan.

Parameters are *packed*: every row is padded to whole cache lines, whatever the CPU, so packed
gradients can be added across machines. After them come the transposed weights and some constants.
The *workspace* holds one tile: its inputs and each hidden layer row by row, and the outputs one
after another (means, then log stds), so that a loss works along the rows.
"""

import numpy as np

from ...checks import Array
from ...networks.categorical import Categorical
from ...networks.convolution import Convolution
from ...networks.layers import NONLINEARITIES, Dense, Tower
from ...networks.network import Network
from .allocator import Allocator
from .layers import DENSE, KINDS
from .plan import INPUTS, NO_STD, OUTPUT_LAYER, ROW_STD, TILE, VECTOR_STD, Header, Layer, Transpose
from .products import product_address
from .stem_layout import StemLayout

_STD_CODES = {"none": NO_STD, "vector": VECTOR_STD, "network": ROW_STD, "shared": ROW_STD}


class Layout:
    """A network's plans, and the position of each flat parameter in the packed vector."""

    def __init__(self, network: Network, dtype: np.dtype) -> None:
        self._packed = packed = Allocator(dtype)
        self._work = work = Allocator(dtype)
        self._layers: list[Layer] = []
        self._positions: list[Array] = []
        self.stem: StemLayout | None = None
        self.input_values = 0  # A tile's inputs, or their gradients, take this much room.
        if network.image is not None:
            self.stem = StemLayout(network.image.grid, _convolutions(network.mean), packed, work)
        else:
            self.input_values = TILE * work.stride(network.inputs)
            work.take(self.input_values)
        out = work.take(2 * network.outputs * TILE)

        self._add_tower(network.mean, network.inputs, out)
        mean_size = packed.used
        if network.std:
            self._add_tower(network.std, network.inputs, out + network.outputs * TILE)
        log_std = packed.used
        if network.std_kind == "vector":
            packed.take(network.outputs)
            self._positions.append(log_std + np.arange(network.outputs))
        self.positions = np.concatenate(self._positions)
        self.trainable_positions = self.positions[: network.trainable]
        # Each row of this is a flat parameter that begins a run, and its position.
        starts = np.flatnonzero(np.diff(self.positions, prepend=-2, append=-1) != 1)
        self.runs = np.column_stack([starts, np.append(self.positions, 0)[starts]])
        size = packed.used

        inner_transposes = self._add_transposes(of_first_layers=False)
        widths = [max(layer.in_stride, layer.out_stride, layer.outputs) for layer in self._layers]
        # A weight takes a multiplication and an addition forwards, and twice that backwards.
        self.row_flop = 6 * size
        if self.stem is not None:
            inner_transposes += self.stem.complete()
            widths.append(self.stem.widest)
            self.row_flop += 6 * self.stem.multiplications
        zeros = packed.take(max(widths))
        ones = packed.take(1)
        self.packed_size = packed.used
        transposes = inner_transposes + self._add_transposes(of_first_layers=True)
        self.open_packed_size = packed.used

        self.header = Header(
            inputs=network.inputs,
            outputs=network.outputs,
            std=_STD_CODES[network.std_kind],
            layers=len(self._layers),
            inner_transposes=len(inner_transposes),
            transposes=len(transposes),
            size=size,
            trainable=size if network.learn_std else mean_size,
            workspace=work.used,
            forward_workspace=work.used if self.stem is None else self.stem.forward_workspace,
            log_std=log_std,
            zeros=zeros,
            ones=ones,
            out=out,
            product=product_address(dtype, indexed=False),
        )
        choice_edges = Categorical(network.choices or (network.outputs,)).edges
        records = [self.header, *self._layers, *transposes, choice_edges]
        self.plan = np.concatenate(records, dtype=np.int64)

    def _add_tower(self, tower: Tower, width: int, out: int) -> None:
        """Reserve room for a tower's layers. Its last one writes to ``out`` in the workspace."""
        packed = self._packed
        # A layer's inputs are these columns of rows that have this width.
        source, source_activation, columns = 0, INPUTS, np.arange(width)
        if self.stem is not None:
            convolutions = _convolutions(tower)
            positions, (source, width, columns) = self.stem.add_tower(convolutions)
            self._positions += positions
            source_activation = NONLINEARITIES.index(convolutions[-1].activation)
            tower = tower[1 + len(convolutions) :]
        for number, layer in enumerate(tower, 1):
            is_last = number == len(tower)
            in_stride = packed.stride(width)
            out_stride = TILE if is_last else packed.stride(layer.outputs)
            activation = OUTPUT_LAYER if is_last else NONLINEARITIES.index(layer.activation)
            target = out if is_last else self._work.take(TILE * out_stride)
            outputs = np.arange(layer.outputs)
            if not isinstance(layer, Dense):  # Any parameters that it has lie as they are.
                count = sum(map(np.prod, layer.shapes))
                weights = bias = packed.take(count)
                self._positions.append(weights + np.arange(count))
            else:
                if is_last:
                    weights = packed.take(layer.outputs * in_stride)
                    offsets = columns[:, None] + outputs * in_stride
                else:
                    # Inner weights get transposed, and need whole vectors of rows too.
                    weight_rows = width if source_activation == INPUTS else in_stride
                    weights = packed.take(weight_rows * out_stride)
                    offsets = columns[:, None] * out_stride + outputs
                bias = packed.take(layer.outputs)
                self._positions += [weights + offsets.ravel(), bias + outputs]
            self._layers.append(
                Layer(
                    kind=KINDS.index(type(layer)),
                    inputs=width,
                    outputs=layer.outputs,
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
            source, source_activation, columns, width = target, activation, outputs, layer.outputs

    def _add_transposes(self, of_first_layers: bool) -> list[Transpose]:
        """Reserve room for the transposed weights of hidden dense layers."""
        transposes = []
        for number, layer in enumerate(self._layers):
            is_hidden = layer.kind == DENSE and layer.activation != OUTPUT_LAYER
            if not is_hidden or (layer.source_activation == INPUTS) != of_first_layers:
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


def _convolutions(tower: Tower) -> list[Convolution]:
    return [layer for layer in tower if isinstance(layer, Convolution)]
