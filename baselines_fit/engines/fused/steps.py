"""Adam's whole loop, on packed parameters: for one thread or several, alone or in a group.

A step has the stages below, and a *position* is step × `STAGES` + stage. Threads take a tile each
and add their gradients in order, which gives the bits that one thread gets by adding as it goes.
"""

from typing import NamedTuple

from ...checks import Array
from ...compiling.jit import kernel
from ...parallel.shared_memory import Mailbox
from . import exchange, task_queue
from .adam import gradient_factor, update
from .images import Images
from .kernels import Operands, pointers
from .layers import YES
from .memory import Memory, header_of, transpose_weights
from .plan import TILE
from .tiles import loss_sums
from .vectors import at

STAGES = 6
DIFFERENTIATE, ADD_UP, POST, COLLECT, UPDATE, TRANSPOSE = range(STAGES)
HELPING = -1  # A helper gives this as its positions.
_SLICE = 2**15  # A task adds up or updates so many parameters.


class AdamSteps(NamedTuple):
    """What a pool shares, besides the network, the batch and a gradient for each tile."""

    edges: Array
    schedule: Array
    first_moment: Array
    second_moment: Array
    max_norm: float
    needs_sum: bool  # The gradient is clipped or exchanged.
    factor: Array  # It holds the present step's `gradient_factor`.
    queue: Array
    yield_address: int


@kernel
def adam_steps(
    operands: Operands,
    images: Images | None,
    steps: AdamSteps,
    mailbox: Mailbox,
    start: int,
    stop: int,
) -> int:
    """Lead from position ``start`` to ``stop``, and return the position that was reached.

    That is earlier if a rank is late. With `HELPING`, take tasks until dismissed instead.
    """
    memory, source = pointers(operands)
    queue, gradient = at(steps.queue, 0), memory.gradient
    header = header_of(memory.plan)
    slices = -(-header.trainable // _SLICE)
    is_shared = (
        len(operands.gradient) > header.size
    )  # A pool of threads has a gradient for each tile.
    is_in_group = len(mailbox.words) > 0
    # Unless something needs the whole sum first, a slice is added up while it is in the cache.
    adding = ADD_UP if steps.needs_sum else UPDATE
    position = start
    while True:
        task = task_queue.claim(queue)
        if task == task_queue.NO_TASK and (start == HELPING or not task_queue.is_finished(queue)):
            if task_queue.is_dismissed(queue):
                return position
            task_queue.lend_core(steps.yield_address)
            continue
        if task == task_queue.NO_TASK and position == stop:
            return position

        subject = position if task == task_queue.NO_TASK else queue[task_queue.SUBJECT]
        step, stage = subject // STAGES, subject % STAGES
        first, last = steps.edges[step], steps.edges[step + 1]
        tiles = -(-(last - first) // TILE) if is_shared else min(last - first, 1)
        numbers = at(steps.schedule, 3 * step)
        if (
            task == task_queue.NO_TASK
        ):  # The leader does what cannot be shared, and offers the rest.
            if stage == DIFFERENTIATE:
                if tiles == 0:
                    for i in range(header.size):
                        gradient[i] = 0
                task_queue.offer(queue, position, tiles)
            elif stage == ADD_UP and stage == adding and tiles > 1:
                task_queue.offer(queue, position, slices)
            elif stage == POST and is_in_group:
                exchange.post(mailbox, gradient, header.size)
            elif stage == COLLECT and is_in_group:
                if not exchange.collect(mailbox, gradient, header.size, steps.yield_address):
                    return position
            elif stage == UPDATE:
                count, limit = header.trainable, steps.max_norm
                steps.factor[0] = gradient_factor(gradient, count, numbers, limit, source.scratch)
                task_queue.offer(queue, position, slices)
            elif stage == TRANSPOSE:
                transpose_weights(memory.plan, memory.packed, header.inner_transposes)
            position += 1
            continue

        if stage == DIFFERENTIATE:
            first += task * TILE
            last = min(first + TILE, last) if is_shared else last
            own = at(gradient, task * header.size)
            part = Memory(memory.plan, memory.packed, memory.work, own, memory.queue)
            loss_sums(part, source, images, first, last, YES)
        else:
            offset = task * _SLICE
            count = min(_SLICE, header.trainable - offset)
            total = at(gradient, offset)
            if stage == adding:
                for tile in range(1, tiles):
                    other = at(total, tile * header.size)
                    for i in range(count):
                        total[i] += other[i]
            if stage == UPDATE:
                moments = at(steps.first_moment, offset), at(steps.second_moment, offset)
                params = at(memory.packed, offset)
                update(params, moments[0], moments[1], total, count, numbers, steps.factor[0])
        task_queue.finish(queue)
