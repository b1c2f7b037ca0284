"""The one implementation of means and variances, within a process and across a group."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array, frozen
from ..parallel.group import ALONE, Group

_NO_WEIGHTS = frozen(np.zeros(0))
# Arrays of rows, side by side, and the rows' weights.
Chunks = Callable[[], Iterable[tuple[tuple[Array, ...], Array | None]]]


class Moments(NamedTuple):
    mean: Array
    var: Array
    weight: float


def kernel_ready(rows: Array) -> Array:
    """Rows as the kernels are compiled for them: read-only, C order, float32 or float64."""
    exact_in_float32 = rows.dtype.itemsize <= 2 or rows.dtype.char == "f"
    return frozen(np.ascontiguousarray(rows, np.float32 if exact_in_float32 else np.float64))


def _two_rounds(sums_about: Callable[[Array], Array], width: int, group: Group) -> Moments:
    """Moments from each rank's weighted sums, square sums and weight about a given centre.

    The first round finds the mean. The second sums about it, which loses no digits to a large
    offset and also corrects the mean's own rounding. With no rows the weight is 0.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        totals = group.allreduce(sums_about(np.zeros(width)))
        if (weight := float(totals[-1])) == 0:
            return Moments(np.zeros(width), np.zeros(width), 0.0)
        centre = totals[:width] / weight
        shift, squares = group.allreduce(sums_about(centre))[:-1].reshape(2, width) / weight
        var = squares - shift * shift
        var[var < 1e-9 * shift * shift] = 0.0  # All that a constant column leaves is rounding.
        return Moments(centre + shift, var, weight)


def column_moments(chunks: Chunks, width: int, group: Group = ALONE) -> Moments:
    """The weighted moments of each column, across the group."""
    return _two_rounds(lambda centre: _sums_about(centre, chunks), width, group)


def pooled(own: Moments, group: Group) -> Moments:
    """The moments of all ranks' rows together, from each one's own."""

    def sums_about(centre: Array) -> Array:
        offset = np.ravel(own.mean) - centre if own.weight else np.zeros_like(centre)
        return own.weight * np.concatenate([offset, np.ravel(own.var) + offset * offset, [1]])

    mean, var, weight = _two_rounds(sums_about, np.size(own.mean), group)
    return Moments(mean.reshape(np.shape(own.mean)), var.reshape(np.shape(own.mean)), weight)


def moments_of(rows: Array, group: Group = ALONE) -> Moments:
    """The moments of the columns of each rank's one unweighted matrix."""
    return column_moments(lambda: [((rows,), None)], rows.shape[1], group)


def _sums_about(centre: Array, chunks: Chunks) -> Array:
    from .kernels import add_column_sums

    width = len(centre)
    totals = np.zeros(2 * width + 1)
    sums, squares = totals[:width], totals[width:-1]
    for parts, weights in chunks():
        totals[-1] += len(parts[0]) if weights is None else weights.sum()
        weights = _NO_WEIGHTS if weights is None else frozen(weights)
        start = 0
        for part in parts:
            at = slice(start, start := start + part.shape[1])
            add_column_sums(kernel_ready(part), weights, centre[at], sums[at], squares[at])
    return totals


def update_mean_var_count_from_moments(
    mean: Any, var: Any, count: float, batch_mean: Any, batch_var: Any, batch_count: float
) -> tuple[Any, Any, float]:
    """The mean, variance and count of two sets of rows together (Chan, Golub and LeVeque)."""
    total = count + batch_count
    if batch_count == 0:
        return mean, var, total
    share, shift = batch_count / total, batch_mean - mean
    rest = count / total
    return (
        mean + share * shift,
        rest * var + share * batch_var + (rest * shift) * (share * shift),
        total,
    )


def merged(first: Moments, second: Moments) -> Moments:
    with np.errstate(over="ignore", invalid="ignore"):
        return Moments(*update_mean_var_count_from_moments(*first, *second))
