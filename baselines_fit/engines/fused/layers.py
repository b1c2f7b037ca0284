"""The layers that work row by row: one tile's way forwards, backwards, and along a direction.

Such a layer has a place and a constant in `KINDS`, and a branch in each pass at the end.

- `forward` writes its target from its source, ending in an epilogue that may be ReLU.
- `backward` finds its *delta*, the gradient before the nonlinearity, in its target. Any parameters
  lie in ``memory.packed`` from ``layer.weights`` on, and their gradient is added likewise to
  ``memory.gradient``, or stored for the ``first`` tile. The gradient in the source goes to
  ``below``, through an epilogue.
- `tangents` gives the change of its target, from those of its source and its parameters. Those of
  the network's inputs are 0.

Rows are a stride apart, and their padding must stay 0.
"""

from typing import Any

import numpy as np

from ...compiling.jit import device
from ...networks.layers import Dense, RMSNorm
from .elementwise import apply_epilogue, begin_nonlinearity, finish_sigmoid, total_of
from .memory import Memory, header_of, layer_of
from .norms import norm_jacobian_rows, norm_rows
from .plan import (
    ADD,
    BACKWARD_EPILOGUES,
    INPUTS,
    OUTPUT_LAYER,
    RECTIFIER,
    RELU,
    SIGMOID,
    STORE,
    TANH,
    TILE,
    Layer,
)
from .products import Matrix, Multiplier, Size, StridedMatrix, dot_rows, multiply, sum_rows
from .vectors import Pointer, at

KINDS = (Dense, RMSNorm)
DENSE, RMS_NORM = range(len(KINDS))

# Numba compiles a function again for each literal that it is given; these are not literals.
FIRST_LAYER: Any = np.int64(0)
ONE: Any = np.int64(1)
_TILE: Any = np.int64(TILE)
STORING: Any = np.int64(STORE)
ADDING: Any = np.int64(ADD)
YES: Any = np.True_
NO: Any = np.False_


@device
def _affine(
    memory: Memory,
    layer: Layer,
    packed: Pointer,
    bias: Pointer,
    source: Pointer,
    target: Pointer,
    rows: int,
    epilogue: int,
) -> None:
    """Compute ``target = epilogue(source @ weights + bias)``. An output layer always stores."""
    weights = at(packed, layer.weights)
    if layer.activation == OUTPUT_LAYER:
        for output in range(layer.outputs):
            out = at(target, output * TILE)
            column = at(weights, output * layer.in_stride)
            dot_rows((out, source, layer.in_stride, column, at(bias, output), rows, layer.inputs))
    else:
        multiply(
            Matrix(target, layer.out_stride),
            StridedMatrix(source, layer.in_stride, ONE),
            Matrix(weights, layer.out_stride),
            bias,
            Size(rows=rows, columns=layer.outputs, depth=layer.inputs),
            epilogue,
            Multiplier(header_of(memory.plan).product, memory.queue),
        )


@device
def _dense_forward(memory: Memory, layer: Layer, rows: int, epilogue: int) -> None:
    source = at(memory.work, layer.source)
    target = at(memory.work, layer.target)
    bias = at(memory.packed, layer.bias)
    _affine(memory, layer, memory.packed, bias, source, target, rows, epilogue)


@device
def _dense_gradient(memory: Memory, layer: Layer, rows: int, first: bool) -> None:
    """The weights' gradient is hᵀ delta, and the bias's is the sum of delta over the rows."""
    header = header_of(memory.plan)
    multiplier = Multiplier(header.product, memory.queue)
    no_bias = at(memory.packed, header.zeros)
    store_or_add = STORE if first else ADD
    h = at(memory.work, layer.source)
    delta = at(memory.work, layer.target)
    bias_gradient = at(memory.gradient, layer.bias)
    if layer.activation == OUTPUT_LAYER:
        # Both the outputs and these weights are stored transposed, so it is deltaᵀ h here.
        multiply(
            Matrix(at(memory.gradient, layer.weights), layer.in_stride),
            StridedMatrix(delta, _TILE, ONE),
            Matrix(h, layer.in_stride),
            no_bias,
            Size(rows=layer.outputs, columns=layer.inputs, depth=rows),
            store_or_add,
            multiplier,
        )
        for output in range(layer.outputs):
            total = total_of(at(delta, output * TILE), rows)
            bias_gradient[output] = total if first else bias_gradient[output] + total
    else:
        multiply(
            Matrix(at(memory.gradient, layer.weights), layer.out_stride),
            StridedMatrix(h, ONE, layer.in_stride),
            Matrix(delta, layer.out_stride),
            no_bias,
            Size(rows=layer.inputs, columns=layer.outputs, depth=rows),
            store_or_add,
            multiplier,
        )
        so_far = no_bias if first else bias_gradient
        sum_rows((bias_gradient, so_far, delta, layer.out_stride, rows, layer.outputs))


@device
def _dense_backward(memory: Memory, layer: Layer, rows: int, below: Pointer, epilogue: int) -> None:
    """The gradient in the source is delta Wᵀ."""
    header = header_of(memory.plan)
    strides = (ONE, _TILE) if layer.activation == OUTPUT_LAYER else (layer.out_stride, ONE)
    multiply(
        Matrix(below, layer.in_stride),
        StridedMatrix(at(memory.work, layer.target), strides[0], strides[1]),
        Matrix(at(memory.packed, layer.transposed), layer.in_stride),
        at(memory.packed, header.zeros),
        Size(rows=rows, columns=layer.inputs, depth=layer.outputs),
        epilogue,
        Multiplier(header.product, memory.queue),
    )


@device
def _dense_tangent(memory: Memory, layer: Layer, rows: int, direction: Pointer) -> None:
    """The tangent of x W + b is x dW + db + dx W. A first layer has no dx."""
    header = header_of(memory.plan)
    tangents = at(memory.work, header.workspace)
    out = at(tangents, layer.target)
    source = at(memory.work, layer.source)
    _affine(memory, layer, direction, at(direction, layer.bias), source, out, rows, STORING)
    if layer.source_activation == INPUTS:
        return
    no_bias = at(memory.packed, header.zeros)
    dx = at(tangents, layer.source)
    if layer.activation == OUTPUT_LAYER:
        scratch = at(tangents, header.workspace)
        _affine(memory, layer, memory.packed, no_bias, dx, scratch, rows, STORING)
        for i in range(layer.outputs * TILE):
            out[i] += scratch[i]
    else:
        _affine(memory, layer, memory.packed, no_bias, dx, out, rows, ADDING)


@device
def _norm_forward(memory: Memory, layer: Layer, rows: int, epilogue: int) -> None:
    z, target = at(memory.work, layer.source), at(memory.work, layer.target)
    norm_rows((target, z, rows, layer.in_stride, layer.inputs, epilogue))


@device
def _norm_jacobian(
    memory: Memory, layer: Layer, rows: int, vectors: Pointer, out: Pointer, epilogue: int
) -> None:
    z = at(memory.work, layer.source)
    norm_jacobian_rows((out, z, vectors, rows, layer.in_stride, layer.inputs, epilogue))


@device
def _norm_backward(memory: Memory, layer: Layer, rows: int, below: Pointer, epilogue: int) -> None:
    _norm_jacobian(memory, layer, rows, at(memory.work, layer.target), below, epilogue)


@device
def _norm_tangent(memory: Memory, layer: Layer, rows: int) -> None:
    tangents = at(memory.work, header_of(memory.plan).workspace)
    source, target = at(tangents, layer.source), at(tangents, layer.target)
    _norm_jacobian(memory, layer, rows, source, target, STORING)


@device
def forward(memory: Memory, rows: int) -> None:
    """Fill the workspace with every layer's activations, from the first layer's source."""
    for number in range(header_of(memory.plan).layers):
        layer = layer_of(memory.plan, number)
        epilogue = RELU if layer.activation == RECTIFIER else STORE
        if layer.kind == DENSE:
            _dense_forward(memory, layer, rows, epilogue)
        elif layer.kind == RMS_NORM:
            _norm_forward(memory, layer, rows, epilogue)
        if layer.activation in (TANH, SIGMOID):
            h = at(memory.work, layer.target)
            begin_nonlinearity(layer.activation, h, rows * layer.out_stride)
            for row in range(rows if layer.activation == SIGMOID else 0):
                finish_sigmoid(at(h, row * layer.out_stride), layer.outputs)


@device
def backward(memory: Memory, rows: int, first: bool, of_params: bool, of_inputs: bool) -> None:
    """Replace the activations with their deltas. The outputs must hold their gradient already.

    The parameters' gradient is added to the memory's, or stored there if the tile is the ``first``.
    The inputs' gradient is added to the rows that follow the workspace.
    """
    header = header_of(memory.plan)
    for number in range(header.layers - 1, -1, -1):
        layer = layer_of(memory.plan, number)
        if of_params and layer.kind == DENSE:
            _dense_gradient(memory, layer, rows, first)
        if layer.source_activation != INPUTS:
            below = at(memory.work, layer.source)
            epilogue = BACKWARD_EPILOGUES[layer.source_activation]
        elif of_inputs:
            below = at(memory.work, header.workspace)
            epilogue = ADD
        else:
            continue
        if layer.kind == DENSE:
            _dense_backward(memory, layer, rows, below, epilogue)
        elif layer.kind == RMS_NORM:
            _norm_backward(memory, layer, rows, below, epilogue)


@device
def tangents(memory: Memory, rows: int, direction: Pointer) -> None:
    """Compute how each activation changes as the parameters move along ``direction``.

    This follows `forward`. The tangents go into a second workspace, and a third is scratch.
    """
    header = header_of(memory.plan)
    for number in range(header.layers):
        layer = layer_of(memory.plan, number)
        if layer.kind == DENSE:
            _dense_tangent(memory, layer, rows, direction)
        elif layer.kind == RMS_NORM:
            _norm_tangent(memory, layer, rows)
        if layer.activation != OUTPUT_LAYER:
            h = at(memory.work, layer.target)
            out = at(h, header.workspace)
            epilogue = BACKWARD_EPILOGUES[layer.activation]
            apply_epilogue((out, out, h, rows * layer.out_stride, epilogue))
