"""What the losses work on: a tile's outputs, its targets, and float64 scratch for each row."""

import math
from typing import NamedTuple

from ...jit import device
from .memory import Memory
from .plan import TILE, VECTOR_STD, Header
from .vectors import Pointer, at


class LossSettings(NamedTuple):
    """A `Loss` as Numba can take it. Every loss has this one type, so none compiles anew."""

    surrogate: bool
    kl_penalty: float
    clip: float
    entropy: float


class Targets(NamedTuple):
    """A batch's columns other than its inputs. Those that it lacks must not be read.

    ``y`` holds the targets or the actions.
    """

    y: Pointer
    weights: Pointer
    advantages: Pointer
    old_outputs: Pointer
    has_weights: bool
    has_old_outputs: bool


class Scratch(NamedTuple):
    """One float64 for each row of the tile. From ``y`` to ``old_variance``, it is for one output.

    ``gradient_scale`` multiplies the gradient of -log p. For the likelihood it is the row's weight.
    For the surrogate, `surrogate_of_row` sets it.
    """

    weight: Pointer
    gradient_scale: Pointer
    y: Pointer
    log_std: Pointer
    precision: Pointer
    old_mean: Pointer
    old_log_std: Pointer
    old_variance: Pointer
    loss: Pointer
    kl: Pointer


SCRATCH_SIZE = TILE * len(Scratch._fields)


class Tile(NamedTuple):
    """A tile after its forward pass.

    Output ``o`` of row ``r`` is ``out[o * TILE + r]``, and the log stds follow the means. The row's
    place in the columns is ``indices[r]``.
    """

    header: Header
    choice_edges: Pointer
    packed: Pointer
    out: Pointer
    indices: Pointer
    rows: int
    scratch: Scratch


@device
def raw_output(memory: Memory, header: Header, row: int, column: int) -> float:
    """Return one of a tile's outputs after the forward pass. A log std is not yet floored."""
    if column >= header.outputs and header.std == VECTOR_STD:
        return memory.packed[header.log_std + column - header.outputs]
    return memory.work[header.out + column * TILE + row]


@device
def scratch_in(buffer: Pointer) -> Scratch:
    return Scratch(
        weight=buffer,
        gradient_scale=at(buffer, TILE),
        y=at(buffer, 2 * TILE),
        log_std=at(buffer, 3 * TILE),
        precision=at(buffer, 4 * TILE),
        old_mean=at(buffer, 5 * TILE),
        old_log_std=at(buffer, 6 * TILE),
        old_variance=at(buffer, 7 * TILE),
        loss=at(buffer, 8 * TILE),
        kl=at(buffer, 9 * TILE),
    )


@device
def surrogate_of_row(
    tile: Tile, targets: Targets, row: int, log_ratio: float, clip: float
) -> float:
    """Return a row's weighted, clipped surrogate loss, and set its gradient scale.

    That is weight × advantage × p / p_old, since the gradient of p is p ∇ log p. It is 0 once the
    ratio has passed the clip in the direction that the advantage favours.
    """
    advantage = tile.scratch.weight[row] * targets.advantages[tile.indices[row]]
    ratio = math.exp(log_ratio)
    if advantage > 0 and ratio > 1 + clip:
        tile.scratch.gradient_scale[row] = 0.0
        return -advantage * (1 + clip)
    if advantage < 0 and ratio < 1 - clip:
        tile.scratch.gradient_scale[row] = 0.0
        return -advantage * (1 - clip)
    tile.scratch.gradient_scale[row] = advantage * ratio
    return -advantage * ratio
