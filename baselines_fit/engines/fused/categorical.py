"""The surrogate and the Fisher matrix of a network that gives categorical distributions.

The distributions are independent, and each has a run of the outputs as its logits.
"""

import math

from ...compiling.jit import device
from ...networks.categorical import MASKED
from .memory import choice_edges_of
from .outputs import LossData, Targets, Tile, surrogate_of_row
from .plan import TILE
from .vectors import Pointer, at


@device
def _log_sum_exp(logits: Pointer, start: int, stop: int, stride: int) -> float:
    largest = -math.inf
    for output in range(start, stop):
        largest = max(largest, logits[output * stride])
    total = 0.0
    for output in range(start, stop):
        total += math.exp(logits[output * stride] - largest)
    return largest + math.log(total)


@device
def _choice_count(tile: Tile) -> int:
    count = 1
    while choice_edges_of(tile.memory.plan)[count] < tile.header.outputs:
        count += 1
    return count


@device
def mask_logits(tile: Tile, targets: Targets) -> None:
    """Rule out the choices that the old outputs rule out."""
    for row in range(tile.rows if targets.has_old_outputs else 0):
        old_logits = at(targets.old_outputs, tile.indices[row] * tile.header.outputs)
        for output in range(tile.header.outputs):
            if old_logits[output] == MASKED:
                tile.out[output * TILE + row] = MASKED


def categorical_surrogate(tile: Tile, targets: Targets, data: LossData) -> None:
    """`Surrogate`. Its numbers are the KL's penalty, the clip and the entropy's weight."""
    kl_penalty, clip, entropy_weight = data.numbers[0], data.numbers[1], data.numbers[2]
    outputs, scratch = tile.header.outputs, tile.scratch
    edges = choice_edges_of(tile.memory.plan)
    choices = _choice_count(tile)
    mask_logits(tile, targets)
    for row in range(tile.rows):
        logits = at(tile.out, row)
        old_logits = at(targets.old_outputs, tile.indices[row] * outputs)
        y = at(targets.y, tile.indices[row] * outputs)

        log_ratio = 0.0
        for choice in range(choices):
            log_ratio += _log_sum_exp(old_logits, edges[choice], edges[choice + 1], 1)
            log_ratio -= _log_sum_exp(logits, edges[choice], edges[choice + 1], TILE)
        for output in range(outputs):
            log_ratio += y[output] * (logits[output * TILE] - old_logits[output])
        scratch.loss[row] += surrogate_of_row(tile, targets, row, log_ratio, clip)
        for choice in range(choices):
            entropy, kl = _one_choice(tile, row, old_logits, y, choice, kl_penalty, entropy_weight)
            scratch.loss[row] -= scratch.weight[row] * entropy_weight * entropy
            scratch.kl[row] += scratch.weight[row] * kl


@device
def _one_choice(
    tile: Tile,
    row: int,
    old_logits: Pointer,
    y: Pointer,
    choice: int,
    kl_penalty: float,
    entropy_weight: float,
) -> tuple[float, float]:
    """Return one distribution's entropy H and KL, and replace its logits with their gradient.

    The gradients are p - y for -log p(y), p - p_old for the KL, and p (log p + H) for -H.
    """
    logits = at(tile.out, row)
    start = choice_edges_of(tile.memory.plan)[choice]
    stop = choice_edges_of(tile.memory.plan)[choice + 1]
    log_normalizer = _log_sum_exp(logits, start, stop, TILE)
    old_log_normalizer = _log_sum_exp(old_logits, start, stop, 1)

    entropy = 0.0
    for output in range(start, stop):
        log_p = logits[output * TILE] - log_normalizer
        entropy -= math.exp(log_p) * log_p

    kl = 0.0
    for output in range(start, stop):
        log_p = logits[output * TILE] - log_normalizer
        old_log_p = old_logits[output] - old_log_normalizer
        p = math.exp(log_p)
        old_p = math.exp(old_log_p)
        kl += old_p * (old_log_p - log_p)
        penalties = kl_penalty * (p - old_p) + entropy_weight * p * (log_p + entropy)
        surrogate = tile.scratch.gradient_scale[row] * (p - y[output])
        logits[output * TILE] = surrogate + tile.scratch.weight[row] * penalties
    return entropy, kl


@device
def categorical_fisher_metric(tile: Tile, tangents: Pointer) -> None:
    """The Fisher matrix of each distribution's logits is diag(p) - p pᵀ."""
    out = tile.out
    for choice in range(_choice_count(tile)):
        start = choice_edges_of(tile.memory.plan)[choice]
        stop = choice_edges_of(tile.memory.plan)[choice + 1]
        for row in range(tile.rows):
            log_normalizer = _log_sum_exp(at(out, row), start, stop, TILE)
            mean_tangent = 0.0
            for i in range(start * TILE + row, stop * TILE, TILE):
                out[i] = math.exp(out[i] - log_normalizer)
                mean_tangent += out[i] * tangents[i]
            for i in range(start * TILE + row, stop * TILE, TILE):
                out[i] *= tile.scratch.weight[row] * (tangents[i] - mean_tangent)
