"""Adam's whole loop, on packed parameters: for one thread or a team, alone or in a group.

A step has the stages below, and a *position* is step × `STAGES` + stage. A team takes a tile each
and adds their gradients in order, which gives the bits that one thread gets by adding as it goes.
"""

from typing import NamedTuple

from ...checks import Array
from ...jit import kernel
from ...parallel.shared_memory import Mailbox
from . import exchange, team
from .adam import gradient_factor, update
from .images import Images
from .kernels import Operands, pointers
from .layers import YES
from .memory import Memory, header_of, transpose_weights
from .outputs import LossSettings
from .pathwise import Critics
from .plan import TILE
from .tiles import loss_sums
from .vectors import at

STAGES = 6
DIFFERENTIATE, ADD_UP, POST, COLLECT, UPDATE, TRANSPOSE = range(STAGES)
HELPING = -1  # A helper gives this as its positions.
_SLICE = 2**15  # A task adds up or updates so many parameters.


class Steps(NamedTuple):
    """What a team shares, besides the network, the batch and a gradient for each tile."""

    edges: Array
    schedule: Array
    first_moment: Array
    second_moment: Array
    max_norm: float
    needs_sum: bool  # The gradient is clipped or exchanged.
    factor: Array  # It holds the present step's `gradient_factor`.
    board: Array
    yield_address: int


@kernel
def adam_steps(
    operands: Operands,
    images: Images | None,
    critics: Critics | None,
    settings: LossSettings,
    steps: Steps,
    mailbox: Mailbox,
    start: int,
    stop: int,
) -> int:
    """Lead from position ``start`` to ``stop``, and return the position that was reached.

    That is earlier if a rank is late. With `HELPING`, take tasks until dismissed instead.
    """
    memory, source = pointers(operands)
    board, gradient = at(steps.board, 0), memory.gradient
    header = header_of(memory.plan)
    slices = -(-header.trainable // _SLICE)
    is_shared = len(operands.gradient) > header.size  # A team has a gradient for each tile.
    is_in_group = len(mailbox.words) > 0
    # Unless something needs the whole sum first, a slice is added up while it is in the cache.
    adding = ADD_UP if steps.needs_sum else UPDATE
    position = start
    while True:
        task = team.claim(board)
        if task == team.NO_TASK and (start == HELPING or not team.is_finished(board)):
            if team.is_dismissed(board):
                return position
            team.lend_core(steps.yield_address)
            continue
        if task == team.NO_TASK and position == stop:
            return position

        subject = position if task == team.NO_TASK else board[team.SUBJECT]
        step, stage = subject // STAGES, subject % STAGES
        first, last = steps.edges[step], steps.edges[step + 1]
        tiles = -(-(last - first) // TILE) if is_shared else min(last - first, 1)
        numbers = at(steps.schedule, 3 * step)
        if task == team.NO_TASK:  # The leader does what cannot be shared, and offers the rest.
            if stage == DIFFERENTIATE:
                if tiles == 0:
                    for i in range(header.size):
                        gradient[i] = 0
                team.offer(board, position, tiles)
            elif stage == ADD_UP and stage == adding and tiles > 1:
                team.offer(board, position, slices)
            elif stage == POST and is_in_group:
                exchange.post(mailbox, gradient, header.size)
            elif stage == COLLECT and is_in_group:
                if not exchange.collect(mailbox, gradient, header.size, steps.yield_address):
                    return position
            elif stage == UPDATE:
                count, limit = header.trainable, steps.max_norm
                steps.factor[0] = gradient_factor(gradient, count, numbers, limit, source.scratch)
                team.offer(board, position, slices)
            elif stage == TRANSPOSE:
                transpose_weights(memory.plan, memory.packed, header.inner_transposes)
            position += 1
            continue

        if stage == DIFFERENTIATE:
            first += task * TILE
            last = min(first + TILE, last) if is_shared else last
            own = at(gradient, task * header.size)
            part = Memory(memory.plan, memory.packed, memory.work, own, memory.queue)
            loss_sums(part, source, images, critics, first, last, settings, YES)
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
        team.finish(board)


@kernel
def copy_parameters(
    plan: Array, runs: Array, source: Array, target: Array, packs: bool, transposes: int
) -> None:
    """Pack flat parameters and make so many transposes, or else unpack. They may be a prefix."""
    size = len(source) if packs else len(target)
    for run in range(len(runs) - 1):
        flat, packed = runs[run, 0], runs[run, 1]
        given = at(source, flat if packs else packed)
        written = at(target, packed if packs else flat)
        for i in range(min(runs[run + 1, 0], size) - flat):
            written[i] = given[i]
    transpose_weights(at(plan, 0), at(target, 0), transposes)
