"""The fused loops, which Python calls to train with the library's losses. They release the GIL."""

from typing import NamedTuple

from ...checks import Array
from ...jit import device, kernel
from .adam import update
from .images import Images
from .memory import Memory, header_of, transpose_weights
from .outputs import LossSettings, Targets
from .plan import TILE
from .tiles import Source, fisher_sums, loss_sums
from .vectors import at

# Tiles add their gradients in the working precision over this many rows, then go into float64.
SPAN = 16 * TILE
_NEAR_VALUES = 2**18  # Prefetching costs more than it saves on inputs no larger than this.


class Operands(NamedTuple):
    """A network and a batch as Numba can take them. A column that the batch lacks has no rows."""

    plan: Array
    packed: Array
    x: Array
    y: Array
    weights: Array
    advantages: Array
    old_outputs: Array
    order: Array  # If it is empty, the rows are read as they lie.
    # One thread writes to these.
    work: Array
    gradient: Array
    queue: Array
    indices: Array
    scratch: Array


@device
def _pointers(given: Operands) -> tuple[Memory, Source]:
    memory = Memory(
        plan=at(given.plan, 0),
        packed=at(given.packed, 0),
        work=at(given.work, 0),
        gradient=at(given.gradient, 0),
        queue=at(given.queue, 0),
    )
    targets = Targets(
        y=at(given.y, 0),
        weights=at(given.weights, 0),
        advantages=at(given.advantages, 0),
        old_outputs=at(given.old_outputs, 0),
        has_weights=len(given.weights) > 0,
        has_old_outputs=len(given.old_outputs) > 0,
    )
    return memory, Source(
        x=at(given.x, 0),
        targets=targets,
        order=at(given.order, 0),
        order_length=len(given.order),
        is_far=given.x.size > _NEAR_VALUES,
        indices=at(given.indices, 0),
        scratch=at(given.scratch, 0),
    )


@kernel
def refresh_transposes(plan: Array, packed: Array) -> None:
    transpose_weights(at(plan, 0), at(packed, 0), header_of(at(plan, 0)).inner_transposes)


@kernel
def add_sums(
    operands: Operands,
    images: Images | None,
    start: int,
    stop: int,
    chunk: int,
    settings: LossSettings,
    totals: Array,
) -> None:
    """Add to ``totals`` the loss, the KL and, if it has room, the packed gradient.

    It has a row for each ``chunk`` of positions, which is a whole number of spans.
    """
    memory, source = _pointers(operands)
    gradient_size = totals.shape[1] - 2
    for span_start in range(start, stop, SPAN):
        span_stop = min(span_start + SPAN, stop)
        loss, kl = loss_sums(
            memory, source, images, span_start, span_stop, settings, gradient_size > 0
        )
        total = at(totals, span_start // chunk * totals.shape[1])
        total[0] += loss
        total[1] += kl
        for i in range(gradient_size):
            total[2 + i] += memory.gradient[i]


@kernel
def add_fisher_product(
    operands: Operands,
    images: Images | None,
    start: int,
    stop: int,
    chunk: int,
    direction: Array,
    totals: Array,
) -> None:
    """Add to each chunk's row of ``totals`` its Fisher matrices times ``direction``, packed."""
    memory, source = _pointers(operands)
    for span_start in range(start, stop, SPAN):
        span_stop = min(span_start + SPAN, stop)
        fisher_sums(memory, source, images, span_start, span_stop, at(direction, 0))
        total = at(totals, span_start // chunk * totals.shape[1])
        for i in range(totals.shape[1]):
            total[i] += memory.gradient[i]


@kernel
def adam_steps(
    operands: Operands,
    images: Images | None,
    edges: Array,
    schedule: Array,
    first_moment: Array,
    second_moment: Array,
    settings: LossSettings,
    max_norm: float,
    start: int,
    stop: int,
) -> None:
    """Take half-steps ``start`` to ``stop``. Number 2k differentiates step k, and 2k + 1 updates.

    A group reduces the gradient in between.
    """
    memory, source = _pointers(operands)
    packed, gradient = memory.packed, memory.gradient
    for half_step in range(start, stop):
        step = half_step // 2
        differentiate = half_step % 2 == 0
        if differentiate:
            # Given the literal True, Numba would compile `loss_sums` a second time.
            loss_sums(memory, source, images, edges[step], edges[step + 1], settings, differentiate)
        else:
            numbers = at(schedule, 3 * step)
            update(packed, first_moment, second_moment, gradient, numbers, max_norm, source.scratch)
            transpose_weights(memory.plan, packed, header_of(memory.plan).inner_transposes)
