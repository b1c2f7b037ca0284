"""How rows are dealt into batches, and how an epoch's minibatches are drawn."""

from collections.abc import Iterator

import numpy as np

from ..checks import Array
from ..engines.base import Block
from .objective import Objective

_MAX_STEPS = 4096  # Per piece, so that a piece's bookkeeping does not grow with the data.


def edges_of(counts: Array, rank: int, parts: int, start: int, stop: int) -> Array:
    """Where parts ``start`` to ``stop`` begin among a rank's rows.

    The group's rows are dealt to the parts like cards, so that the parts are nearly equal on
    each rank and across the group.
    """
    numbers, first = np.arange(start, stop + 1), int(counts[:rank].sum())

    def dealt(rows: int) -> Array:
        return rows // parts * numbers + np.minimum(numbers, rows % parts)

    return dealt(first + int(counts[rank])) - dealt(first)


def epoch(
    objective: Objective, steps: int, replacement: bool, buffer: int | None
) -> Iterator[tuple[Block, Array, Array]]:
    """One epoch in pieces: a block, an order of its rows, and the edges of whole minibatches."""
    from .kernels import shuffled

    source, rng, rows = objective.source, objective.rng, len(objective.source)
    capacity = rows if source.whole is not None else buffer or source.part_rows

    def draw(count: int) -> Array:
        if replacement:
            return rng.integers(max(count, 1), size=count)
        shuffled(rng.random(count), order := np.empty(count, np.int64))
        return order

    order = draw(rows) if buffer is None else None
    waiting, read, step = np.zeros(0, np.int64), 0, 0
    while step < steps:
        ahead = min(steps, step + max(_MAX_STEPS, capacity * steps // max(rows, 1) + 1))
        edges = edges_of(objective.counts, objective.group.rank, steps, step, ahead)
        edges = edges[: max(2, np.searchsorted(edges, edges[0] + capacity, side="right"))]
        start, stop = int(edges[0]), int(edges[-1])
        step += len(edges) - 1
        if order is None:
            # Rows that fill no minibatch wait in the buffer, and are shuffled with the next ones.
            end = min(rows, max(stop, start + capacity))
            pool = np.concatenate([waiting, np.arange(read, end)])
            block = source.take(pool if len(waiting) else slice(read, end))
            drawn, read = draw(len(pool)), end
            waiting = pool[stop - start :] if replacement else np.sort(pool[drawn[stop - start :]])
            yield block, drawn[: stop - start], edges - start
        elif source.whole is None:
            yield source.take(order[start:stop]), np.arange(stop - start), edges - start
        else:
            yield source.whole, order, edges
