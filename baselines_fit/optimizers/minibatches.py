"""The order of `AdamOptimizer`'s epochs, for rows that fit in memory and rows that do not."""

from collections.abc import Iterator

import numpy as np

from ..checks import Array
from ..compiling.deferred import deferred_kernel
from ..data.batch import Batch
from .descent import edges_of
from .objective import Objective

# A piece is planned this many steps ahead, so that its bookkeeping does not grow with the data.
_STEPS_AHEAD = 4096


def epochs(
    objective: Objective, count: int, steps: int, replacement: bool, buffer: int | None
) -> Batch | Iterator[tuple[Batch, Array]]:
    """Return ``count`` epochs of ``steps`` minibatches each, as `descend` takes them."""
    if objective.prepare is None:
        order = _draw(len(objective.batch), replacement, objective.context.rng, count)
        return objective.batch.select(order)
    epoch = _shuffled_epoch if buffer is None else _buffered_epoch
    capacity = buffer or objective.part_rows
    return (piece for _ in range(count) for piece in epoch(objective, steps, replacement, capacity))


def _shuffled_epoch(
    objective: Objective, steps: int, replacement: bool, capacity: int
) -> Iterator[tuple[Batch, Array]]:
    order = _draw(len(objective.batch), replacement, objective.context.rng)
    for edges in _edges_of_pieces(objective, steps, capacity):
        yield objective.take(order[edges[0] : edges[-1]]), edges - edges[0]


def _buffered_epoch(
    objective: Objective, steps: int, replacement: bool, capacity: int
) -> Iterator[tuple[Batch, Array]]:
    """Read the rows in order, and shuffle them within a buffer of ``capacity`` rows.

    Rows that fill no minibatch wait in the buffer, and are shuffled with the next ones.
    """
    waiting = np.zeros(0, np.int64)
    next_row = 0
    for edges in _edges_of_pieces(objective, steps, capacity):
        start = int(edges[0])
        used = int(edges[-1]) - start
        end = min(len(objective.batch), start + max(used, capacity))
        pool = np.concatenate([waiting, np.arange(next_row, end)])
        batch = objective.take(pool if len(waiting) else slice(next_row, end))
        next_row = end
        order = _draw(len(pool), replacement, objective.context.rng)
        waiting = pool[used:] if replacement else np.sort(pool[order[used:]])
        yield batch.select(order[:used]), edges - start


def _edges_of_pieces(objective: Objective, steps: int, capacity: int) -> Iterator[Array]:
    """Yield the edges of as many minibatches as fit in ``capacity`` rows, and of at least one."""
    context = objective.context
    steps_that_fit = capacity * steps // max(len(objective.batch), 1) + 1
    step = 0
    while step < steps:
        stop = min(steps, step + max(_STEPS_AHEAD, steps_that_fit))
        edges = edges_of(context.counts, context.group.rank, steps, step, stop)
        edges_that_fit = np.searchsorted(edges, edges[0] + capacity, side="right")
        edges = edges[: max(2, edges_that_fit)]
        step += len(edges) - 1
        yield edges


def _draw(count: int, replacement: bool, rng: np.random.Generator, times: int = 1) -> Array:
    """Draw ``count`` positions below ``count``, so many times."""
    if replacement:
        return rng.integers(max(count, 1), size=times * count)
    orders = np.empty((times, count), np.int64)
    for order in orders:
        _shuffle(rng.random(count), order)
    return orders.ravel()


@deferred_kernel
def _shuffle(uniforms: Array, order: Array) -> None:
    """The inside-out Fisher-Yates shuffle. NumPy's own took a twentieth of an Adam epoch."""
    for place in range(len(order)):
        other = min(int(uniforms[place] * (place + 1)), place)
        order[place] = order[other]
        order[other] = place
