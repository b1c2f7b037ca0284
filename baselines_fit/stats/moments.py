"""The one implementation of means and variances, within a process and across a group."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array, frozen
from ..compiling.deferred import deferred_kernel
from ..data.batch import Batch
from ..parallel.group import ALONE, Group, gather

_NO_WEIGHTS = frozen(np.zeros(0))
_CHUNK_VALUES = 2**18


class Moments(NamedTuple):
    mean: Array
    var: Array
    weight: Any  # It is one number, or one for each column.


def kernel_ready(rows: Array) -> Array:
    """Return rows in the form that the kernels take: read-only, C order, float32 or float64."""
    exact_in_float32 = rows.dtype.itemsize <= 2 or rows.dtype.char == "f"
    return frozen(np.ascontiguousarray(rows, np.float32 if exact_in_float32 else np.float64))


def moments_from(sums_about: Callable[[Array], Array], width: int, group: Group) -> Moments:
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


def moments_of(rows: Array, group: Group = ALONE) -> Moments:
    """Return the moments of the columns of all ranks' rows, which count equally."""
    return moments_from(partial(centred_sums, rows), rows.shape[1], group)


def quartiles(values: Array, group: Group) -> Array:
    """Return the group's least values, its ranks' median outer quartiles, and its greatest."""
    own = np.full((4, values.shape[1]), np.nan)
    if rows := len(values):
        own = np.sort(values, axis=0)[[0, rows // 4, -1 - rows // 4, -1]]
    if group.size == 1:
        return own
    ranks = gather(group, own)
    ranks = ranks[~np.isnan(ranks[:, 0, 0])]
    lower, upper = np.median(ranks[:, 1:3], axis=0)
    return np.array([ranks[:, 0].min(axis=0), lower, upper, ranks[:, 3].max(axis=0)])


def batch_moments(batch: Batch, name: str, group: Group) -> Moments:
    """Return the group's moments of one column of a batch, by its ``weights`` if it has any."""
    width = batch.columns[name].shape[1]

    def sums_about(centre: Array) -> Array:
        totals = np.zeros(2 * width + 1)
        for chunk in batch.chunks():
            weights = chunk["weights"] if "weights" in chunk.columns else None
            totals += centred_sums(chunk[name], centre, weights)
        return totals

    return moments_from(sums_about, width, group)


def batch_mean(batch: Batch, values: Callable[[Batch], Array], width: int, group: Group) -> Array:
    """Return the group's weighted mean of a matrix that is computed chunk by chunk."""
    totals = np.zeros(width + 1)
    for chunk in batch.chunks():
        weights = chunk["weights"] if "weights" in chunk.columns else np.ones(len(chunk))
        totals += np.append(weights @ values(chunk), weights.sum(dtype=np.float64))
    totals = group.allreduce(totals)
    return totals[:-1] / totals[-1]


def pooled(own: Moments, group: Group) -> Moments:
    """Return the moments of all ranks' rows together, from each rank's own moments."""

    def sums_about(centre: Array) -> Array:
        offset = np.ravel(own.mean) - centre if own.weight else np.zeros_like(centre)
        return own.weight * np.concatenate([offset, np.ravel(own.var) + offset * offset, [1]])

    mean, var, weight = moments_from(sums_about, np.size(own.mean), group)
    return Moments(mean.reshape(np.shape(own.mean)), var.reshape(np.shape(own.mean)), weight)


def centred_sums(rows: Array, centre: Array, weights: Array | None = None) -> Array:
    """Return one rank's sums for `moments_from`."""
    width = len(centre)
    totals = np.zeros(2 * width + 1)
    totals[-1] = len(rows) if weights is None else weights.sum(dtype=np.float64)
    weights = _NO_WEIGHTS if weights is None else frozen(np.ascontiguousarray(weights, np.float64))
    step = max(1, _CHUNK_VALUES // max(width, 1))  # Rows of another dtype are copied.
    for start in range(0, len(rows), step):
        span = slice(start, start + step)
        _add_sums(kernel_ready(rows[span]), weights[span], centre, totals[:width], totals[width:-1])
    return totals


@deferred_kernel
def _add_sums(rows: Array, weights: Array, centre: Array, sums: Array, squares: Array) -> None:
    """NumPy takes several times as long on narrow rows. Empty weights stand for ones."""
    for row in range(rows.shape[0]):
        weight = weights[row] if len(weights) else 1.0
        for column in range(rows.shape[1]):
            offset = rows[row, column] - centre[column]
            sums[column] += weight * offset
            squares[column] += weight * offset * offset


def update_mean_var_count_from_moments(
    mean: Any, var: Any, count: float, batch_mean: Any, batch_var: Any, batch_count: float
) -> tuple[Any, ...]:
    """Merge the moments of two sets of rows, by the formula of Chan, Golub and LeVeque.

    Args:
        mean, var, count: The mean, the population variance and the number of the rows so far.
        batch_mean, batch_var, batch_count: The same for the rows to add.

    Returns:
        The mean, variance and count of both sets together. The arguments are not changed.
    """
    return tuple(merged(Moments(mean, var, count), Moments(batch_mean, batch_var, batch_count)))


def merged(old: Moments, batch: Moments) -> Moments:
    total = old.weight + batch.weight
    if batch.weight == 0:
        return old._replace(weight=total)
    old_share = old.weight / total
    batch_share = batch.weight / total
    with np.errstate(over="ignore", invalid="ignore"):
        shift = batch.mean - old.mean
        var_within = old_share * old.var + batch_share * batch.var
        var_between = (old_share * shift) * (batch_share * shift)
        return Moments(old.mean + batch_share * shift, var_within + var_between, total)
