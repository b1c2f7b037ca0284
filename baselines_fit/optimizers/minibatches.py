"""How rows are dealt into batches, and how an epoch's minibatches are drawn."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..engines.base import Block
from .objective import Objective

# A piece is planned this many steps ahead, so that its bookkeeping does not grow with the data.
_STEPS_AHEAD = 4096


class Piece(NamedTuple):
    """Some minibatches, of which number k is the block's rows ``order[edges[k]:edges[k+1]]``."""

    block: Block
    order: Array
    edges: Array


def edges_of(counts: Array, rank: int, parts: int, start: int, stop: int) -> Array:
    """Return where parts ``start`` to ``stop``, both included, begin among a rank's rows.

    The group's rows are dealt to the parts like cards, so that the parts are nearly equal on
    each rank and across the group.
    """
    numbers = np.arange(start, stop + 1)

    def dealt_before_each_part(rows: int) -> Array:
        return rows // parts * numbers + np.minimum(numbers, rows % parts)

    rows_before_rank = int(counts[:rank].sum())
    rows_through_rank = rows_before_rank + int(counts[rank])
    return dealt_before_each_part(rows_through_rank) - dealt_before_each_part(rows_before_rank)


def epochs(
    objective: Objective, count: int, steps: int, replacement: bool, buffer: int | None
) -> Iterator[Piece]:
    """Yield ``count`` epochs of ``steps`` minibatches each. Where they can, they are one piece."""
    source = objective.source
    if source.whole is None or buffer is not None or count == 1:
        for _ in range(count):
            yield from _epoch(objective, steps, replacement, buffer)
        return
    rows = len(source)
    order = np.concatenate([_draw(rows, replacement, objective.rng) for _ in range(count)])
    starts = edges_of(objective.counts, objective.group.rank, steps, 0, steps - 1)
    all_starts = rows * np.arange(count)[:, None] + starts
    yield Piece(source.whole, order, np.append(all_starts, count * rows))


def _epoch(
    objective: Objective, steps: int, replacement: bool, buffer: int | None
) -> Iterator[Piece]:
    """Yield one epoch of ``steps`` minibatches, in pieces that fit in memory."""
    source = objective.source
    capacity = len(source) if source.whole is not None else buffer or source.part_rows
    if buffer is not None:
        yield from _buffered_epoch(objective, steps, replacement, capacity)
        return
    order = _draw(len(source), replacement, objective.rng)
    for edges in _edges_of_pieces(objective, steps, capacity):
        if source.whole is not None:
            yield Piece(source.whole, order, edges)
        else:
            positions = order[edges[0] : edges[-1]]
            yield Piece(source.take(positions), np.arange(len(positions)), edges - edges[0])


def _buffered_epoch(
    objective: Objective, steps: int, replacement: bool, capacity: int
) -> Iterator[Piece]:
    """Read the rows in order, and shuffle them within a buffer of ``capacity`` rows.

    Rows that fill no minibatch wait in the buffer, and are shuffled with the next ones.
    """
    source = objective.source
    waiting = np.zeros(0, np.int64)
    next_row = 0
    for edges in _edges_of_pieces(objective, steps, capacity):
        start = int(edges[0])
        used = int(edges[-1]) - start
        end = min(len(source), start + max(used, capacity))
        pool = np.concatenate([waiting, np.arange(next_row, end)])
        block = source.take(pool if len(waiting) else slice(next_row, end))
        next_row = end
        order = _draw(len(pool), replacement, objective.rng)
        waiting = pool[used:] if replacement else np.sort(pool[order[used:]])
        yield Piece(block, order[:used], edges - start)


def _edges_of_pieces(objective: Objective, steps: int, capacity: int) -> Iterator[Array]:
    """Yield the edges of as many minibatches as fit in ``capacity`` rows, and of at least one."""
    steps_that_fit = capacity * steps // max(len(objective.source), 1) + 1
    step = 0
    while step < steps:
        stop = min(steps, step + max(_STEPS_AHEAD, steps_that_fit))
        edges = edges_of(objective.counts, objective.group.rank, steps, step, stop)
        edges_that_fit = np.searchsorted(edges, edges[0] + capacity, side="right")
        edges = edges[: max(2, edges_that_fit)]
        step += len(edges) - 1
        yield edges


def _draw(count: int, replacement: bool, rng: np.random.Generator) -> Array:
    """Draw ``count`` positions below ``count``."""
    from .kernels import shuffled

    if replacement:
        return rng.integers(max(count, 1), size=count)
    order = np.empty(count, np.int64)
    shuffled(rng.random(count), order)
    return order
