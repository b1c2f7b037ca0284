"""The Python side of Adam's compiled loop: its team of threads, its group and any critics."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...checks import Array
from ...jit import compiled_for
from ...networks.layers import Dense
from ...parallel.group import Group
from ...parallel.shared_memory import Mailbox, SharedMemoryGroup
from ...parallel.threads import run_tasks
from ..aligned import aligned_zeros
from ..soft_value import SoftValue
from . import team
from .pathwise import Critics, room_for
from .plan import TILE, Header
from .steps import DIFFERENTIATE, HELPING, POST, STAGES, Steps, adam_steps

CALL_FLOP = 2e9  # A kernel returns to Python this often, so that Ctrl-C is heard.
# With less work than this, a step is not worth sharing out, or a thread worth starting.
TEAM_STEP_FLOP = 2e7
_TEAM_FLOP = 2e8
_MOST_GRADIENT_VALUES = 2**25
NO_MAILBOX = {
    dtype: Mailbox(np.zeros(0, np.int64), np.zeros((0, 0, 0), dtype), 0, 0)
    for dtype in ("float32", "float64")
}


def critics_of(loss: SoftValue, actor: Any) -> Critics | None:
    """Return the critics of a `SoftValue` as this fused engine's loop takes them, if it can."""
    if actor.layout.stem or actor.network.std_kind != "shared":
        return None
    critic: Any = loss.value.engine
    first, *others = critic.network.mean
    is_alike = type(critic) is type(actor) and critic.dtype == actor.dtype
    if not (is_alike and isinstance(first, Dense) and others):
        return None
    actions = actor.network.outputs
    shapes = critic.network.inputs, critic.network.outputs, loss.action_scale.shape
    if shapes != (actor.network.inputs + actions, 1, (actions,)):  # The kernels check no bounds.
        raise ValueError(f"the critics' inputs, outputs and scale do not fit the policy: {shapes}")
    packed = aligned_zeros(2 * critic.layout.packed_size, actor.dtype).reshape(2, -1)
    for own, params in zip(packed, loss.value.params, strict=True):
        own[:] = critic.pack(params, with_transposes=True)
    no_room = np.zeros(0, actor.dtype)
    numbers = loss.action_scale.astype(actor.dtype), float(loss.value.pessimism), float(loss.alpha)
    return Critics(critic.layout.plan, packed, no_room, no_room, *numbers)


def with_own_room(critics: Critics | None) -> Critics | None:
    """Give one thread its workspace and its room."""
    if critics is None:
        return None
    header = Header(*critics.plan[: len(Header._fields)].tolist())
    sizes = header.workspace, room_for(len(critics.action_scale))
    work, room = (aligned_zeros(size, critics.packed.dtype) for size in sizes)
    return critics._replace(work=work, room=room)


def team_size(sizes: Array, row_flop: float, gradient_size: int, threads: int) -> int:
    """Return the threads that minibatches of these sizes can use, with a gradient for each tile."""
    tiles = math.ceil(sizes.max() / TILE)
    is_worth_it = sizes.max() * row_flop >= TEAM_STEP_FLOP and sizes.sum() * row_flop >= _TEAM_FLOP
    has_room = tiles * gradient_size <= _MOST_GRADIENT_VALUES
    return min(threads, tiles) if is_worth_it and has_room and team.YIELD_ADDRESS else 1


def take_steps(
    members: Sequence[tuple[Any, ...]],
    steps: Steps,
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
    arguments = [(*member, steps, mailbox or NO_MAILBOX[gradient.dtype.name]) for member in members]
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

    dismiss = partial(team.dismiss, steps.board)
    run_tasks(lambda: take_part, len(members), len(members), dismiss)
