"""The Python side of Adam's compiled loop: its pool of threads, and its group."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...checks import Array
from ...compiling.jit import compiled_for
from ...parallel.group import Group
from ...parallel.shared_memory import Mailbox, SharedMemoryGroup
from ...parallel.threads import run_tasks
from . import task_queue
from .plan import TILE
from .steps import DIFFERENTIATE, HELPING, POST, STAGES, AdamSteps, adam_steps

CALL_FLOP = 2e9  # A kernel returns to Python this often, so that Ctrl-C is heard.
# With less work than this, a step is not worth sharing out, or a thread worth starting.
_POOL_STEP_FLOP = 2e7
_POOL_FLOP = 2e8
_MOST_GRADIENT_VALUES = 2**25
_NO_MAILBOX = {
    dtype: Mailbox(np.zeros(0, np.int64), np.zeros((0, 0, 0), dtype), 0, 0)
    for dtype in ("float32", "float64")
}


def pool_size(sizes: Array, row_flop: float, gradient_size: int, threads: int) -> int:
    """Return the threads that minibatches of these sizes can use, with a gradient for each tile."""
    tiles = math.ceil(sizes.max() / TILE)
    is_worth_it = sizes.max() * row_flop >= _POOL_STEP_FLOP and sizes.sum() * row_flop >= _POOL_FLOP
    has_room = tiles * gradient_size <= _MOST_GRADIENT_VALUES
    return min(threads, tiles) if is_worth_it and has_room and task_queue.YIELD_ADDRESS else 1


def take_steps(
    members: Sequence[tuple[Any, ...]],
    steps: AdamSteps,
    gradient: Array,
    group: Group,
    step_flop: float,
    differentiate: Callable[[int], Array] | None,
) -> None:
    """Take all the steps. Each member is a thread's own arguments of `adam_steps`.

    ``differentiate`` gives a step's gradient in the place of the loop's own.
    """
    count = len(steps.schedule)
    mailbox = group.mailbox(gradient) if isinstance(group, SharedMemoryGroup) else None
    arguments = [
        (*member, steps, mailbox or _NO_MAILBOX[gradient.dtype.name]) for member in members
    ]
    is_whole = differentiate is None and (group.size == 1 or mailbox is not None)
    # Finding the arguments' types at each of many calls would be too slow.
    loop = adam_steps if is_whole else compiled_for(adam_steps, *arguments[0], 0, 0)

    def run(start: int, stop: int) -> None:
        while (start := loop(*arguments[0], start, stop)) < stop:
            group.wait_for_others()  # type: ignore[attr-defined]

    def lead() -> None:
        if is_whole:
            at_once = math.ceil(CALL_FLOP / step_flop)
            for step in range(0, count, at_once):
                run(STAGES * step, STAGES * min(step + at_once, count))
            return
        for step in range(count):
            # One call makes the update of the step before, and finds this step's gradient.
            pending_update = max(0, STAGES * (step - 1) + POST)
            run(pending_update, STAGES * step + (DIFFERENTIATE if differentiate else POST))
            if differentiate is not None:
                gradient[:] = differentiate(step)
            if group.size > 1 and mailbox is None:
                gradient[:] = group.allreduce(gradient)
        run(STAGES * (count - 1) + POST, STAGES * count)

    def take_part(member: int) -> None:
        if member > 0:
            loop(*arguments[member], HELPING, HELPING)
        else:
            lead()
            dismiss()  # This thread goes on to play any helper that could not start.

    dismiss = partial(task_queue.dismiss, steps.queue)
    run_tasks(lambda: take_part, len(members), len(members), dismiss)
