"""One tile's way through the layers, forwards and backwards."""

from typing import Any

import numpy as np

from ...jit import device
from .elementwise import tanh_in_place
from .layout import (
    ADD,
    NOT_TRANSPOSED,
    OUTPUT_LAYER,
    RECTIFIER,
    RELU,
    RELU_GRADIENT,
    SIGMOID,
    SIGMOID_GRADIENT,
    STORE,
    TANH,
    TANH_GRADIENT,
    TILE,
    Header,
    Layer,
)
from .products import Matrix, Size, StridedMatrix, dot_rows, multiply, transpose
from .vectors import Pointer, at, cast_like

_PLAN_COLUMNS = len(Layer._fields)
# The backward pass through each of NONLINEARITIES ends in this epilogue.
_BACKWARD_EPILOGUES = (STORE, RELU_GRADIENT, TANH_GRADIENT, SIGMOID_GRADIENT)

# Numba compiles a function again for each literal integer that it is given; these are not literals.
FIRST_LAYER: Any = np.int64(0)
_ONE: Any = np.int64(1)
_TILE: Any = np.int64(TILE)
_STORE: Any = np.int64(STORE)
_ADD: Any = np.int64(ADD)


@device
def header_of(plan: Pointer) -> Header:
    row = plan
    return Header(row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8], row[9])


@device
def layer_of(plan: Pointer, number: int) -> Layer:
    row = at(plan, (number + 1) * _PLAN_COLUMNS)
    return Layer(row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8], row[9])


@device
def choice_edges_of(plan: Pointer) -> Pointer:
    return at(plan, (header_of(plan).layers + 1) * _PLAN_COLUMNS)


@device
def transpose_weights(plan: Pointer, packed: Pointer) -> None:
    for number in range(header_of(plan).layers):
        layer = layer_of(plan, number)
        if layer.transposed != NOT_TRANSPOSED:
            out = at(packed, layer.transposed)
            weights = at(packed, layer.weights)
            transpose(
                (out, layer.in_stride, weights, layer.out_stride, layer.inputs, layer.outputs)
            )


@device
def _affine(
    layer: Layer,
    packed: Pointer,
    bias: Pointer,
    source: Pointer,
    target: Pointer,
    rows: int,
    epilogue: int,
    queue: Pointer,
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
            StridedMatrix(source, layer.in_stride, _ONE),
            Matrix(weights, layer.out_stride),
            bias,
            Size(rows=rows, columns=layer.outputs, depth=layer.inputs),
            epilogue,
            queue,
        )


@device
def _tanh_or_sigmoid(layer: Layer, h: Pointer, rows: int) -> None:
    """Apply the layer's nonlinearity in place, using sigmoid x = (1 + tanh(x / 2)) / 2."""
    half = cast_like(0.5, h)
    if layer.activation == SIGMOID:
        for i in range(rows * layer.out_stride):
            h[i] *= half
    tanh_in_place((h, rows * layer.out_stride))
    if layer.activation == SIGMOID:
        # This goes row by row, since the padding must stay 0.
        for row in range(rows):
            values = at(h, row * layer.out_stride)
            for i in range(layer.outputs):
                values[i] = half * values[i] + half


@device
def forward(plan: Pointer, packed: Pointer, work: Pointer, rows: int, queue: Pointer) -> None:
    """Fill the workspace with every layer's activations, from the inputs at its start."""
    for number in range(header_of(plan).layers):
        layer = layer_of(plan, number)
        source = at(work, layer.source)
        target = at(work, layer.target)
        epilogue = RELU if layer.activation == RECTIFIER else STORE
        _affine(layer, packed, at(packed, layer.bias), source, target, rows, epilogue, queue)
        if layer.activation in (TANH, SIGMOID):
            _tanh_or_sigmoid(layer, target, rows)


@device
def total_of(values: Pointer, count: int) -> float:
    """Add the values up in four separate sums, so that no addition waits for the one before."""
    first = second = third = fourth = cast_like(0.0, values)
    whole = count - count % 4
    for i in range(0, whole, 4):
        first += values[i]
        second += values[i + 1]
        third += values[i + 2]
        fourth += values[i + 3]
    for i in range(whole, count):
        first += values[i]
    return (first + second) + (third + fourth)


@device
def backward(
    plan: Pointer,
    packed: Pointer,
    work: Pointer,
    rows: int,
    gradient: Pointer,
    first: bool,
    queue: Pointer,
) -> None:
    """Add the tile's gradient to ``gradient``, or store it there if the tile is the first.

    The outputs must already hold the loss's gradient in them. Layer by layer, the activations are
    replaced with delta, the gradient in that layer's values before its nonlinearity.
    """
    header = header_of(plan)
    no_bias = at(packed, header.zeros)
    ones = StridedMatrix(at(packed, header.ones), _ONE, _ONE)
    store_or_add = STORE if first else ADD
    for number in range(header.layers - 1, -1, -1):
        layer = layer_of(plan, number)
        h = Matrix(at(work, layer.source), layer.in_stride)
        target = at(work, layer.target)
        weight_gradient = at(gradient, layer.weights)
        bias_gradient = at(gradient, layer.bias)

        # The weights' gradient is hᵀ delta, and the bias's is the sum of delta over the rows.
        if layer.activation == OUTPUT_LAYER:
            # Both the outputs and these weights are stored transposed, so it is deltaᵀ h here.
            multiply(
                Matrix(weight_gradient, layer.in_stride),
                StridedMatrix(target, _TILE, _ONE),
                h,
                no_bias,
                Size(rows=layer.outputs, columns=layer.inputs, depth=rows),
                store_or_add,
                queue,
            )
            for output in range(layer.outputs):
                total = total_of(at(target, output * TILE), rows)
                bias_gradient[output] = total if first else bias_gradient[output] + total
            delta = StridedMatrix(target, _ONE, _TILE)
            transposed_weights = layer.weights
        else:
            multiply(
                Matrix(weight_gradient, layer.out_stride),
                StridedMatrix(h.data, _ONE, h.stride),
                Matrix(target, layer.out_stride),
                no_bias,
                Size(rows=layer.inputs, columns=layer.outputs, depth=rows),
                store_or_add,
                queue,
            )
            multiply(
                Matrix(bias_gradient, layer.out_stride),
                ones,
                Matrix(target, layer.out_stride),
                no_bias,
                Size(rows=_ONE, columns=layer.outputs, depth=rows),
                store_or_add,
                queue,
            )
            delta = StridedMatrix(target, layer.out_stride, _ONE)
            transposed_weights = layer.transposed

        # The delta of the layer below is delta Wᵀ, times the derivative of its nonlinearity.
        if layer.source != 0:
            multiply(
                h,
                delta,
                Matrix(at(packed, transposed_weights), layer.in_stride),
                no_bias,
                Size(rows=rows, columns=layer.inputs, depth=layer.outputs),
                _BACKWARD_EPILOGUES[layer_of(plan, number - 1).activation],
                queue,
            )


@device
def tangents(
    plan: Pointer, packed: Pointer, direction: Pointer, work: Pointer, rows: int, queue: Pointer
) -> None:
    """Compute how each activation changes as the parameters move along ``direction``.

    This follows `forward`. The tangents go into a second workspace, and a third is scratch.
    """
    header = header_of(plan)
    tangent_work = at(work, header.workspace)
    scratch = at(work, 2 * header.workspace)
    no_bias = at(packed, header.zeros)
    zero = cast_like(0.0, work)
    one = cast_like(1.0, work)
    for number in range(header.layers):
        layer = layer_of(plan, number)
        is_output = layer.activation == OUTPUT_LAYER
        out = at(tangent_work, layer.target)
        count = layer.outputs * TILE if is_output else rows * layer.out_stride

        # The tangent of x W + b is x dW + db + dx W. A first layer has no dx.
        bias_direction = at(direction, layer.bias)
        _affine(layer, direction, bias_direction, at(work, layer.source), out, rows, _STORE, queue)
        if layer.source != 0:
            source_tangent = at(tangent_work, layer.source)
            if is_output:
                _affine(layer, packed, no_bias, source_tangent, scratch, rows, _STORE, queue)
                for i in range(count):
                    out[i] += scratch[i]
            else:
                _affine(layer, packed, no_bias, source_tangent, out, rows, _ADD, queue)

        h = at(work, layer.target)
        if layer.activation == RECTIFIER:
            for i in range(count):
                out[i] = out[i] if h[i] > 0 else zero
        elif layer.activation == TANH:
            for i in range(count):
                out[i] *= one - h[i] * h[i]
        elif layer.activation == SIGMOID:
            for i in range(count):
                out[i] *= h[i] - h[i] * h[i]
