"""What the losses work on: a tile's outputs, its targets, and float64 scratch for each row."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types

from ...compiling.jit import device
from .memory import Memory
from .plan import TILE, VECTOR_STD, Header
from .vectors import Pointer, at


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


class LossData(NamedTuple):
    """What a compiled loss reads besides the batch. `CompiledLoss` describes the parts."""

    numbers: Pointer
    plan: Pointer
    constants: Pointer
    room: Pointer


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
    memory: Memory
    out: Pointer
    indices: Pointer
    rows: int
    scratch: Scratch


def loss_signature(dtype: np.dtype) -> tuple[Any, ...]:
    """Return the types of ``loss(tile, targets, data)``, which every compiled loss has.

    It replaces the tile's outputs with the gradient in them, and adds to each row's ``loss`` and
    ``kl`` in the scratch.
    """
    floats, doubles = types.CPointer(from_dtype(dtype)), types.CPointer(types.float64)
    integers, flag = types.CPointer(types.int64), types.boolean
    record = types.BaseTuple.from_types
    header = record([types.int64] * len(Header._fields), Header)
    memory = record([integers, floats, floats, floats, integers], Memory)
    scratch = record([doubles] * len(Scratch._fields), Scratch)
    return (
        record([header, memory, floats, integers, types.int64, scratch], Tile),
        record([floats, floats, floats, floats, flag, flag], Targets),
        record([doubles, integers, floats, floats], LossData),
    )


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
