"""Compiled passes over rows. NumPy takes several times as long on narrow ones."""

from ..checks import Array
from ..jit import kernel


@kernel
def add_column_sums(
    rows: Array, weights: Array, centre: Array, sums: Array, squares: Array
) -> None:
    """Add the weighted sums and square sums about ``centre``. Empty weights stand for ones."""
    for row in range(rows.shape[0]):
        weight = weights[row] if len(weights) else 1.0
        for column in range(rows.shape[1]):
            offset = rows[row, column] - centre[column]
            sums[column] += weight * offset
            squares[column] += weight * offset * offset


@kernel
def normalize(rows: Array, mean: Array, factor: Array, limit: float, out: Array) -> None:
    """Write ``(rows - mean) * factor``, computed in float64 and clipped. NaN stays NaN."""
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            value = (rows[row, column] - mean[column]) * factor[column]
            value = limit if value > limit else value
            out[row, column] = -limit if value < -limit else value


@kernel
def widen(bits: Array, table: Array, out: Array) -> None:
    """Look up float16 rows, given as their bits, into the first columns of ``out``."""
    for row in range(bits.shape[0]):
        for column in range(bits.shape[1]):
            out[row, column] = table[bits[row, column]]
