"""Vector passes over a tile: epilogues, nonlinearities, copies and sums."""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils

from ...compiling.jit import device
from .plan import ADD, RELU, RELU_GRADIENT, SIGMOID, SIGMOID_GRADIENT, STORE, TANH_GRADIENT
from .vectors import INT32, INT64, Pointer, Value, Vectors, cases, cast_like, vector_routine

# libm's tanh would be too slow. Here tanh(x) / x is a ratio of polynomials in x², fitted on
# [0, 8.7] to a relative error of 1.6e-8.
_NUMERATOR = (1.0, 0.134032152, 0.00352193876, 2.10437623e-05, 1.39620832e-08)
_DENOMINATOR = (1.0, 0.467365398, 0.0259772256, 0.000332875702, 8.0238951e-07)
# A turn of the loop takes this many independent vectors, to hide the latency of each long chain.
_INTERLEAVED = 4


def epilogues(simd: Vectors) -> dict[int, Callable[[Value, Value], Value]]:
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


@vector_routine
def apply_epilogue(
    simd: Vectors, out: Value, values: Value, held: Value, count: Value, epilogue: Value
) -> None:
    """End as a product would, on ``count`` values that are rounded up to whole vectors."""
    endings = epilogues(simd)
    for kind in cases(simd.builder, epilogue, endings):
        with simd.steps(count, simd.lanes) as (start, _):
            value = simd.load(simd.offset(values, start))
            result = endings[kind](value, simd.load(simd.offset(held, start)))
            simd.store(result, simd.offset(out, start))


def _lambert(depth: int) -> tuple[list[float], list[float]]:
    """Return the same ratio from Lambert's continued fraction 1 / (1 + x² / (3 + x² / ...))."""
    numerator = [1]
    denominator = [2 * depth + 1]
    # From the innermost term outwards, n / d becomes d / (odd × d + x² n).
    for odd in range(2 * depth - 1, 0, -2):
        times_square = [0, *numerator]
        numerator = denominator
        terms = zip([*denominator, 0], times_square, strict=False)
        denominator = [odd * d + n for d, n in terms]
    scale = numerator[0]
    return [term / scale for term in numerator], [term / scale for term in denominator]


def _horner(simd: Vectors, coefficients: Sequence[float], xs: list[Value]) -> list[Value]:
    """Emit a polynomial's value at each of ``xs``. The constant term comes first."""
    totals = [simd.constant(coefficients[-1])] * len(xs)
    for coefficient in reversed(coefficients[:-1]):
        term = simd.constant(coefficient)
        totals = [simd.fma(total, x, term) for total, x in zip(totals, xs, strict=True)]
    return totals


def _tanh(simd: Vectors, xs: list[Value]) -> list[Value]:
    """Emit the tanh of each of ``xs``. Past ``limit`` it is ±1 to the type's precision."""
    builder = simd.builder
    numerator: Sequence[float]
    denominator: Sequence[float]
    if simd.bits == 32:
        limit = 8.7
        doublings = 0
        numerator = _NUMERATOR
        denominator = _DENOMINATOR
    else:
        # Float64 evaluates at x / 4, then applies tanh 2a = 2 tanh a / (1 + tanh² a) twice.
        limit = 20.0
        doublings = 2
        numerator, denominator = _lambert(12)

    xs = [simd.bound(simd.bound(x, ">", limit), "<", -limit) for x in xs]
    xs = [builder.fmul(x, simd.constant(0.5**doublings)) for x in xs]
    squares = [builder.fmul(x, x) for x in xs]
    numerators = _horner(simd, numerator, squares)
    denominators = _horner(simd, denominator, squares)
    results = []
    for x, p, q in zip(xs, numerators, denominators, strict=True):
        p = builder.fmul(p, x)
        # With tanh a = p / q, tanh 2a = 2pq / (p² + q²), so one division serves at the end.
        for _ in range(doublings):
            doubled_p = builder.fmul(builder.fadd(p, p), q)
            q = simd.fma(p, p, builder.fmul(q, q))
            p = doubled_p
        results.append(builder.fdiv(p, q))
    return results


@vector_routine
def tanh_in_place(simd: Vectors, values: Value, count: Value) -> None:
    """Replace ``count`` values with their tanh. The count is rounded up to four vectors."""
    with simd.steps(count, _INTERLEAVED * simd.lanes) as (start, _):
        here = simd.offset(values, start)
        xs = [simd.load(here, j) for j in range(_INTERLEAVED)]
        for j, result in enumerate(_tanh(simd, xs)):
            simd.store(result, here, j)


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
    """This is a step of its own, since it must leave out the padding."""
    half = cast_like(0.5, values)
    for i in range(count):
        values[i] = half * values[i] + half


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


@vector_routine
def copy_padded(simd: Vectors, out: Value, source: Value, count: Value) -> None:
    """Copy ``count`` values and zeros up to a whole vector, reading nothing past the last."""
    builder = simd.builder
    whole = builder.and_(count, INT64(-simd.lanes))  # This rounds down to whole vectors.
    with simd.steps(whole, simd.lanes) as (start, _):
        simd.store(simd.load(simd.offset(source, start)), simd.offset(out, start))
    with builder.if_then(builder.icmp_signed("<", whole, count)):
        left_over = builder.trunc(builder.sub(count, whole), INT32)
        lane_numbers = ir.VectorType(INT32, simd.lanes)(list(range(simd.lanes)))
        mask = builder.icmp_signed("<", lane_numbers, simd.splat(left_over))
        tail = builder.bitcast(simd.offset(source, whole), simd.type.as_pointer())
        signature = ir.FunctionType(simd.type, [tail.type, INT32, mask.type, simd.type])
        name = f"llvm.masked.load.v{simd.lanes}f{simd.bits}.p0"
        masked_load = cgutils.get_or_insert_function(builder.module, signature, name)
        alignment = INT32(simd.bits // 8)
        values = builder.call(masked_load, [tail, alignment, mask, simd.constant(0)])
        simd.store(values, simd.offset(out, whole))
