"""Finds the rows of a log in which a baseline's values exceed what the rewards allow.

No true value exceeds max |reward| / (1 - γ). Bootstrapped values and their targets can leave that
range together, and explained variance then stays high.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..checks import Array

_REMEMBERED_ROWS = 20  # Values rightly reflect rewards that the latest batches did not see.
_MARGIN = 2.0  # It allows for the errors of a healthy fit.
_ESTIMATE_MARGIN = 3.0
_GROWTH = 1e4
_SWINGS = 3

# Gives one model's series by the end of its key, or None if the log lacks it.
Series = Callable[[str], Array | None]


class Excess(NamedTuple):
    rows: Array  # It marks the rows whose values are too large.
    sizes: Array
    allowed: Array
    estimated: bool  # Whether the limit was inferred, for a log that does not record it.


def excess(own: Series, episodes: Series, discount: float | None) -> Excess | None:
    """``own`` gives the baseline's keys, and ``episodes`` those of the episodes' returns."""
    targets = own("TargetMaxAbs")
    values = own("ValueMaxAbs")
    bound = own("ValueBound")
    if targets is None:
        return None
    if values is None:
        return _estimated(targets, own("TargetMean"), episodes, discount)
    if bound is None:  # Its returns were not bootstrapped, so they cannot run away.
        return None
    allowed = _recent_greatest(bound)
    sizes = np.fmax(targets, values)
    # Rewards that are all 0 give no scale to judge an error by.
    return Excess((allowed > 0) & (sizes > _MARGIN * allowed), sizes, allowed, False)


def _estimated(
    targets: Array, means: Array | None, episodes: Series, discount: float | None
) -> Excess:
    """The first targets come from rewards alone, and whole episodes show how rewards grew since."""
    first = np.full(len(targets), targets[0] if targets[0] > 0 else np.nan)
    least, greatest, lengths = map(episodes, ("MinReturn", "MaxReturn", "AverageLength"))
    known = np.full(len(targets), np.nan)
    if not (least is None or greatest is None or lengths is None or discount is None):
        returns = np.fmax(np.abs(least), np.abs(greatest))
        limits = returns / lengths / (1 - discount)
        # Unless every episode pays alike, one step may have earned a whole return.
        if np.fmin.reduce(least) != np.fmax.reduce(greatest):
            limits = np.fmax(limits, returns)
        known = _recent_greatest(limits)
    allowed = np.fmax(known, first)
    margins = np.where(np.isnan(known), _GROWTH, _ESTIMATE_MARGIN)
    rows = targets > margins * allowed
    if means is not None:
        # Returns may grow as a policy learns, but they do not swing from one sign to the other.
        far = np.abs(means) > _MARGIN * first
        if np.count_nonzero(np.diff(np.sign(means[far]))) >= _SWINGS:
            return Excess(rows | far, targets, first, True)
    return Excess(rows, targets, allowed, True)


def _recent_greatest(series: Array) -> Array:
    padded = np.concatenate([np.full(_REMEMBERED_ROWS - 1, np.nan), series])
    return np.fmax.reduce(np.lib.stride_tricks.sliding_window_view(padded, _REMEMBERED_ROWS), 1)
