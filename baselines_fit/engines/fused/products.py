"""Register-blocked matrix products. Numba's own vectoriser would keep the sums in memory.

Widths are rounded up to whole vectors, so rows must be padded.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils

from ...compiling.jit import device, routine
from .elementwise import epilogues
from .prefetch import emit_prefetches
from .vectors import (
    BLOCK_ROWS,
    INT64,
    Pointer,
    Value,
    Vectors,
    at,
    call_routine,
    cases,
    rolled_loop,
    vector_routine,
)

_PANEL_VALUES = 2**15
_PANEL_COLUMNS = 32  # These are whole blocks on every CPU.
_SEPARATE_SUMS = 4  # With one sum, each addition would wait for the one before.


class Matrix(NamedTuple):
    """A matrix whose rows begin ``stride`` values apart."""

    data: Pointer
    stride: int


class StridedMatrix(NamedTuple):
    """A matrix with a stride for each axis, so that it can be read transposed."""

    data: Pointer
    row_stride: int
    column_stride: int


class IndexedRows(NamedTuple):
    """A matrix whose row ``i`` begins at ``data[row_starts[i]]``."""

    data: Pointer
    row_starts: Pointer


class IndexedMatrix(NamedTuple):
    """A matrix whose element (i, j) is ``data[row_offsets[i] + column_offsets[j]]``."""

    data: Pointer
    row_offsets: Pointer
    column_offsets: Pointer


class Size(NamedTuple):
    """The size of a product of (rows, depth) and (depth, columns). Each is at least 1."""

    rows: int
    columns: int
    depth: int


class Multiplier(NamedTuple):
    """A `product_address` for the kind of matrices, and a queue to prefetch from on the way."""

    address: int
    queue: Pointer


class _Operands(NamedTuple):
    """The arguments of `multiply`, flattened, as LLVM values. A stride may be a table."""

    c: Value
    c_stride: Value
    a: Value
    a_row_stride: Value
    a_column_stride: Value
    b: Value
    b_stride: Value
    bias: Value
    rows: Value
    columns: Value
    depth: Value
    epilogue: Value
    queue: Value


def _divide_rounding_up(builder: Any, count: Value, divisor: int) -> Value:
    return builder.sdiv(builder.add(count, INT64(divisor - 1)), INT64(divisor))


def _block(
    simd: Vectors, operands: _Operands, row: Value, column: Value, height: int, width: int
) -> None:
    """Emit the micro-kernel: ``height`` rows by ``width`` vectors of the product, in registers."""
    builder = simd.builder
    cells = [(i, j) for i in range(height) for j in range(width)]
    bias = [simd.load(simd.offset(operands.bias, column), j) for j in range(width)]
    sums = {(i, j): cgutils.alloca_once_value(builder, bias[j]) for i, j in cells}

    rows = [builder.add(row, INT64(i)) for i in range(height)]
    a_rows = [simd.offset(operands.a, each, operands.a_row_stride) for each in rows]
    b_columns = simd.offset(operands.b, column)
    with rolled_loop(builder, operands.depth) as k:
        b_row = simd.offset(b_columns, k, operands.b_stride)
        right = [simd.load(b_row, j) for j in range(width)]
        for i in range(height):
            left = simd.splat(builder.load(simd.offset(a_rows[i], k, operands.a_column_stride)))
            for j in range(width):
                builder.store(simd.fma(left, right[j], builder.load(sums[i, j])), sums[i, j])

    c_columns = simd.offset(operands.c, column)
    c_rows = [simd.offset(c_columns, each, operands.c_stride) for each in rows]
    endings = epilogues(simd)
    for kind in cases(builder, operands.epilogue, endings):
        for i, j in cells:
            result = endings[kind](builder.load(sums[i, j]), simd.load(c_rows[i], j))
            simd.store(result, c_rows[i], j)


def _strip(simd: Vectors, operands: _Operands, row: Value, height: int) -> None:
    """Emit ``height`` rows of the product, in the widest blocks that fit."""
    builder = simd.builder
    vectors = _divide_rounding_up(builder, operands.columns, simd.lanes)
    # A single row needs more vectors to keep the multipliers busy.
    widths = (8, 4, 2, 1) if height == 1 else (2, 1)
    start = INT64(0)
    for width in widths:
        stop = builder.mul(builder.sdiv(vectors, INT64(width)), INT64(width * simd.lanes))
        with simd.steps(stop, width * simd.lanes, start) as (column, _):
            _block(simd, operands, row, column, height, width)
        start = stop


@vector_routine
def _multiply(simd: Vectors, *values: Value) -> None:
    builder = simd.builder
    operands = _Operands(*values)
    # The strips are of nearly equal height: a last one of a row or two would leave the multipliers
    # idle. The first few are one row taller than the others.
    strips = _divide_rounding_up(builder, operands.rows, BLOCK_ROWS)
    least_height = builder.sdiv(operands.rows, strips)
    taller_strips = builder.srem(operands.rows, strips)
    with rolled_loop(builder, strips) as strip:
        emit_prefetches(builder, operands.queue)
        is_taller = builder.icmp_signed("<", strip, taller_strips)
        taller_before = builder.select(is_taller, strip, taller_strips)
        row = builder.add(builder.mul(strip, least_height), taller_before)
        height = builder.add(least_height, builder.zext(is_taller, INT64))
        for rows in cases(builder, height, range(1, BLOCK_ROWS + 1)):
            _strip(simd, operands, row, rows)


def _product(
    c: Pointer,
    c_stride: Any,
    a: Pointer,
    a_row_stride: Any,
    a_column_stride: Any,
    b: Pointer,
    b_stride: Any,
    bias: Pointer,
    rows: int,
    columns: int,
    depth: int,
    epilogue: int,
    queue: Pointer,
) -> None:
    # Every strip of rows reads all of b. So a large one is taken in panels that stay in the cache.
    panel = columns
    if depth * columns > 2 * _PANEL_VALUES:
        panel = _PANEL_COLUMNS * max(1, _PANEL_VALUES // (depth * _PANEL_COLUMNS))
    for start in range(0, columns, panel):
        matrices = (
            at(c, start),
            c_stride,
            a,
            a_row_stride,
            a_column_stride,
            at(b, start),
            b_stride,
        )
        size = (rows, min(panel, columns - start), depth)
        _multiply((*matrices, at(bias, start), *size, epilogue, queue))


def product_address(dtype: np.dtype, indexed: bool) -> int:
    """Compile the product of strided matrices, or of indexed ones, and return its address."""
    data = types.CPointer(from_dtype(dtype))
    number = types.int64
    stride = types.CPointer(number) if indexed else number
    matrices = (data, stride, data, stride, stride, data, stride)
    arguments = (*matrices, data, number, number, number, number, types.CPointer(number))
    return routine(_product, arguments).address


@device
def multiply(
    c: Matrix | IndexedRows,
    a: StridedMatrix | IndexedMatrix,
    b: Matrix | IndexedRows,
    bias: Pointer,
    size: Size,
    epilogue: int,
    multiplier: Multiplier,
) -> None:
    """Compute ``c = epilogue(a @ b + bias)``. The rows of ``c`` may overlap if it adds."""
    matrices = (c[0], c[1], a[0], a[1], a[2], b[0], b[1])
    rest = (bias, size.rows, size.columns, size.depth, epilogue, multiplier.queue)
    call_routine(multiplier.address, matrices + rest)


def row_products(
    simd: Vectors, left: Value, left_stride: Value, right: Value, right_stride: Value, depth: Value
) -> Value:
    """Emit the vector whose lane r holds ``left[r] · right[r]``."""
    builder = simd.builder
    sums = [cgutils.alloca_once_value(builder, simd.constant(0)) for _ in range(simd.lanes)]
    with rolled_loop(builder, _divide_rounding_up(builder, depth, simd.lanes)) as k:
        left, right = (simd.offset(each, k, simd.lanes) for each in (left, right))
        for row, total in enumerate(sums):
            first = simd.load(simd.offset(left, row, left_stride))
            second = simd.load(simd.offset(right, row, right_stride))
            builder.store(simd.fma(first, second, builder.load(total)), total)

    # Each row has a vector of partial sums. Butterfly steps fold them into a lane for each row.
    partial = [builder.load(total) for total in sums]
    distance = 1
    while len(partial) > 1:
        pairs = zip(partial[::2], partial[1::2], strict=True)
        partial = [builder.fadd(*simd.interleave(*pair, distance)) for pair in pairs]
        distance *= 2
    return partial[0]


@vector_routine
def dot_rows(
    simd: Vectors,
    out: Value,
    h: Value,
    stride: Value,
    weights: Value,
    bias: Value,
    rows: Value,
    depth: Value,
) -> None:
    """Compute one output, ``out[r] = h[r] · weights + bias[0]``, for whole vectors of rows."""
    builder = simd.builder
    with simd.steps(rows, simd.lanes) as (row, _):
        products = row_products(simd, simd.offset(h, row, stride), stride, weights, 0, depth)
        simd.store(builder.fadd(products, simd.splat(builder.load(bias))), simd.offset(out, row))


@vector_routine
def sum_rows(
    simd: Vectors,
    out: Value,
    start: Value,
    source: Value,
    stride: Value,
    rows: Value,
    columns: Value,
) -> None:
    """Compute ``out = start + source.sum(axis=0)``."""
    builder = simd.builder
    whole = builder.and_(rows, INT64(-_SEPARATE_SUMS))  # This rounds down to whole turns.
    sums = [cgutils.alloca_once(builder, simd.type) for _ in range(_SEPARATE_SUMS)]

    def add_row(total: Value, row: Value, column: Value) -> None:
        value = simd.load(simd.offset(simd.offset(source, row, stride), column))
        builder.store(builder.fadd(builder.load(total), value), total)

    with simd.steps(columns, simd.lanes) as (column, _):
        for total in sums:
            builder.store(simd.constant(0), total)
        with simd.steps(whole, _SEPARATE_SUMS) as (row, _):
            for i, total in enumerate(sums):
                add_row(total, builder.add(row, INT64(i)), column)
        with simd.steps(rows, 1, whole) as (row, _):
            add_row(sums[0], row, column)
        parts = [builder.load(total) for total in sums]
        result = reduce(builder.fadd, [*parts, simd.load(simd.offset(start, column))])
        simd.store(result, simd.offset(out, column))


@vector_routine
def transpose(
    simd: Vectors,
    out: Value,
    out_stride: Value,
    source: Value,
    stride: Value,
    rows: Value,
    columns: Value,
) -> None:
    """Compute ``out = source.T``, in square blocks of whole vectors."""
    with simd.steps(rows, simd.lanes) as (row, _), simd.steps(columns, simd.lanes) as (column, _):
        corner = simd.offset(simd.offset(source, row, stride), column)
        block = [simd.load(simd.offset(corner, i, stride)) for i in range(simd.lanes)]
        distance = 1
        while distance < simd.lanes:
            for upper in range(simd.lanes):
                if not upper & distance:
                    lower = upper + distance
                    block[upper], block[lower] = simd.interleave(
                        block[upper], block[lower], distance
                    )
            distance *= 2
        corner = simd.offset(simd.offset(out, column, out_stride), row)
        for i, vector in enumerate(block):
            simd.store(vector, simd.offset(corner, i, out_stride))
