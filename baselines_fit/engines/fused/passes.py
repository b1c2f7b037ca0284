"""One tile's way through the layers, forwards and backwards."""

import numpy as np

from ...jit import device, reduction
from .elementwise import tanh_in_place
from .layout import (
    ADD,
    RECTIFIER,
    RELU,
    RELU_SLOPE,
    SIGMOID,
    SIGMOID_SLOPE,
    STORE,
    TANH,
    TANH_SLOPE,
    TILE,
    Header,
    Layer,
)
from .products import dot_rows, multiply, transpose
from .vectors import Pointer, at, narrow

_FIELDS = len(Layer._fields)
# Numba compiles a function again for each literal integer that it is given; these are not literals.
FIRST, _ONE, _TILE, _STORE, _ADD = map(np.int64, (0, 1, TILE, STORE, ADD))


@device
def header_of(plan: Pointer) -> Header:
    p = plan
    return Header(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9])


@device
def layer_of(plan: Pointer, number: int) -> Layer:
    p = at(plan, (number + 1) * _FIELDS)
    return Layer(p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9])


@device
def transpose_weights(plan: Pointer, packed: Pointer) -> None:
    for number in range(header_of(plan).layers):
        layer = layer_of(plan, number)
        if layer.transposed >= 0:
            out, weights = at(packed, layer.transposed), at(packed, layer.weights)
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
    weights = at(packed, layer.weights)
    if layer.activation >= 0:
        size = (rows, layer.outputs, layer.inputs)
        left, right = (source, layer.in_stride, _ONE), (weights, layer.out_stride)
        multiply((target, layer.out_stride), left, right, bias, size, epilogue, queue)
        return
    for output in range(layer.outputs):
        out, line = at(target, output * TILE), at(weights, output * layer.in_stride)
        dot_rows((out, source, layer.in_stride, line, at(bias, output), rows, layer.inputs))


@device
def _squash(layer: Layer, h: Pointer, rows: int) -> None:
    """tanh, or sigmoid x = (1 + tanh(x / 2)) / 2."""
    half = narrow(0.5, h)
    if layer.activation == SIGMOID:
        for i in range(rows * layer.out_stride):
            h[i] *= half
    tanh_in_place((h, rows * layer.out_stride))
    if layer.activation == SIGMOID:
        for row in range(rows):  # Padding must stay 0.
            line = at(h, row * layer.out_stride)
            for i in range(layer.outputs):
                line[i] = half * line[i] + half


@device
def forward(plan: Pointer, packed: Pointer, work: Pointer, rows: int, queue: Pointer) -> None:
    for number in range(header_of(plan).layers):
        layer = layer_of(plan, number)
        source, target = at(work, layer.source), at(work, layer.target)
        epilogue = RELU if layer.activation == RECTIFIER else STORE
        _affine(layer, packed, at(packed, layer.bias), source, target, rows, epilogue, queue)
        if layer.activation >= TANH:
            _squash(layer, target, rows)


@reduction
def total_of(values: Pointer, count: int) -> float:
    total = narrow(0.0, values)
    for i in range(count):
        total += values[i]
    return total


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
    """Add the tile's gradient, or store it if ``first``. Each activation becomes its derivative.

    The outputs must already hold the loss's derivatives.
    """
    header = header_of(plan)
    zeros, epilogue = at(packed, header.zeros), STORE if first else ADD
    for number in range(header.layers - 1, -1, -1):
        layer = layer_of(plan, number)
        h, delta = (at(work, layer.source), layer.in_stride), at(work, layer.target)
        weights, bias = at(gradient, layer.weights), at(gradient, layer.bias)
        if layer.activation >= 0:
            right, size = (delta, layer.out_stride), (layer.inputs, layer.outputs, rows)
            multiply(
                (weights, layer.out_stride), (h[0], _ONE, h[1]), right, zeros, size, epilogue, queue
            )
            ones, size = (at(packed, header.ones), _ONE, _ONE), (_ONE, layer.outputs, rows)
            multiply((bias, layer.out_stride), ones, right, zeros, size, epilogue, queue)
            left, transposed = (delta, layer.out_stride, _ONE), layer.transposed
        else:
            size = (layer.outputs, layer.inputs, rows)
            multiply(
                (weights, layer.in_stride), (delta, _TILE, _ONE), h, zeros, size, epilogue, queue
            )
            for output in range(layer.outputs):
                total = total_of(at(delta, output * TILE), rows)
                bias[output] = total if first else bias[output] + total
            left, transposed = (delta, _ONE, _TILE), layer.weights
        if layer.source:
            below = layer_of(plan, number - 1).activation
            slope = (STORE, RELU_SLOPE, TANH_SLOPE, SIGMOID_SLOPE)[below]
            right = (at(packed, transposed), layer.in_stride)
            multiply(h, left, right, zeros, (rows, layer.inputs, layer.outputs), slope, queue)


@device
def tangents(
    plan: Pointer, packed: Pointer, direction: Pointer, work: Pointer, rows: int, queue: Pointer
) -> None:
    """After `forward`: how each activation moves along ``direction``, in a second workspace.

    A third is scratch.
    """
    header = header_of(plan)
    moved, scratch = at(work, header.workspace), at(work, 2 * header.workspace)
    zeros, one = at(packed, header.zeros), narrow(1.0, work)
    for number in range(header.layers):
        layer = layer_of(plan, number)
        h, out = at(work, layer.target), at(moved, layer.target)
        count = rows * layer.out_stride if layer.activation >= 0 else layer.outputs * TILE
        bias = at(direction, layer.bias)
        _affine(layer, direction, bias, at(work, layer.source), out, rows, _STORE, queue)
        if layer.source and layer.activation >= 0:
            _affine(layer, packed, zeros, at(moved, layer.source), out, rows, _ADD, queue)
        elif layer.source:
            _affine(layer, packed, zeros, at(moved, layer.source), scratch, rows, _STORE, queue)
            for i in range(count):
                out[i] += scratch[i]
        if layer.activation == RECTIFIER:
            for i in range(count):
                out[i] = out[i] if h[i] > 0 else narrow(0.0, work)
        elif layer.activation == TANH:
            for i in range(count):
                out[i] *= one - h[i] * h[i]
        elif layer.activation == SIGMOID:
            for i in range(count):
                out[i] *= h[i] - h[i] * h[i]
