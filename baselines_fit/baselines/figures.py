"""The figures that every baseline logs about a batch, from before it is fitted."""

import math

import numpy as np

from ..checks import Array
from ..parallel.group import Group, gather
from ..stats.moments import Moments, moments_of


def batch_figures(
    columns: Array, observations: Array, rewards: Array, discount: float | None, group: Group
) -> tuple[dict[str, float], Moments]:
    """Return the log's entries, and the moments of the targets and of each prediction's errors.

    ``columns`` holds the targets, the values, and any other predictions. Explained variance stays
    high while bootstrapped values and their targets run away together. So where the discount is
    known, the log also has the largest value that the rewards allow.
    """
    targets = columns[:, :1]
    moments = moments_of(np.hstack([targets, targets - columns[:, 1:]]), group)
    own = [
        max(float(array.max(initial=0)), -float(array.min(initial=0)))
        for array in (targets, columns[:, 1], observations, rewards)
    ]
    target, value, observation, reward = gather(group, own).max(axis=0)
    target_variance, residual_variance = moments.var[:2]
    explained = 1 - residual_variance / target_variance if target_variance > 0 else math.nan
    figures = {
        "ExplainedVariance": explained,
        "TargetMean": moments.mean[0],
        "TargetStd": math.sqrt(target_variance),
        "TargetMaxAbs": target,
        "InputMaxAbs": observation,
        "ValueMaxAbs": value,
    }
    if discount is not None and discount < 1:
        figures["ValueBound"] = reward / (1 - discount)
    return {key: float(x) if moments.weight else math.nan for key, x in figures.items()}, moments
