"""Register-blocked matrix products. Numba's own vectoriser would keep the sums in memory.

Widths are rounded up to whole vectors, so rows must be padded.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from numba.core import cgutils

from ...jit import device
from .layout import ADD, RELU, RELU_GRADIENT, SIGMOID_GRADIENT, STORE, TANH_GRADIENT
from .prefetch import emit_prefetches
from .vectors import BLOCK_ROWS, INT64, Pointer, Value, Vectors, vector_routine


class Matrix(NamedTuple):
    """A matrix whose rows begin ``stride`` values apart."""

    data: Pointer
    stride: int


class StridedMatrix(NamedTuple):
    """A matrix with a stride for each axis, so that it can be read transposed."""

    data: Pointer
    row_stride: int
    column_stride: int


class Size(NamedTuple):
    """The size of a product of (rows, depth) and (depth, columns). Each is at least 1."""

    rows: int
    columns: int
    depth: int


class _Operands(NamedTuple):
    """The arguments of `multiply`, flattened, as LLVM values."""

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


def _epilogues(simd: Vectors) -> dict[int, Callable[[Value, Value], Value]]:
    """Return what each epilogue stores, given the product and what the destination held."""
    builder = simd.builder
    zero = simd.constant(0)
    one = simd.constant(1)

    def relu_gradient(product: Value, h: Value) -> Value:
        return builder.select(builder.fcmp_ordered("<=", h, zero), zero, product)

    def tanh_gradient(product: Value, h: Value) -> Value:
        return builder.fmul(product, simd.fma(builder.fneg(h), h, one))

    def sigmoid_gradient(product: Value, h: Value) -> Value:
        return builder.fmul(product, simd.fma(builder.fneg(h), h, h))

    return {
        STORE: lambda product, held: product,
        ADD: builder.fadd,
        RELU: lambda product, held: simd.bound(product, "<", 0),
        RELU_GRADIENT: relu_gradient,
        TANH_GRADIENT: tanh_gradient,
        SIGMOID_GRADIENT: sigmoid_gradient,
    }


def _divide_rounding_up(builder: Any, count: Value, divisor: int) -> Value:
    return builder.sdiv(builder.add(count, INT64(divisor - 1)), INT64(divisor))


def _cases(builder: Any, selector: Value, values: Iterable[int]) -> Iterator[int]:
    """Emit a switch statement. The body of the caller's loop fills each case."""
    end = builder.append_basic_block()
    switch = builder.switch(selector, end)
    for value in values:
        block = builder.append_basic_block()
        switch.add_case(INT64(value), block)
        builder.position_at_end(block)
        yield value
        builder.branch(end)
    builder.position_at_end(end)


@contextmanager
def _rolled_loop(builder: Any, count: Value) -> Iterator[Value]:
    """Emit a loop of at least one turn that LLVM leaves rolled. Unrolling only slows compiling."""
    entry = builder.block
    body = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(INT64)
    index.add_incoming(INT64(0), entry)
    yield index
    following = builder.add(index, INT64(1))
    index.add_incoming(following, builder.block)
    end = builder.append_basic_block()
    branch = builder.cbranch(builder.icmp_signed("<", following, count), body, end)
    module = builder.module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = module.add_metadata([f"loop {len(module.metadata)}"])
    loop.operands = (loop, hint)  # A loop's metadata must refer to itself.
    branch.set_metadata("llvm.loop", loop)
    builder.position_at_end(end)


def _block(
    simd: Vectors, operands: _Operands, row: Value, column: Value, height: int, width: int
) -> None:
    """Emit the micro-kernel: ``height`` rows by ``width`` vectors of the product, in registers."""
    builder = simd.builder
    cells = [(i, j) for i in range(height) for j in range(width)]
    bias = [simd.load(simd.offset(operands.bias, column), j) for j in range(width)]
    sums = {(i, j): cgutils.alloca_once_value(builder, bias[j]) for i, j in cells}

    a_rows = simd.offset(operands.a, row, operands.a_row_stride)
    b_columns = simd.offset(operands.b, column)
    with _rolled_loop(builder, operands.depth) as k:
        b_row = simd.offset(b_columns, k, operands.b_stride)
        right = [simd.load(b_row, j) for j in range(width)]
        a_column = simd.offset(a_rows, k, operands.a_column_stride)
        for i in range(height):
            left = simd.splat(builder.load(simd.offset(a_column, i, operands.a_row_stride)))
            for j in range(width):
                builder.store(simd.fma(left, right[j], builder.load(sums[i, j])), sums[i, j])

    corner = simd.offset(simd.offset(operands.c, row, operands.c_stride), column)
    epilogues = _epilogues(simd)
    for kind in _cases(builder, operands.epilogue, epilogues):
        for i, j in cells:
            c_row = simd.offset(corner, i, operands.c_stride)
            result = epilogues[kind](builder.load(sums[i, j]), simd.load(c_row, j))
            simd.store(result, c_row, j)


def _strip(simd: Vectors, operands: _Operands, row: Value, height: int) -> None:
    """Emit ``height`` rows of the product, in the widest blocks that fit."""
    builder = simd.builder
    vectors = _divide_rounding_up(builder, operands.columns, simd.lanes)
    # A single row needs more vectors to keep the multipliers busy.
    widths = (8, 4, 1) if height == 1 else (2, 1)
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
    with _rolled_loop(builder, strips) as strip:
        emit_prefetches(builder, operands.queue)
        is_taller = builder.icmp_signed("<", strip, taller_strips)
        taller_before = builder.select(is_taller, strip, taller_strips)
        row = builder.add(builder.mul(strip, least_height), taller_before)
        height = builder.add(least_height, builder.zext(is_taller, INT64))
        for rows in _cases(builder, height, range(1, BLOCK_ROWS + 1)):
            _strip(simd, operands, row, rows)


@device
def multiply(
    c: Matrix, a: StridedMatrix, b: Matrix, bias: Pointer, size: Size, epilogue: int, queue: Pointer
) -> None:
    """Compute ``c = epilogue(a @ b + bias)``, and prefetch from ``queue`` on the way."""
    _multiply(
        (
            c.data,
            c.stride,
            a.data,
            a.row_stride,
            a.column_stride,
            b.data,
            b.stride,
            bias,
            size.rows,
            size.columns,
            size.depth,
            epilogue,
            queue,
        )
    )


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
    vectors = _divide_rounding_up(builder, depth, simd.lanes)
    with simd.steps(rows, simd.lanes) as (row, _):
        sums = [cgutils.alloca_once_value(builder, simd.constant(0)) for _ in range(simd.lanes)]
        with _rolled_loop(builder, vectors) as k:
            right = simd.load(simd.offset(weights, k, simd.lanes))
            corner = simd.offset(simd.offset(h, row, stride), k, simd.lanes)
            for i, total in enumerate(sums):
                left = simd.load(simd.offset(corner, i, stride))
                builder.store(simd.fma(left, right, builder.load(total)), total)

        # Each row has a vector of partial sums. Butterfly steps fold them into a lane for each row.
        partial = [builder.load(total) for total in sums]
        distance = 1
        while len(partial) > 1:
            pairs = zip(partial[::2], partial[1::2], strict=True)
            partial = [builder.fadd(*simd.interleave(*pair, distance)) for pair in pairs]
            distance *= 2
        result = builder.fadd(partial[0], simd.splat(builder.load(bias)))
        simd.store(result, simd.offset(out, row))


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
