"""How a fit subsamples its rows, and deals them into batches."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from ..batch import Batch
from ..optimizers.context import Context
from ..optimizers.descent import edges_of


def subsample(rows: Batch, share: float, rng: np.random.Generator) -> Batch:
    """Draw a share of the rows, with replacement."""
    if len(rows) == 0:
        return rows
    return rows.select(np.sort(rng.integers(len(rows), size=max(1, int(share * len(rows))))))


def batches(
    rows: Batch, size: int, in_order: bool, context: Context
) -> Iterator[tuple[Batch, Context]]:
    """Yield this rank's part of each batch, which has at most ``size`` rows over the group."""
    group, counts = context.group, context.counts
    parts = math.ceil(counts.sum() / size)
    if parts == 1:
        yield rows, context
        return
    order = None if in_order else context.rng.permutation(len(rows))
    edges = np.array([edges_of(counts, rank, parts, 0, parts) for rank in range(group.size)])
    for number, (starts, stops) in enumerate(pairwise(edges.T)):
        span = slice(starts[group.rank], stops[group.rank])
        batch = rows.select(span if order is None else np.sort(order[span]))
        progress = (number / parts, (number + 1) / parts)
        yield batch, context._replace(counts=stops - starts, progress=progress)
