"""One tile's way through the dense layers, forwards and backwards."""

from typing import Any

import numpy as np

from ...jit import device
from .elementwise import apply_epilogue, tanh_in_place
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
    Header,
    Layer,
    Transpose,
)
from .products import (
    Matrix,
    Multiplier,
    Size,
    StridedMatrix,
    dot_rows,
    multiply,
    sum_rows,
    transpose,
)
from .vectors import Pointer, at, cast_like, record_at

_HEADER_SIZE = len(Header._fields)
_LAYER_SIZE = len(Layer._fields)
_TRANSPOSE_SIZE = len(Transpose._fields)

# Numba compiles a function again for each literal integer that it is given; these are not literals.
FIRST_LAYER: Any = np.int64(0)
ONE: Any = np.int64(1)
_TILE: Any = np.int64(TILE)
STORING: Any = np.int64(STORE)
ADDING: Any = np.int64(ADD)


@device
def header_of(plan: Pointer) -> Header:
    return record_at(Header, plan)


@device
def layer_of(plan: Pointer, number: int) -> Layer:
    return record_at(Layer, at(plan, _HEADER_SIZE + number * _LAYER_SIZE))


@device
def choice_edges_of(plan: Pointer) -> Pointer:
    header = header_of(plan)
    records = header.layers * _LAYER_SIZE + header.transposes * _TRANSPOSE_SIZE
    return at(plan, _HEADER_SIZE + records)


@device
def transpose_weights(plan: Pointer, packed: Pointer) -> None:
    header = header_of(plan)
    records = at(plan, _HEADER_SIZE + header.layers * _LAYER_SIZE)
    for number in range(header.transposes):
        each = record_at(Transpose, at(records, number * _TRANSPOSE_SIZE))
        out = at(packed, each.target)
        weights = at(packed, each.source)
        transpose((out, each.target_stride, weights, each.source_stride, each.rows, each.columns))


@device
def _affine(
    layer: Layer,
    packed: Pointer,
    bias: Pointer,
    source: Pointer,
    target: Pointer,
    rows: int,
    epilogue: int,
    multiplier: Multiplier,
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
            multiplier,
        )


@device
def begin_nonlinearity(activation: int, h: Pointer, count: int) -> None:
    """Apply tanh in place. A sigmoid is (1 + tanh(x / 2)) / 2, and then needs `finish_sigmoid`."""
    if activation == SIGMOID:
        half = cast_like(0.5, h)
        for i in range(count):
            h[i] *= half
    tanh_in_place((h, count))


@device
def finish_sigmoid(values: Pointer, count: int) -> None:
    half = cast_like(0.5, values)
    for i in range(count):
        values[i] = half * values[i] + half


@device
def _tanh_or_sigmoid(layer: Layer, h: Pointer, rows: int) -> None:
    """Apply the layer's nonlinearity in place."""
    begin_nonlinearity(layer.activation, h, rows * layer.out_stride)
    if layer.activation == SIGMOID:
        # This goes row by row, since the padding must stay 0.
        for row in range(rows):
            finish_sigmoid(at(h, row * layer.out_stride), layer.outputs)


@device
def forward(plan: Pointer, packed: Pointer, work: Pointer, rows: int, queue: Pointer) -> None:
    """Fill the workspace with every layer's activations, from the first layer's source."""
    header = header_of(plan)
    multiplier = Multiplier(header.product, queue)
    for number in range(header.layers):
        layer = layer_of(plan, number)
        source = at(work, layer.source)
        target = at(work, layer.target)
        epilogue = RELU if layer.activation == RECTIFIER else STORE
        _affine(layer, packed, at(packed, layer.bias), source, target, rows, epilogue, multiplier)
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
    multiplier = Multiplier(header.product, queue)
    no_bias = at(packed, header.zeros)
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
                StridedMatrix(target, _TILE, ONE),
                h,
                no_bias,
                Size(rows=layer.outputs, columns=layer.inputs, depth=rows),
                store_or_add,
                multiplier,
            )
            for output in range(layer.outputs):
                total = total_of(at(target, output * TILE), rows)
                bias_gradient[output] = total if first else bias_gradient[output] + total
            delta = StridedMatrix(target, ONE, _TILE)
        else:
            multiply(
                Matrix(weight_gradient, layer.out_stride),
                StridedMatrix(h.data, ONE, h.stride),
                Matrix(target, layer.out_stride),
                no_bias,
                Size(rows=layer.inputs, columns=layer.outputs, depth=rows),
                store_or_add,
                multiplier,
            )
            so_far = no_bias if first else bias_gradient
            sum_rows((bias_gradient, so_far, target, layer.out_stride, rows, layer.outputs))
            delta = StridedMatrix(target, layer.out_stride, ONE)

        # The delta of the layer below is delta Wᵀ, times the derivative of its nonlinearity.
        if layer.source_activation != INPUTS:
            multiply(
                h,
                delta,
                Matrix(at(packed, layer.transposed), layer.in_stride),
                no_bias,
                Size(rows=rows, columns=layer.inputs, depth=layer.outputs),
                BACKWARD_EPILOGUES[layer.source_activation],
                multiplier,
            )


@device
def tangents(
    plan: Pointer, packed: Pointer, direction: Pointer, work: Pointer, rows: int, queue: Pointer
) -> None:
    """Compute how each activation changes as the parameters move along ``direction``.

    This follows `forward`. The tangents go into a second workspace, and a third is scratch.
    """
    header = header_of(plan)
    multiplier = Multiplier(header.product, queue)
    tangent_work = at(work, header.workspace)
    scratch = at(work, 2 * header.workspace)
    no_bias = at(packed, header.zeros)
    for number in range(header.layers):
        layer = layer_of(plan, number)
        is_output = layer.activation == OUTPUT_LAYER
        out = at(tangent_work, layer.target)
        count = layer.outputs * TILE if is_output else rows * layer.out_stride

        # The tangent of x W + b is x dW + db + dx W. A first layer has no dx.
        bias_direction = at(direction, layer.bias)
        _affine(
            layer, direction, bias_direction, at(work, layer.source), out, rows, STORING, multiplier
        )
        if layer.source_activation != INPUTS:
            source_tangent = at(tangent_work, layer.source)
            if is_output:
                _affine(layer, packed, no_bias, source_tangent, scratch, rows, STORING, multiplier)
                for i in range(count):
                    out[i] += scratch[i]
            else:
                _affine(layer, packed, no_bias, source_tangent, out, rows, ADDING, multiplier)

        if not is_output:
            h = at(work, layer.target)
            apply_epilogue((out, out, h, count, BACKWARD_EPILOGUES[layer.activation]))
