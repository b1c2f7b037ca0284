"""Losses of a tile's outputs. Each head replaces the outputs with the loss's derivatives in them.

They work in float64: a KL is a small difference of large terms, and a penalty magnifies its error.
"""

import math
from typing import NamedTuple

from ...jit import device, reduction
from ...networks.gaussian import HALF_LOG_2PI, KL_EPSILON
from ...networks.network import MIN_LOG_STD
from .layout import NO_STD, ROW_STD, TILE, Header
from .vectors import Pointer, at


class Targets(NamedTuple):
    """A block's arrays. Those that it lacks have a false flag."""

    y: Pointer
    weights: Pointer
    advantages: Pointer
    old_mean: Pointer
    old_log_std: Pointer
    weighted: bool
    anchored: bool


class Scratch(NamedTuple):
    """One float64 per row of the tile, for the output at hand."""

    weight: Pointer
    pull: Pointer  # What multiplies the derivative of -log p: the weight, or a surrogate's term.
    y: Pointer
    log_std: Pointer
    precision: Pointer
    old_mean: Pointer
    old_log_std: Pointer
    old_variance: Pointer


SCRATCH_SIZE = TILE * len(Scratch._fields)


@device
def scratch_in(s: Pointer) -> Scratch:
    t = TILE
    return Scratch(
        s,
        at(s, t),
        at(s, 2 * t),
        at(s, 3 * t),
        at(s, 4 * t),
        at(s, 5 * t),
        at(s, 6 * t),
        at(s, 7 * t),
    )


@device
def load_weights(t: Targets, index: Pointer, rows: int, s: Scratch) -> None:
    for r in range(rows):
        s.weight[r] = s.pull[r] = t.weights[index[r]] if t.weighted else 1.0


@device
def _load_std(h: Header, packed: Pointer, out: Pointer, o: int, rows: int, s: Scratch) -> None:
    per_row = h.std == ROW_STD
    source = at(out, (h.outputs + o) * TILE) if per_row else at(packed, h.log_std + o)
    log_std = precision = 0.0
    for r in range(rows if per_row else 1):
        log_std = MIN_LOG_STD if source[r] < MIN_LOG_STD else source[r]
        precision = math.exp(-2 * log_std)
        s.log_std[r], s.precision[r] = source[r], precision
    if not per_row:
        for r in range(rows):
            s.log_std[r], s.precision[r] = source[0], precision


@device
def _load_targets(h: Header, t: Targets, index: Pointer, o: int, rows: int, s: Scratch) -> None:
    for r in range(rows):
        s.y[r] = t.y[index[r] * h.outputs + o]
    if not t.anchored:
        return
    for r in range(rows):
        s.old_mean[r] = t.old_mean[index[r] * h.outputs + o]
    if h.std == ROW_STD:
        for r in range(rows):
            s.old_log_std[r] = t.old_log_std[index[r] * h.outputs + o]
            s.old_variance[r] = math.exp(2 * s.old_log_std[r])
    else:
        s.old_log_std[0] = t.old_log_std[o]
        log_std, variance = s.old_log_std[0], math.exp(2 * s.old_log_std[0])
        for r in range(rows):
            s.old_log_std[r], s.old_variance[r] = log_std, variance


@reduction
def _gaussian_terms(
    mean: Pointer, std_slope: Pointer, rows: int, s: Scratch, anchored: bool, penalty: float
) -> tuple[float, float]:
    loss = kl = 0.0
    for r in range(rows):
        floored = s.log_std[r] < MIN_LOG_STD
        log_std = MIN_LOG_STD if floored else s.log_std[r]
        precision, error = s.precision[r], mean[r] - s.y[r]
        z_squared = error * error * precision
        loss += s.weight[r] * (0.5 * z_squared + log_std + HALF_LOG_2PI)
        by_mean, by_std = s.pull[r] * error * precision, s.pull[r] * (1 - z_squared)
        if anchored:
            shift = mean[r] - s.old_mean[r]
            share = 1 / (2 + KL_EPSILON * precision)  # σ² / (2σ² + ε)
            ratio = ((shift * shift + s.old_variance[r]) * precision - 1) * share
            kl += s.weight[r] * (ratio + log_std - s.old_log_std[r])
            by_mean += penalty * s.weight[r] * 2 * shift * precision * share
            by_std += penalty * s.weight[r] * (1 - 2 * share * (1 + 2 * ratio))
        mean[r], std_slope[r] = by_mean, 0.0 if floored else by_std
    return loss, kl


@device
def gaussian(
    h: Header,
    packed: Pointer,
    out: Pointer,
    t: Targets,
    index: Pointer,
    rows: int,
    s: Scratch,
    penalty: float,
) -> tuple[float, float]:
    """The negative log-likelihood and the KL from the old outputs."""
    loss = kl = 0.0
    for o in range(h.outputs):
        _load_std(h, packed, out, o, rows, s)
        _load_targets(h, t, index, o, rows, s)
        mean, std_slope = at(out, o * TILE), at(out, (h.outputs + o) * TILE)
        terms = _gaussian_terms(mean, std_slope, rows, s, t.anchored, penalty)
        loss, kl = loss + terms[0], kl + terms[1]
    return loss, kl


@device
def gaussian_surrogate(
    h: Header, packed: Pointer, out: Pointer, t: Targets, index: Pointer, rows: int, s: Scratch
) -> float:
    """The surrogate's sum. It sets each row's pull, from which `gaussian` differentiates."""
    for r in range(rows):
        s.pull[r] = 0.0
    for o in range(h.outputs):
        _load_std(h, packed, out, o, rows, s)
        _load_targets(h, t, index, o, rows, s)
        for r in range(rows):
            error, old_error = out[o * TILE + r] - s.y[r], s.old_mean[r] - s.y[r]
            squares = old_error * old_error / s.old_variance[r] - error * error * s.precision[r]
            s.pull[r] += 0.5 * squares + s.old_log_std[r] - max(s.log_std[r], MIN_LOG_STD)
    loss = 0.0
    for r in range(rows):
        s.pull[r] = s.weight[r] * t.advantages[index[r]] * math.exp(s.pull[r])
        loss -= s.pull[r]
    return loss


@device
def _log_sum_exp(logits: Pointer, count: int, stride: int) -> float:
    top = -math.inf
    for o in range(count):
        top = max(top, logits[o * stride])
    total = 0.0
    for o in range(count):
        total += math.exp(logits[o * stride] - top)
    return top + math.log(total)


@device
def categorical_surrogate(
    h: Header, out: Pointer, t: Targets, index: Pointer, rows: int, s: Scratch, penalty: float
) -> tuple[float, float]:
    loss = kl = 0.0
    for r in range(rows):
        logits = at(out, r)
        old, y = at(t.old_mean, index[r] * h.outputs), at(t.y, index[r] * h.outputs)
        level, old_level = _log_sum_exp(logits, h.outputs, TILE), _log_sum_exp(old, h.outputs, 1)
        log_ratio = old_level - level
        for o in range(h.outputs):
            log_ratio += y[o] * (logits[o * TILE] - old[o])
        pull = s.weight[r] * t.advantages[index[r]] * math.exp(log_ratio)
        loss -= pull
        for o in range(h.outputs):
            log_p, old_log_p = logits[o * TILE] - level, old[o] - old_level
            p, old_p = math.exp(log_p), math.exp(old_log_p)
            kl += s.weight[r] * old_p * (old_log_p - log_p)
            logits[o * TILE] = pull * (p - y[o]) + penalty * s.weight[r] * (p - old_p)
    return loss, kl


@device
def fisher_metric(
    h: Header, packed: Pointer, direction: Pointer, out: Pointer, rows: int, s: Scratch
) -> None:
    """Replace the outputs with the distribution's Fisher matrix times their tangents."""
    moved = at(out, h.workspace)
    if h.std == NO_STD:
        for r in range(rows):
            level, average = _log_sum_exp(at(out, r), h.outputs, TILE), 0.0
            for i in range(r, h.outputs * TILE, TILE):
                out[i] = math.exp(out[i] - level)
                average += out[i] * moved[i]
            for i in range(r, h.outputs * TILE, TILE):
                out[i] *= s.weight[r] * (moved[i] - average)
        return
    for o in range(h.outputs):
        _load_std(h, packed, out, o, rows, s)
        mean, std = o * TILE, (h.outputs + o) * TILE
        for r in range(rows):
            tangent = moved[std + r] if h.std == ROW_STD else direction[h.log_std + o]
            out[mean + r] = s.weight[r] * s.precision[r] * moved[mean + r]
            out[std + r] = 0.0 if s.log_std[r] < MIN_LOG_STD else 2 * s.weight[r] * tangent
