"""The fused loops, which add up a loss or a Fisher product over rows. They release the GIL."""

from typing import NamedTuple

from ...checks import Array
from ...compiling.jit import device, kernel
from .images import Images
from .memory import Memory
from .outputs import LossData, Targets
from .plan import TILE
from .tiles import Source, fisher_sums, loss_sums
from .vectors import at

# Tiles add their gradients in the working precision over this many rows, then go into float64.
SPAN = 16 * TILE
_NEAR_VALUES = 2**18  # Prefetching costs more than it saves on inputs no larger than this.


class LossOperands(NamedTuple):
    """A `CompiledLoss` as Numba can take it."""

    address: int
    numbers: Array
    plan: Array
    constants: Array
    room: Array


class Operands(NamedTuple):
    """A network and a batch as Numba can take them. A column that the batch lacks has no rows."""

    plan: Array
    packed: Array
    x: Array
    y: Array
    weights: Array
    advantages: Array
    old_outputs: Array
    loss: LossOperands
    order: Array  # If it is empty, the rows are read as they lie.
    # One thread writes to these.
    work: Array
    gradient: Array
    queue: Array
    indices: Array
    scratch: Array


@device
def pointers(given: Operands) -> tuple[Memory, Source]:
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
    loss = given.loss
    return memory, Source(
        x=at(given.x, 0),
        targets=targets,
        loss_address=loss.address,
        loss_data=LossData(
            at(loss.numbers, 0), at(loss.plan, 0), at(loss.constants, 0), at(loss.room, 0)
        ),
        order=at(given.order, 0),
        order_length=len(given.order),
        is_far=given.x.size > _NEAR_VALUES,
        indices=at(given.indices, 0),
        scratch=at(given.scratch, 0),
    )


@kernel
def add_sums(
    operands: Operands, images: Images | None, start: int, stop: int, chunk: int, totals: Array
) -> None:
    """Add to ``totals`` the loss, the KL and, if it has room, the packed gradient.

    It has a row for each ``chunk`` of positions, which is a whole number of spans.
    """
    memory, source = pointers(operands)
    gradient_size = totals.shape[1] - 2
    for span_start in range(start, stop, SPAN):
        span_stop = min(span_start + SPAN, stop)
        loss, kl = loss_sums(memory, source, images, span_start, span_stop, gradient_size > 0)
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
    totals: Array,
    direction: Array,
) -> None:
    """Add to each chunk's row of ``totals`` its Fisher matrices times ``direction``, packed."""
    memory, source = pointers(operands)
    for span_start in range(start, stop, SPAN):
        span_stop = min(span_start + SPAN, stop)
        fisher_sums(memory, source, images, span_start, span_stop, at(direction, 0))
        total = at(totals, span_start // chunk * totals.shape[1])
        for i in range(totals.shape[1]):
            total[i] += memory.gradient[i]
