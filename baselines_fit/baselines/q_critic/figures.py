"""The figures that an action-value critic logs about a fit."""

import numpy as np

from ...batch import Batch
from ...optimizers.context import Context, State
from ..figures import batch_figures
from ..rewards import accepted_range, largest_outlier
from .learner import QLearner


def figures_of(
    learner: QLearner, before: State, after: State, sweep: Batch, context: Context
) -> dict[str, float]:
    """Say how well the values ``before`` a sweep predicted the λ-returns of its new steps."""
    new = sweep.select(np.flatnonzero(sweep["new"])).with_columns()
    targets = learner.targets(before, new, context.threads)
    values = learner.values(before, new["observations"], new["actions"], context.threads)
    # The values rest on the whole memory, so its rewards bound them and not the new steps' alone.
    rewards = np.abs(accepted_range(after)) + np.abs(sweep["bonus"]).max(initial=0)
    columns = np.column_stack([targets, values])
    figures, _ = batch_figures(
        columns, new["observations"], rewards, learner.discount, context.group
    )
    own = {"Pessimism": float(after["pessimism"]), "ClippedReward": largest_outlier(after)}
    return figures | own
