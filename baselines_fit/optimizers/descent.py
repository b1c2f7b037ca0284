"""The one driver of Adam. A caller chooses the rows' order, and this takes the steps."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..engines.adam import ADAM_BETAS, AdamState, Minibatches
from ..engines.base import Engine
from ..engines.losses import Loss
from .context import OPTIMIZER_PREFIX, Context, State

EPSILON = 1e-8
FIRST_MOMENT = OPTIMIZER_PREFIX + "first_moment"
SECOND_MOMENT = OPTIMIZER_PREFIX + "second_moment"
STEPS = OPTIMIZER_PREFIX + "steps"


class Schedule(NamedTuple):
    """Each epoch deals a context's rows to ``steps`` minibatches. The rate changes linearly."""

    steps: int
    epochs: int
    first_rate: float
    final_rate: float
    max_norm: float = math.inf


def adam_entries(size: int, dtype: str) -> State:
    """Return what Adam adds to a new model's state, for this many trainable parameters."""
    zeros = np.zeros(size, dtype)
    return {FIRST_MOMENT: zeros, SECOND_MOMENT: zeros, STEPS: np.array(0, np.int64)}


def descend(
    engine: Engine,
    loss: Loss,
    state: State,
    rows: Batch | Iterable[tuple[Batch, Array]],
    schedule: Schedule,
    context: Context,
) -> State:
    """Return the state after Adam's steps, each on the mean loss over the whole group's minibatch.

    ``rows`` is this rank's rows of all the epochs, in the order to train on. Rows that are too many
    for that come in pieces instead, each with the edges of its minibatches.
    """
    group = context.group
    steps, epochs, first_rate, final_rate, max_norm = schedule
    if isinstance(rows, Batch):
        sizes = np.diff(edges_of(context.counts, group.rank, steps, 0, steps))
        rows = [(rows, np.append(0, np.tile(sizes, epochs).cumsum()))]
    least_size, larger_steps = divmod(int(context.counts.sum()), steps)

    def pieces() -> Iterator[Minibatches]:
        done = 0
        for batch, edges in rows:
            numbers = np.arange(done, done + len(edges) - 1)
            done += len(numbers)
            sizes = least_size + (numbers % steps < larger_steps)
            rates = first_rate + (final_rate - first_rate) * numbers / (epochs * steps)
            yield Minibatches(batch, edges, step_sizes(sizes, rates, state[STEPS] + numbers))

    engine = context.watcher(engine) if context.watcher else engine
    start = AdamState(state["params"], state[FIRST_MOMENT], state[SECOND_MOMENT])
    result = engine.descend(start, pieces(), loss, max_norm, group, context.threads)
    entries = dict(zip(("params", FIRST_MOMENT, SECOND_MOMENT), result, strict=True))
    return {**state, **entries, STEPS: np.asarray(state[STEPS] + epochs * steps)}


def step_sizes(
    sizes: Array,
    rates: Array | float,
    done: Array,
    betas: tuple[float, float] = ADAM_BETAS,
    epsilon: float = EPSILON,
) -> Array:
    """Return the `Minibatches.schedule` of steps that come after so many others."""
    first, second = 1 - np.reshape(betas, (2, 1)) ** (done + 1.0)
    return np.stack([sizes, rates * np.sqrt(second) / first, epsilon * np.sqrt(second)], axis=1)


def edges_of(counts: Array, rank: int, parts: int, start: int, stop: int) -> Array:
    """Return where parts ``start`` to ``stop``, both included, begin among a rank's rows.

    The group's rows are dealt to the parts like cards, so that the parts are nearly equal on
    each rank and across the group.
    """
    numbers = np.arange(start, stop + 1)
    rows = np.array([[counts[:rank].sum()], [counts[: rank + 1].sum()]])
    before_rank, through_rank = rows // parts * numbers + np.minimum(numbers, rows % parts)
    return through_rank - before_rank
