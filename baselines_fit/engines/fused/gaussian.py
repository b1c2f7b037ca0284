"""The losses and the Fisher matrix of a network that gives a Gaussian."""

import math

import numpy as np

from ...compiling.jit import device
from ...networks.gaussian import HALF_LOG_2PI, KL_EPSILON
from ...networks.network import MIN_LOG_STD
from .outputs import LossData, Targets, Tile, surrogate_of_row
from .plan import ROW_STD, TILE
from .vectors import Pointer, at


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
        log_std = tile.memory.packed[header.log_std + output]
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
    old_means = at(targets.old_outputs, output)
    old_log_stds = at(old_means, outputs)
    for row in range(tile.rows):
        scratch.old_mean[row] = old_means[tile.indices[row] * 2 * outputs]
    if tile.header.std == ROW_STD:
        for row in range(tile.rows):
            scratch.old_log_std[row] = old_log_stds[tile.indices[row] * 2 * outputs]
            scratch.old_variance[row] = math.exp(2 * scratch.old_log_std[row])
    else:
        old_log_std = np.float64(old_log_stds[0])
        old_variance = math.exp(2 * old_log_std)
        for row in range(tile.rows):
            scratch.old_log_std[row] = old_log_std
            scratch.old_variance[row] = old_variance


def gaussian_likelihood(tile: Tile, targets: Targets, data: LossData) -> None:
    """`NegativeLogLikelihood`. Its number is the KL's penalty."""
    scratch = tile.scratch
    for output in range(tile.header.outputs):
        _load_std(tile, output)
        _load_targets(tile, targets, output)
        for row in range(tile.rows):
            error = tile.out[output * TILE + row] - scratch.y[row]
            z_squared = error * error * scratch.precision[row]
            log_std = floored(scratch.log_std[row])
            scratch.loss[row] += scratch.weight[row] * (0.5 * z_squared + log_std + HALF_LOG_2PI)
        _differentiate(tile, output, targets.has_old_outputs, data.numbers[0], 0.0)


def gaussian_surrogate(tile: Tile, targets: Targets, data: LossData) -> None:
    """`Surrogate`. Its numbers are the KL's penalty, the clip and the entropy's weight."""
    kl_penalty, clip, entropy = data.numbers[0], data.numbers[1], data.numbers[2]
    _add_surrogate(tile, targets, clip)
    for output in range(tile.header.outputs):
        _load_std(tile, output)
        _load_targets(tile, targets, output)
        _differentiate(tile, output, targets.has_old_outputs, kl_penalty, entropy)


@device
def _differentiate(
    tile: Tile, output: int, has_old_outputs: bool, kl_penalty: float, entropy: float
) -> None:
    """Replace one output's means and log stds with their gradients, and add its entropy and KL.

    -log p = z² / 2 + log σ + log(2π) / 2, where z = (μ - y) / σ.
    KL = ((μ - μ_old)² + σ_old² - σ²) / (2σ² + ε) + log σ - log σ_old.
    The entropy is log σ + log(2πe) / 2.
    """
    scratch = tile.scratch
    means = at(tile.out, output * TILE)
    log_stds = at(means, tile.header.outputs * TILE)
    for row in range(tile.rows):
        at_floor = scratch.log_std[row] < MIN_LOG_STD
        log_std = MIN_LOG_STD if at_floor else scratch.log_std[row]
        weight = scratch.weight[row]
        precision = scratch.precision[row]
        error = means[row] - scratch.y[row]
        z_squared = error * error * precision
        mean_gradient = scratch.gradient_scale[row] * error * precision
        log_std_gradient = scratch.gradient_scale[row] * (1 - z_squared)
        log_std_gradient -= entropy * weight
        scratch.loss[row] -= entropy * weight * (log_std + HALF_LOG_2PI + 0.5)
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
def _add_surrogate(tile: Tile, targets: Targets, clip: float) -> None:
    """Add the surrogate to each row's loss, and set the gradient scales for `_differentiate`."""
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
    for row in range(tile.rows):
        scratch.loss[row] += surrogate_of_row(tile, targets, row, log_ratios[row], clip)


@device
def gaussian_fisher_metric(tile: Tile, tangents: Pointer, direction: Pointer) -> None:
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
