"""The RMS norm and its Jacobian on a tile's rows, which are ``stride`` apart and padded with 0.

Rows go in groups with a lane for each, so that one root and one division serve a whole group.
"""

from collections.abc import Callable

from llvmlite import ir
from numba.core import cgutils

from ...networks.layers import RMS_EPSILON
from .elementwise import epilogues
from .products import row_products
from .vectors import INT64, Value, Vectors, cases, rolled_loop, vector_routine


def _doubles(simd: Vectors, number: float = 0.0) -> Value:
    return ir.VectorType(ir.DoubleType(), simd.lanes)([number] * simd.lanes)


def _mean_products(
    simd: Vectors, first: Value, second: Value, stride: Value, width: Value
) -> Value:
    """Return mean(first × second) of each row in a group, in float64."""
    builder = simd.builder
    totals = row_products(simd, first, stride, second, stride, width)
    count = simd.splat(builder.sitofp(width, ir.DoubleType()))
    return builder.fdiv(builder.fpext(totals, count.type), count)


def _squares(simd: Vectors, z: Value, stride: Value, width: Value) -> Value:
    """Return s² = mean(z²) + ε."""
    return simd.builder.fadd(_mean_products(simd, z, z, stride, width), _doubles(simd, RMS_EPSILON))


def _inverse_roots(simd: Vectors, squares: Value) -> Value:
    builder = simd.builder
    signature = ir.FunctionType(squares.type, [squares.type])
    sqrt = cgutils.get_or_insert_function(builder.module, signature, f"llvm.sqrt.v{simd.lanes}f64")
    return builder.fdiv(_doubles(simd, 1.0), builder.call(sqrt, [squares]))


def _write_group(
    simd: Vectors,
    out: Value,
    rows: Value,
    stride: Value,
    epilogue: Value,
    numbers: list[Value],
    value_at: Callable[..., Value],
) -> None:
    """Write at most a group of ``rows``, with ``value_at(place, *its row's numbers)``."""
    builder = simd.builder
    narrowed = [builder.fptrunc(each, simd.type) for each in numbers]
    rows = builder.select(
        builder.icmp_signed("<", rows, INT64(simd.lanes)), rows, INT64(simd.lanes)
    )
    vectors = builder.udiv(stride, INT64(simd.lanes))
    endings = epilogues(simd)
    for kind in cases(builder, epilogue, endings):
        with rolled_loop(builder, rows) as row:
            own = [simd.splat(builder.extract_element(each, row)) for each in narrowed]
            with rolled_loop(builder, vectors) as vector:
                place = builder.add(
                    builder.mul(row, stride), builder.mul(vector, INT64(simd.lanes))
                )
                target = simd.offset(out, place)
                simd.store(endings[kind](value_at(place, *own), simd.load(target)), target)


@vector_routine
def norm_rows(
    simd: Vectors, out: Value, z: Value, rows: Value, stride: Value, width: Value, epilogue: Value
) -> None:
    """Compute ``out = epilogue(z / s)``."""
    builder = simd.builder
    with simd.steps(rows, simd.lanes) as (first, _):
        out, z = (simd.offset(each, first, stride) for each in (out, z))
        factors = _inverse_roots(simd, _squares(simd, z, stride, width))

        def value_at(place: Value, factor: Value) -> Value:
            return builder.fmul(simd.load(simd.offset(z, place)), factor)

        _write_group(simd, out, builder.sub(rows, first), stride, epilogue, [factors], value_at)


@vector_routine
def norm_jacobian_rows(
    simd: Vectors,
    out: Value,
    z: Value,
    v: Value,
    rows: Value,
    stride: Value,
    width: Value,
    epilogue: Value,
) -> None:
    """Multiply by the symmetric Jacobian: ``out = epilogue((v - z mean(z v) / s²) / s)``."""
    builder = simd.builder
    with simd.steps(rows, simd.lanes) as (first, _):
        out, z, v = (simd.offset(each, first, stride) for each in (out, z, v))
        squares = _squares(simd, z, stride, width)
        shares = builder.fdiv(_mean_products(simd, z, v, stride, width), squares)

        def value_at(place: Value, share: Value, factor: Value) -> Value:
            along = builder.fmul(simd.load(simd.offset(z, place)), share)
            return builder.fmul(builder.fsub(simd.load(simd.offset(v, place)), along), factor)

        numbers = [shares, _inverse_roots(simd, squares)]
        _write_group(simd, out, builder.sub(rows, first), stride, epilogue, numbers, value_at)
