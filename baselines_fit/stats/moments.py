"""The one implementation of means and variances, within a process and across a group."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array, frozen
from ..parallel.group import ALONE, Group

_NO_WEIGHTS = frozen(np.zeros(0))
# Such a function gives the rows a chunk at a time. A chunk is some matrices whose columns lie side
# by side, and the weights of their rows.
Chunks = Callable[[], Iterable[tuple[tuple[Array, ...], Array | None]]]


class Moments(NamedTuple):
    mean: Array
    var: Array
    weight: Any  # It is one number, or one for each column.


def kernel_ready(rows: Array) -> Array:
    """Return rows in the form that the kernels take: read-only, C order, float32 or float64."""
    exact_in_float32 = rows.dtype.itemsize <= 2 or rows.dtype.char == "f"
    return frozen(np.ascontiguousarray(rows, np.float32 if exact_in_float32 else np.float64))


def _two_rounds(sums_about: Callable[[Array], Array], width: int, group: Group) -> Moments:
    """Compute the group's moments from each rank's sums about a centre.

    ``sums_about(centre)`` gives the weighted sums, the square sums and the weight, in one vector.
    The first round finds the mean. The second sums about it, which loses no digits to a large
    offset and also corrects the mean's own rounding. With no rows the weight is 0.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        totals = group.allreduce(sums_about(np.zeros(width)))
        weight = float(totals[-1])
        if weight == 0:
            return Moments(np.zeros(width), np.zeros(width), 0.0)
        centre = totals[:width] / weight

        totals = group.allreduce(sums_about(centre))
        shift = totals[:width] / weight
        mean_squares = totals[width:-1] / weight
        var = mean_squares - shift * shift
        var[var < 1e-9 * shift * shift] = 0.0  # All that a constant column leaves is rounding.
        return Moments(centre + shift, var, weight)


def column_moments(chunks: Chunks, width: int, group: Group = ALONE) -> Moments:
    """Return the weighted moments of each column, across the group."""
    return _two_rounds(lambda centre: _sums_about(centre, chunks), width, group)


def pooled(own: Moments, group: Group) -> Moments:
    """Return the moments of all ranks' rows together, from each rank's own moments."""

    def sums_about(centre: Array) -> Array:
        offset = np.ravel(own.mean) - centre if own.weight else np.zeros_like(centre)
        return own.weight * np.concatenate([offset, np.ravel(own.var) + offset * offset, [1]])

    mean, var, weight = _two_rounds(sums_about, np.size(own.mean), group)
    return Moments(mean.reshape(np.shape(own.mean)), var.reshape(np.shape(own.mean)), weight)


def moments_of(rows: Array, group: Group = ALONE) -> Moments:
    """Return the moments of the columns of all ranks' rows, which count equally."""
    return column_moments(lambda: [((rows,), None)], rows.shape[1], group)


def _sums_about(centre: Array, chunks: Chunks) -> Array:
    from .kernels import add_column_sums

    width = len(centre)
    totals = np.zeros(2 * width + 1)
    sums = totals[:width]
    squares = totals[width:-1]
    for parts, weights in chunks():
        if weights is None:
            totals[-1] += len(parts[0])
            weights = _NO_WEIGHTS
        else:
            totals[-1] += weights.sum()
            weights = frozen(weights)
        start = 0
        for part in parts:
            columns = slice(start, start + part.shape[1])
            add_column_sums(
                kernel_ready(part), weights, centre[columns], sums[columns], squares[columns]
            )
            start = columns.stop
    return totals


def update_mean_var_count_from_moments(
    mean: Any, var: Any, count: float, batch_mean: Any, batch_var: Any, batch_count: float
) -> tuple[Any, Any, float]:
    """Merge the moments of two sets of rows, by the formula of Chan, Golub and LeVeque.

    Args:
        mean, var, count: The mean, the population variance and the number of the rows so far.
        batch_mean, batch_var, batch_count: The same for the rows to add.

    Returns:
        The mean, variance and count of both sets together. The arguments are not changed.
    """
    total = count + batch_count
    if batch_count == 0:
        return mean, var, total
    old_share = count / total
    batch_share = batch_count / total
    shift = batch_mean - mean
    new_mean = mean + batch_share * shift
    var_within = old_share * var + batch_share * batch_var
    var_between = (old_share * shift) * (batch_share * shift)
    return new_mean, var_within + var_between, total


def merged(first: Moments, second: Moments) -> Moments:
    with np.errstate(over="ignore", invalid="ignore"):
        return Moments(*update_mean_var_count_from_moments(*first, *second))
