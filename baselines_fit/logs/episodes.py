"""The entries that `fit` and `train` share, under rllab's keys."""

import math
from collections.abc import Sequence

import numpy as np

from ..parallel.group import Group, gather_json
from .logger import STATISTICS, TabularLogger


def record_episodes(
    log: TabularLogger, episodes: Sequence[tuple[float, int]], group: Group
) -> None:
    """Record the statistics of all ranks' episodes, which are (return, length) pairs.

    A return that is not finite is left out of the returns' statistics.
    """
    all_episodes = [episode for own in gather_json(group, episodes) for episode in own]
    returns, lengths = np.array(all_episodes).reshape(-1, 2).T
    returns = returns[np.isfinite(returns)]
    with np.errstate(all="ignore"):
        for name in ("Average", "Std", "Min", "Max"):
            value = STATISTICS[name](returns) if len(returns) else math.nan
            log.record_tabular(f"{name}Return", value)
    log.record_tabular("AverageLength", lengths.mean() if len(lengths) else math.nan)
    log.record_tabular("NumTrajs", len(lengths))


def record_explained_variance(log: TabularLogger) -> None:
    """Repeat the figure that the baseline has just logged under its own name."""
    own = [value for key, value in log.current_row.items() if key.endswith("_ExplainedVariance")]
    log.record_tabular("ExplainedVariance", own[0] if own else math.nan)
