"""The signs of trouble in one model's figures. Each marks the rows of a log that show it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..checks import Array

# This gives a figure of one model, by its key without the prefix. One that it lacks is all NaN.
Figures = Callable[[str], Array]

_RECENT_ROWS = 20  # Episodes that begin together give sizes a cycle, which may be this long.
_LASTING_ROWS = 5
_JUMP_FACTOR = 10.0
_HALF_EXPLAINED_LOSS = 1.07  # With a learned std, a fit that explains half has this loss.


class Sign(NamedTuple):
    kind: str
    key: str  # Every model that logs this key, under any prefix, is looked at.
    rows: Callable[[Figures], Array]
    text: str  # It has {at} where the iterations go.
    advice: str


def _runaway(figures: Figures) -> Array:
    """No true value exceeds max |reward| / (1 - γ). Values rightly reflect earlier rewards too."""
    bound = _recent_greatest(figures("ValueBound"), _RECENT_ROWS)
    sizes = np.fmax(figures("TargetMaxAbs"), figures("ValueMaxAbs"))
    return _but_first((bound > 0) & (sizes > 2 * bound))


def _stalled(figures: Figures) -> Array:
    """Now and then a policy's line search finds no better step, so for it only a series counts."""
    is_policy = np.isfinite(figures("Entropy")).any()
    return stretches(figures("Stalled") > 0, 3 if is_policy else 1)


def _held_back(figures: Figures) -> Array:
    """Find a model that gains in each fit, yet ends with under half of its rows' variance."""
    kl, after = figures("MeanKL"), figures("LossAfter")
    still_gains = figures("LossBefore") - after > np.minimum(4 * kl, 0.02)
    rows = (kl > 0) & (after > _HALF_EXPLAINED_LOSS) & still_gains
    return rows & (rows.sum() >= 10 and rows[len(rows) // 2 :].mean() > 0.8)


def _collapsed_std(figures: Figures) -> Array:
    """A loss of -5 means a std of 0.2% of the targets'. On constants a smaller fall shows it."""
    return figures("LossAfter") < np.where(figures("TargetStd") == 0, -1, -5)


def _collapsed_entropy(figures: Figures) -> Array:
    """The target's size grows with the number of actions, as a shortfall of any weight does."""
    target = figures("TargetEntropy")
    return stretches(target - figures("Entropy") > np.abs(target), 3)


def _still_clipped(figures: Figures) -> Array:
    """Mark where a reward came that is still clipped at the end. A rare prize recurs."""
    sizes = figures("ClippedReward")
    is_last = sizes == np.append(0, sizes[~np.isnan(sizes)])[-1]
    return is_last & (sizes > 0) & (is_last.cumsum() == 1)


def _returns_jump(figures: Figures) -> Array:
    """Targets also grow as the values that they end in do, so the rewards must jump too."""
    bounds = figures("ValueBound")
    is_scored = np.isnan(figures("ClippedReward")).all()  # A `QCritic` sees too few steps at once.
    return is_scored & _jumps(figures("TargetMaxAbs")) & (_jumps(bounds) | np.isnan(bounds))


def _jumps(sizes: Array) -> Array:
    """Mark the sizes that lie far above all recent ones, or for good far below the last few."""
    sizes = np.where(sizes > 0, sizes, np.nan)
    earlier = np.append(np.nan, sizes[:-1])
    rise = sizes / _recent_greatest(earlier, _RECENT_ROWS)
    later = _recent_greatest(sizes[::-1], _RECENT_ROWS)[::-1]
    later[-_LASTING_ROWS + 1 :] = np.nan  # It is too soon to tell whether these last.
    return np.fmax(rise, -_recent_greatest(-earlier, _LASTING_ROWS) / later) > _JUMP_FACTOR


def _recent_greatest(series: Array, rows: int) -> Array:
    """Return the greatest value of the last ``rows`` rows up to each row, passing over NaN."""
    padded = np.concatenate([np.full(rows - 1, np.nan), series])
    return np.fmax.reduce(np.lib.stride_tricks.sliding_window_view(padded, rows), axis=1)


def _but_first(rows: Array) -> Array:
    """The first row's predictions come from before any fit."""
    return np.append(False, rows[1:])


def stretches(flags: Array, length: int) -> Array:
    """Keep only those flags that are part of at least ``length`` in a row."""
    kept = np.zeros_like(flags)
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    spans = edges.reshape(-1, 2)
    for start, stop in spans[spans[:, 1] - spans[:, 0] >= length]:
        kept[start:stop] = True
    return kept


SIGNS = (
    Sign(
        "runaway_values",
        "TargetMaxAbs",
        _runaway,
        "the values exceed what the rewards allow in {at}, by more than twice.",
        "Bootstrapping feeds such values back into their own targets, so explained variance can "
        "look fine. Look for an outlier among the rewards, or lower the model's learning rate.",
    ),
    Sign(
        "stalled",
        "Stalled",
        _stalled,
        "the fit stalled in {at}: it found no step inside the trust region.",
        "Raise step_size, or a regressor's max_penalty_itr.",
    ),
    Sign(
        "held_back",
        "MeanKL",
        _held_back,
        "the trust region holds the fit back in {at}: the loss still falls, but stays high.",
        "Raise step_size, pass use_trust_region=False, or use ValueBaseline.",
    ),
    Sign(
        "collapsed_std",
        "LossAfter",
        _collapsed_std,
        "the std has collapsed in {at}, as it does when the targets are constant.",
        "It is raised again once they vary; learn_std=False avoids it.",
    ),
    Sign(
        "collapsed_entropy",
        "Entropy",
        _collapsed_entropy,
        "the entropy is far below its target in {at}, so the policy hardly explores.",
        "Its actions may be stuck at their bounds. Lower learning_rate.",
    ),
    Sign(
        "returns_jump",
        "TargetMaxAbs",
        _returns_jump,
        "the scale of the returns jumps more than tenfold in {at}.",
        "Check the rewards there for an outlier or a change of units.",
    ),
    Sign(
        "inputs_jump",
        "InputMaxAbs",
        lambda figures: _jumps(figures("InputMaxAbs")),
        "the scale of the inputs jumps more than tenfold in {at}.",
        "Check the observations there for an outlier or a change of units.",
    ),
    Sign(
        "clipped_reward",
        "ClippedReward",
        _still_clipped,
        "a reward is clipped, as one of its size came only in {at}.",
        "Check the rewards there for an outlier.",
    ),
    Sign(
        "large_total_kl",
        "TotalKL",
        lambda figures: _but_first(figures("TotalKL") > 10),
        "predictions moved far beyond the trust region in {at}, as new constants or many batches "
        "allow.",
        "Look for a jump in the returns; preserve_outputs=True or a larger batchsize limits it.",
    ),
)
