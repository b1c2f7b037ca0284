"""The figures that an action-value critic logs about a fit."""

import numpy as np

from ...batch import Batch
from ...optimizers.context import Context, State
from ..figures import batch_figures
from .learner import QLearner
from .scaling import believed


def figures_of(
    learner: QLearner, before: State, after: State, sweep: Batch, context: Context
) -> dict[str, float]:
    """Say how well the values ``before`` a sweep predicted the λ-returns of its new steps."""
    new = sweep.select(np.flatnonzero(sweep["new"])).with_columns()
    records = after["rewards.records"]
    judged = {**before, "rewards.records": records}
    targets = learner.targets(judged, new, context.threads)
    values = learner.values(before, new["observations"], new["actions"], context.threads)
    # The values rest on the whole memory, so its rewards bound them and not the new steps' alone.
    extremes = believed(after, records[[0, -1]])
    rewards = np.abs(extremes) + np.abs(sweep["bonus"]).max(initial=0)
    columns = np.column_stack([targets, values])
    figures, _ = batch_figures(
        columns, new["observations"], rewards, learner.discount, context.group
    )
    outliers = np.where(extremes != records[[0, -1]], np.abs(records[[0, -1]]), 0)
    return figures | {"Pessimism": float(after["pessimism"]), "ClippedReward": outliers.max()}
