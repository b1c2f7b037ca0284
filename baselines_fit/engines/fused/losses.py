"""The losses of a tile's outputs. Each replaces the outputs with its gradient in them.

They work in float64: a KL is a small difference of large terms, and a penalty magnifies its error.
"""

import math
from typing import NamedTuple

import numpy as np

from ...jit import device
from ...networks.gaussian import HALF_LOG_2PI, KL_EPSILON
from ...networks.network import MIN_LOG_STD
from ..losses import Loss, Surrogate
from .layout import NO_STD, ROW_STD, TILE, Header
from .passes import total_of
from .vectors import Pointer, at


class LossSettings(NamedTuple):
    """A `Loss` as Numba can take it. Every loss has this one type, so none compiles anew."""

    surrogate: bool
    kl_penalty: float


def settings_of(loss: Loss) -> LossSettings:
    return LossSettings(surrogate=isinstance(loss, Surrogate), kl_penalty=float(loss.kl_penalty))


class Targets(NamedTuple):
    """A block's arrays other than its inputs. Those that it lacks must not be read."""

    y: Pointer
    weights: Pointer
    advantages: Pointer
    old_mean: Pointer
    old_log_std: Pointer
    has_weights: bool
    has_old_outputs: bool


class Scratch(NamedTuple):
    """One float64 for each row of the tile. From ``y`` to ``old_variance``, it is for one output.

    ``gradient_scale`` multiplies the gradient of -log p. For the likelihood it is the row's weight.
    For the surrogate it is weight × advantage × p / p_old, since the gradient of p is p ∇ log p.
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
    place in the block is ``indices[r]``.
    """

    header: Header
    packed: Pointer
    out: Pointer
    indices: Pointer
    rows: int
    scratch: Scratch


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
def loss_and_kl(tile: Tile, targets: Targets, settings: LossSettings) -> tuple[float, float]:
    """Return the tile's sums of the loss and the KL, and leave the gradient in its outputs."""
    _load_weights(tile, targets)
    if tile.header.std == NO_STD:
        return _categorical_surrogate(tile, targets, settings)
    surrogate = _gaussian_surrogate(tile, targets) if settings.surrogate else 0.0
    negative_log_likelihood, kl = _gaussian(tile, targets, settings)
    loss = surrogate if settings.surrogate else negative_log_likelihood
    return loss, kl


@device
def _load_weights(tile: Tile, targets: Targets) -> None:
    for row in range(tile.rows):
        weight = targets.weights[tile.indices[row]] if targets.has_weights else 1.0
        tile.scratch.weight[row] = weight
        tile.scratch.gradient_scale[row] = weight


@device
def floored(log_std: float) -> float:
    """Raise a log std to `MIN_LOG_STD`. NaN stays NaN."""
    return MIN_LOG_STD if log_std < MIN_LOG_STD else log_std


@device
def _load_std(tile: Tile, output: int) -> None:
    """Fill the scratch with one output's log std, not yet floored, and its precision 1 / σ²."""
    header = tile.header
    scratch = tile.scratch
    if header.std == ROW_STD:
        log_stds = at(tile.out, (header.outputs + output) * TILE)
        for row in range(tile.rows):
            scratch.log_std[row] = log_stds[row]
            scratch.precision[row] = math.exp(-2 * floored(log_stds[row]))
    else:
        log_std = tile.packed[header.log_std + output]
        precision = math.exp(-2 * floored(log_std))
        for row in range(tile.rows):
            scratch.log_std[row] = log_std
            scratch.precision[row] = precision


@device
def _load_targets(tile: Tile, targets: Targets, output: int) -> None:
    """Gather one output's targets and old outputs into the scratch."""
    outputs = tile.header.outputs
    scratch = tile.scratch
    for row in range(tile.rows):
        scratch.y[row] = targets.y[tile.indices[row] * outputs + output]
    if not targets.has_old_outputs:
        return
    for row in range(tile.rows):
        scratch.old_mean[row] = targets.old_mean[tile.indices[row] * outputs + output]
    if tile.header.std == ROW_STD:
        for row in range(tile.rows):
            scratch.old_log_std[row] = targets.old_log_std[tile.indices[row] * outputs + output]
            scratch.old_variance[row] = math.exp(2 * scratch.old_log_std[row])
    else:
        old_log_std = np.float64(targets.old_log_std[output])
        old_variance = math.exp(2 * old_log_std)
        for row in range(tile.rows):
            scratch.old_log_std[row] = old_log_std
            scratch.old_variance[row] = old_variance


@device
def _gaussian(tile: Tile, targets: Targets, settings: LossSettings) -> tuple[float, float]:
    """Return the sums of -log p and of the KL, and write the gradient of every output."""
    scratch = tile.scratch
    for row in range(tile.rows):
        scratch.loss[row] = 0.0
        scratch.kl[row] = 0.0
    for output in range(tile.header.outputs):
        _load_std(tile, output)
        _load_targets(tile, targets, output)
        _gaussian_output(
            at(tile.out, output * TILE),
            at(tile.out, (tile.header.outputs + output) * TILE),
            tile.rows,
            scratch,
            targets.has_old_outputs,
            settings.kl_penalty,
        )
    return total_of(scratch.loss, tile.rows), total_of(scratch.kl, tile.rows)


@device
def _gaussian_output(
    means: Pointer,
    log_stds: Pointer,
    rows: int,
    scratch: Scratch,
    has_old_outputs: bool,
    kl_penalty: float,
) -> None:
    """Do the work of `_gaussian` for one output, whose means and log stds become gradients.

    -log p = z² / 2 + log σ + log(2π) / 2, where z = (μ - y) / σ.
    KL = ((μ - μ_old)² + σ_old² - σ²) / (2σ² + ε) + log σ - log σ_old.
    """
    for row in range(rows):
        at_floor = scratch.log_std[row] < MIN_LOG_STD
        log_std = MIN_LOG_STD if at_floor else scratch.log_std[row]
        weight = scratch.weight[row]
        precision = scratch.precision[row]
        error = means[row] - scratch.y[row]
        z_squared = error * error * precision
        scratch.loss[row] += weight * (0.5 * z_squared + log_std + HALF_LOG_2PI)
        mean_gradient = scratch.gradient_scale[row] * error * precision
        log_std_gradient = scratch.gradient_scale[row] * (1 - z_squared)
        if has_old_outputs:
            shift = means[row] - scratch.old_mean[row]
            half = 1 / (2 + KL_EPSILON * precision)  # This is σ² / (2σ² + ε), just under 1/2.
            fraction = ((shift * shift + scratch.old_variance[row]) * precision - 1) * half
            scratch.kl[row] += weight * (fraction + log_std - scratch.old_log_std[row])
            mean_gradient += kl_penalty * weight * 2 * shift * precision * half
            log_std_gradient += kl_penalty * weight * (1 - 2 * half * (1 + 2 * fraction))
        means[row] = mean_gradient
        log_stds[row] = 0.0 if at_floor else log_std_gradient


@device
def _gaussian_surrogate(tile: Tile, targets: Targets) -> float:
    """Return the surrogate's sum, and set the gradient scales that `_gaussian` then uses."""
    scratch = tile.scratch
    # The log of p / p_old is added up over the outputs in the place of the scales.
    log_ratios = scratch.gradient_scale
    for row in range(tile.rows):
        log_ratios[row] = 0.0
    for output in range(tile.header.outputs):
        _load_std(tile, output)
        _load_targets(tile, targets, output)
        for row in range(tile.rows):
            error = tile.out[output * TILE + row] - scratch.y[row]
            old_error = scratch.old_mean[row] - scratch.y[row]
            z_squared = error * error * scratch.precision[row]
            old_z_squared = old_error * old_error / scratch.old_variance[row]
            log_std = max(scratch.log_std[row], MIN_LOG_STD)
            log_ratios[row] += (
                0.5 * (old_z_squared - z_squared) + scratch.old_log_std[row] - log_std
            )
    loss = 0.0
    for row in range(tile.rows):
        advantage = targets.advantages[tile.indices[row]]
        scratch.gradient_scale[row] = scratch.weight[row] * advantage * math.exp(log_ratios[row])
        loss -= scratch.gradient_scale[row]
    return loss


@device
def _log_sum_exp(logits: Pointer, count: int, stride: int) -> float:
    largest = -math.inf
    for output in range(count):
        largest = max(largest, logits[output * stride])
    total = 0.0
    for output in range(count):
        total += math.exp(logits[output * stride] - largest)
    return largest + math.log(total)


@device
def _categorical_surrogate(
    tile: Tile, targets: Targets, settings: LossSettings
) -> tuple[float, float]:
    """Return the sums of the surrogate and of the KL, and write the gradient of the logits."""
    outputs = tile.header.outputs
    loss = 0.0
    kl = 0.0
    for row in range(tile.rows):
        weight = tile.scratch.weight[row]
        logits = at(tile.out, row)
        old_logits = at(targets.old_mean, tile.indices[row] * outputs)
        y = at(targets.y, tile.indices[row] * outputs)
        log_normalizer = _log_sum_exp(logits, outputs, TILE)
        old_log_normalizer = _log_sum_exp(old_logits, outputs, 1)

        log_ratio = old_log_normalizer - log_normalizer
        for output in range(outputs):
            log_ratio += y[output] * (logits[output * TILE] - old_logits[output])
        gradient_scale = weight * targets.advantages[tile.indices[row]] * math.exp(log_ratio)
        loss -= gradient_scale

        for output in range(outputs):
            log_p = logits[output * TILE] - log_normalizer
            old_log_p = old_logits[output] - old_log_normalizer
            p = math.exp(log_p)
            old_p = math.exp(old_log_p)
            kl += weight * old_p * (old_log_p - log_p)
            penalty_gradient = settings.kl_penalty * weight * (p - old_p)
            logits[output * TILE] = gradient_scale * (p - y[output]) + penalty_gradient
    return loss, kl


@device
def fisher_metric(tile: Tile, targets: Targets, direction: Pointer) -> None:
    """Replace the outputs with the distribution's Fisher matrix times their tangents.

    The tangents lie at the outputs' place in the next workspace, where `tangents` put them.
    """
    _load_weights(tile, targets)
    tangents = at(tile.out, tile.header.workspace)
    if tile.header.std == NO_STD:
        _categorical_fisher_metric(tile, tangents)
    else:
        _gaussian_fisher_metric(tile, tangents, direction)


@device
def _categorical_fisher_metric(tile: Tile, tangents: Pointer) -> None:
    """The Fisher matrix of the logits is diag(p) - p pᵀ."""
    outputs = tile.header.outputs
    out = tile.out
    for row in range(tile.rows):
        log_normalizer = _log_sum_exp(at(out, row), outputs, TILE)
        mean_tangent = 0.0
        for i in range(row, outputs * TILE, TILE):
            out[i] = math.exp(out[i] - log_normalizer)
            mean_tangent += out[i] * tangents[i]
        for i in range(row, outputs * TILE, TILE):
            out[i] *= tile.scratch.weight[row] * (tangents[i] - mean_tangent)


@device
def _gaussian_fisher_metric(tile: Tile, tangents: Pointer, direction: Pointer) -> None:
    """The Fisher matrix is diagonal, with 1 / σ² for a mean and 2 for a log std."""
    header = tile.header
    scratch = tile.scratch
    for output in range(header.outputs):
        _load_std(tile, output)
        means = output * TILE
        log_stds = (header.outputs + output) * TILE
        for row in range(tile.rows):
            if header.std == ROW_STD:
                log_std_tangent = tangents[log_stds + row]
            else:
                log_std_tangent = direction[header.log_std + output]
            weight = scratch.weight[row]
            at_floor = scratch.log_std[row] < MIN_LOG_STD
            tile.out[means + row] = weight * scratch.precision[row] * tangents[means + row]
            tile.out[log_stds + row] = 0.0 if at_floor else 2 * weight * log_std_tangent
