"""Finds the rows of a log in which a baseline's values exceed what the rewards allow.

No true value exceeds max |reward| / (1 - γ). Bootstrapped values and their targets can leave that
range together, and explained variance then stays high.
"""

from typing import NamedTuple

import numpy as np

from ..checks import Array
from .run_log import RunLog

_REMEMBERED_ROWS = 20  # Values rightly reflect rewards that the latest batches did not see.
# Values count as too large beyond a limit times a margin, which is wider for a rougher limit.
_MARGIN = 2.0  # This one allows for the errors of a healthy fit.
_ESTIMATE_MARGIN = 3.0  # This is for a limit that was estimated from the episodes.
_FIRST_BATCH_MARGIN = 1e4  # This is for a limit that only the first targets give.
_SIGN_CHANGES = 3  # Large targets whose mean changes its sign this often have run away.


class Excess(NamedTuple):
    rows: Array  # It marks the rows whose values are too large.
    sizes: Array
    allowed: Array
    estimated: bool  # It is true if the log does not record the limit, so that it was inferred.


def excess(run: RunLog, key: str) -> Excess | None:
    """Judge the baseline whose TargetMaxAbs is ``key``. Return None if it cannot run away."""
    targets = run.series[key]
    values = run.sibling(key, "TargetMaxAbs", "ValueMaxAbs")
    bound = run.sibling(key, "TargetMaxAbs", "ValueBound")
    if values is None:
        return _estimated(run, targets, run.sibling(key, "TargetMaxAbs", "TargetMean"))
    if bound is None:  # Its returns were not bootstrapped, so they cannot run away.
        return None
    allowed = recent_greatest(bound, _REMEMBERED_ROWS)
    sizes = np.fmax(targets, values)
    # Rewards that are all 0 give no scale to judge an error by.
    rows = (allowed > 0) & (sizes > _MARGIN * allowed)
    return Excess(rows, sizes, allowed, estimated=False)


def _estimated(run: RunLog, targets: Array, means: Array | None) -> Excess:
    """Judge the targets of a log that records no limit.

    The first targets come from rewards alone, and whole episodes show how rewards grew since.
    """
    first = np.full(len(targets), targets[0] if targets[0] > 0 else np.nan)
    from_episodes = _limit_from_episodes(run)
    allowed = np.fmax(from_episodes, first)
    margins = np.where(np.isnan(from_episodes), _FIRST_BATCH_MARGIN, _ESTIMATE_MARGIN)
    rows = targets > margins * allowed
    if means is not None:
        # Returns may grow as a policy learns, but they do not swing from one sign to the other.
        far = np.abs(means) > _MARGIN * first
        sign_changes = np.count_nonzero(np.diff(np.sign(means[far])))
        if sign_changes >= _SIGN_CHANGES:
            return Excess(rows | far, targets, first, estimated=True)
    return Excess(rows, targets, allowed, estimated=True)


def _limit_from_episodes(run: RunLog) -> Array:
    """Return the largest value that recent episodes suggest at each row, or NaN if unknown."""
    least, greatest, lengths = map(run.series.get, ("MinReturn", "MaxReturn", "AverageLength"))
    discount = run.settings.get("discount", 1)
    is_discounted = isinstance(discount, int | float) and 0 <= discount < 1
    if least is None or greatest is None or lengths is None or not is_discounted:
        return np.full(len(run.frame), np.nan)
    returns = np.fmax(np.abs(least), np.abs(greatest))
    limits = returns / lengths / (1 - discount)
    # Unless every episode pays alike, one step may have earned a whole return.
    if np.fmin.reduce(least) != np.fmax.reduce(greatest):
        limits = np.fmax(limits, returns)
    return recent_greatest(limits, _REMEMBERED_ROWS)


def recent_greatest(series: Array, rows: int) -> Array:
    """Return the greatest value of the last ``rows`` rows up to each row, passing over NaN."""
    padded = np.concatenate([np.full(rows - 1, np.nan), series])
    return np.fmax.reduce(np.lib.stride_tricks.sliding_window_view(padded, rows), axis=1)
