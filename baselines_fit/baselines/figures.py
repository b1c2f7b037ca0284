"""The figures that every baseline logs about a batch, from before it is fitted."""

import math
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..parallel.group import Group, gather
from ..stats.moments import Moments


class Extremes(NamedTuple):
    """The largest magnitudes among one rank's rows."""

    target: float
    value: float
    observation: float
    reward: float


def max_abs(values: Array) -> float:
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def batch_figures(
    moments: Moments, own: Extremes, discount: float | None, group: Group
) -> dict[str, float]:
    """The log's entries. The first two columns of ``moments`` are the targets and the residuals.

    Explained variance stays high while bootstrapped values and their targets run away together.
    So where the discount is known, the log also has the largest value that the rewards allow.
    """
    largest = Extremes(*gather(group, np.array(own)).max(axis=0))
    target_variance, residual_variance = moments.var[:2]
    explained = 1 - residual_variance / target_variance if target_variance > 0 else math.nan
    figures = {
        "ExplainedVariance": explained,
        "TargetMean": moments.mean[0],
        "TargetStd": math.sqrt(target_variance),
        "TargetMaxAbs": largest.target,
        "InputMaxAbs": largest.observation,
        "ValueMaxAbs": largest.value,
    }
    if discount is not None and discount < 1:
        figures["ValueBound"] = largest.reward / (1 - discount)
    if moments.weight == 0:
        return dict.fromkeys(figures, math.nan)
    return {key: float(value) for key, value in figures.items()}
