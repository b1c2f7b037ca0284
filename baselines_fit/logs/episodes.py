"""The entries that `fit` and `train` share, under rllab's keys."""

import math
from collections.abc import Sequence

import numpy as np

from ..parallel.group import Group, gather_json
from .logger import TabularLogger

_OF_RETURNS = {
    "AverageReturn": np.mean,
    "StdReturn": np.std,
    "MinReturn": np.min,
    "MaxReturn": np.max,
}


def record_episodes(
    log: TabularLogger, episodes: Sequence[tuple[float, int]], group: Group
) -> None:
    """From each rank's (return, length) pairs. A return that is not finite counts in no figure."""
    pairs = np.array([pair for own in gather_json(group, episodes) for pair in own]).reshape(-1, 2)
    returns = pairs[np.isfinite(pairs[:, 0]), 0]
    with np.errstate(all="ignore"):
        for key, statistic in _OF_RETURNS.items():
            log.record_tabular(key, statistic(returns) if len(returns) else math.nan)  # type: ignore[operator]
    log.record_tabular("AverageLength", pairs[:, 1].mean() if len(pairs) else math.nan)
    log.record_tabular("NumTrajs", len(pairs))


def record_explained_variance(log: TabularLogger) -> None:
    """Repeat the figure that the baseline has just logged under its own name."""
    own = [value for key, value in log.current_row.items() if key.endswith("_ExplainedVariance")]
    log.record_tabular("ExplainedVariance", own[0] if own else math.nan)
