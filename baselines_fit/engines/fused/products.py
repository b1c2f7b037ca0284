"""Register-blocked matrix products. Numba's own vectoriser would keep the sums in memory.

Widths are rounded up to whole vectors, so rows must be padded.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from numba.core import cgutils

from ...jit import device
from .layout import ADD, RELU, RELU_SLOPE, SIGMOID_SLOPE, STORE, TANH_SLOPE
from .prefetch import emit_prefetches
from .vectors import BLOCK_ROWS, INT64, Pointer, Value, Vectors, vector_routine


class _Operands(NamedTuple):
    c: Value
    c_stride: Value
    a: Value
    a_row_stride: Value
    a_step: Value
    b: Value
    b_stride: Value
    bias: Value
    rows: Value
    columns: Value
    depth: Value
    epilogue: Value
    queue: Value


def _epilogues(v: Vectors) -> dict[int, Callable[[Value, Value], Value]]:
    """What to store, given the product and what the destination held."""
    b, zero, one = v.builder, v.constant(0), v.constant(1)
    return {
        STORE: lambda product, held: product,
        ADD: b.fadd,
        RELU: lambda product, held: v.bound(product, "<", 0),
        RELU_SLOPE: lambda product, h: b.select(b.fcmp_ordered("<=", h, zero), zero, product),
        TANH_SLOPE: lambda product, h: b.fmul(product, v.fma(b.fneg(h), h, one)),
        SIGMOID_SLOPE: lambda product, h: b.fmul(product, v.fma(b.fneg(h), h, h)),
    }


def _cases(builder: Any, selector: Value, values: Iterable[int]) -> Iterator[int]:
    """A switch statement; the caller's loop body fills each case."""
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
    """A loop of at least one turn that LLVM leaves rolled: unrolling only slows compilation."""
    entry, body = builder.block, builder.append_basic_block()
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


def _block(v: Vectors, m: _Operands, row: Value, column: Value, height: int, width: int) -> None:
    """The micro-kernel: ``height`` rows by ``width`` vectors of the product, held in registers."""
    b = v.builder
    cells = [(i, j) for i in range(height) for j in range(width)]
    bias = [v.load(v.offset(m.bias, column), j) for j in range(width)]
    sums = {(i, j): cgutils.alloca_once_value(b, bias[j]) for i, j in cells}
    a, panel = v.offset(m.a, row, m.a_row_stride), v.offset(m.b, column)
    with _rolled_loop(b, m.depth) as k:
        right = [v.load(v.offset(panel, k, m.b_stride), j) for j in range(width)]
        for i in range(height):
            left = v.splat(b.load(v.offset(v.offset(a, k, m.a_step), i, m.a_row_stride)))
            for j in range(width):
                b.store(v.fma(left, right[j], b.load(sums[i, j])), sums[i, j])
    corner = v.offset(v.offset(m.c, row, m.c_stride), column)
    epilogues = _epilogues(v)
    for kind in _cases(b, m.epilogue, epilogues):
        for i, j in cells:
            target = v.offset(corner, i, m.c_stride)
            v.store(epilogues[kind](b.load(sums[i, j]), v.load(target, j)), target, j)


def _strip(v: Vectors, m: _Operands, row: Value, height: int) -> None:
    """``height`` rows of the product, in the widest blocks that fit."""
    b, start = v.builder, INT64(0)
    vectors = b.sdiv(b.add(m.columns, INT64(v.lanes - 1)), INT64(v.lanes))
    # A single row needs more vectors to keep the multipliers busy.
    for width in (8, 4, 1) if height == 1 else (2, 1):
        stop = b.mul(b.sdiv(vectors, INT64(width)), INT64(width * v.lanes))
        with v.steps(stop, width * v.lanes, start) as (column, _):
            _block(v, m, row, column, height, width)
        start = stop


@vector_routine
def _multiply(v: Vectors, *values: Value) -> None:
    b, m = v.builder, _Operands(*values)
    # Strips of nearly equal height: a last one of a row or two would leave the multipliers idle.
    strips = b.sdiv(b.add(m.rows, INT64(BLOCK_ROWS - 1)), INT64(BLOCK_ROWS))
    low, taller = b.sdiv(m.rows, strips), b.srem(m.rows, strips)
    with _rolled_loop(b, strips) as strip:
        emit_prefetches(b, m.queue)
        is_taller = b.icmp_signed("<", strip, taller)
        row = b.add(b.mul(strip, low), b.select(is_taller, strip, taller))
        height = b.add(low, b.zext(is_taller, INT64))
        for rows in _cases(b, height, range(1, BLOCK_ROWS + 1)):
            _strip(v, m, row, rows)


@device
def multiply(
    c: tuple[Pointer, int],
    a: tuple[Pointer, int, int],
    b: tuple[Pointer, int],
    bias: Pointer,
    size: tuple[int, int, int],
    epilogue: int,
    queue: Pointer,
) -> None:
    """``c = epilogue(a @ b + bias)`` for (rows, columns, depth), each at least 1.

    An operand is a pointer and its row stride. ``a`` has a column stride too, so it can be read
    transposed.
    """
    _multiply((*c, *a, *b, bias, *size, epilogue, queue))


@vector_routine
def dot_rows(v: Vectors, out: Value, h: Value, stride: Value, *rest: Value) -> None:
    """``out[r] = h[r] · weights + bias[0]``, for whole vectors of rows: the kernel of an output."""
    weights, bias, rows, depth = rest
    b = v.builder
    vectors = b.sdiv(b.add(depth, INT64(v.lanes - 1)), INT64(v.lanes))
    with v.steps(rows, v.lanes) as (row, _):
        sums = [cgutils.alloca_once_value(b, v.constant(0)) for _ in range(v.lanes)]
        with _rolled_loop(b, vectors) as k:
            right = v.load(v.offset(weights, k, v.lanes))
            corner = v.offset(v.offset(h, row, stride), k, v.lanes)
            for i, total in enumerate(sums):
                b.store(v.fma(v.load(v.offset(corner, i, stride)), right, b.load(total)), total)
        partial, distance = [b.load(total) for total in sums], 1
        while len(partial) > 1:
            pairs = zip(partial[::2], partial[1::2], strict=True)
            partial = [b.fadd(*v.interleave(*pair, distance)) for pair in pairs]
            distance *= 2
        v.store(b.fadd(partial[0], v.splat(b.load(bias))), v.offset(out, row))


@vector_routine
def transpose(v: Vectors, out: Value, out_stride: Value, source: Value, *rest: Value) -> None:
    """``out = source.T``, in square blocks of whole vectors."""
    stride, rows, columns = rest
    with v.steps(rows, v.lanes) as (row, _), v.steps(columns, v.lanes) as (column, _):
        corner = v.offset(v.offset(source, row, stride), column)
        block = [v.load(v.offset(corner, i, stride)) for i in range(v.lanes)]
        for distance in (d for d in (1, 2, 4, 8) if d < v.lanes):
            for i in (i for i in range(v.lanes) if not i & distance):
                block[i], block[i + distance] = v.interleave(
                    block[i], block[i + distance], distance
                )
        corner = v.offset(v.offset(out, column, out_stride), row)
        for i, line in enumerate(block):
            v.store(line, v.offset(corner, i, out_stride))
