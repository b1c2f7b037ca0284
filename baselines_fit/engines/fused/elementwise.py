"""Vector passes over a tile: tanh, and copying a row. libm's tanh would outweigh the products."""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from .vectors import INT32, INT64, Value, Vectors, vector_routine

# tanh(x) / x as a ratio of polynomials in x², fitted on [0, 8.7] to a relative error of 1.6e-8.
_NUMERATOR = (1.0, 0.134032152, 0.00352193876, 2.10437623e-05, 1.39620832e-08)
_DENOMINATOR = (1.0, 0.467365398, 0.0259772256, 0.000332875702, 8.0238951e-07)
_INTERLEAVED = 4  # Independent vectors per turn, to hide the latency of each long chain.


def _lambert(depth: int) -> tuple[list[float], list[float]]:
    """The same ratio from the continued fraction 1 / (1 + x² / (3 + x² / (5 + ...)))."""
    numerator, denominator = [1], [2 * depth + 1]
    for odd in range(2 * depth - 1, 0, -2):
        shifted = [0, *numerator]
        numerator = denominator
        denominator = [odd * d + n for d, n in zip([*denominator, 0], shifted, strict=False)]
    return [c / numerator[0] for c in numerator], [c / numerator[0] for c in denominator]


def _horner(v: Vectors, coefficients: Sequence[float], xs: list[Value]) -> list[Value]:
    totals = [v.constant(coefficients[-1])] * len(xs)
    for coefficient in reversed(coefficients[:-1]):
        totals = [v.fma(t, x, v.constant(coefficient)) for t, x in zip(totals, xs, strict=True)]
    return totals


def _tanh(v: Vectors, xs: list[Value]) -> list[Value]:
    b = v.builder
    # Float64 evaluates at x / 4, then applies tanh 2a = 2 tanh a / (1 + tanh² a) twice.
    single = v.bits == 32
    limit, doublings = (8.7, 0) if single else (20.0, 2)
    numerator, denominator = (_NUMERATOR, _DENOMINATOR) if single else _lambert(12)
    xs = [v.bound(v.bound(x, ">", limit), "<", -limit) for x in xs]
    xs = [b.fmul(x, v.constant(0.5**doublings)) for x in xs]
    squares = [b.fmul(x, x) for x in xs]
    results = []
    for x, p, q in zip(
        xs, _horner(v, numerator, squares), _horner(v, denominator, squares), strict=True
    ):
        p = b.fmul(p, x)
        for _ in range(doublings):
            p, q = b.fmul(b.fadd(p, p), q), v.fma(p, p, b.fmul(q, q))
        results.append(b.fdiv(p, q))
    return results


@vector_routine
def tanh_in_place(v: Vectors, values: Value, count: Value) -> None:
    """``count`` is rounded up to four vectors."""
    with v.steps(count, _INTERLEAVED * v.lanes) as (start, _):
        here = v.offset(values, start)
        for j, result in enumerate(_tanh(v, [v.load(here, j) for j in range(_INTERLEAVED)])):
            v.store(result, here, j)


@vector_routine
def copy_padded(v: Vectors, out: Value, source: Value, count: Value) -> None:
    """Copy ``count`` values and zeros up to a whole vector, reading nothing past the last."""
    b = v.builder
    whole = b.and_(count, INT64(-v.lanes))
    with v.steps(whole, v.lanes) as (start, _):
        v.store(v.load(v.offset(source, start)), v.offset(out, start))
    with b.if_then(b.icmp_signed("<", whole, count)):
        lanes = ir.VectorType(INT32, v.lanes)(list(range(v.lanes)))
        mask = b.icmp_signed("<", lanes, v.splat(b.trunc(b.sub(count, whole), INT32)))
        tail = b.bitcast(v.offset(source, whole), v.type.as_pointer())
        kind = ir.FunctionType(v.type, [tail.type, INT32, mask.type, v.type])
        name = f"llvm.masked.load.v{v.lanes}f{v.bits}.p0"
        masked_load = cgutils.get_or_insert_function(b.module, kind, name)
        values = b.call(masked_load, [tail, INT32(v.bits // 8), mask, v.constant(0)])
        v.store(values, v.offset(out, whole))
