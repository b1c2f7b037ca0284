"""Statistics of a few runs' scores, after Agarwal et al. (2021).

Scores come in *strata*, one array for each environment. Runs vary only within their own.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..checks import Array

LEVEL = 0.05  # Intervals miss, and groups that are alike are called different, about this often.
_NOMINAL_LEVEL = 0.035  # On a few skewed scores, Student's interval misses more than it claims.
FEWEST_FOR_AN_INTERVAL = 3
_PERMUTATIONS = 10_000


def interquartile_mean(*strata: Array, axis: int = -1) -> Array:
    """Return the mean of the scores without their lowest and their highest quarter."""
    scores = np.moveaxis(np.sort(np.concatenate(strata, axis=axis), axis=axis), axis, -1)
    count = scores.shape[-1]
    return scores[..., count // 4 : count - count // 4].mean(axis=-1)


def interval(strata: Sequence[Array]) -> tuple[Array, Array]:
    """Return the interval of the interquartile mean along the last axis. A stratum needs two runs.

    It is Student's, with the variance of the winsorised scores (Tukey and McLaughlin, 1963).
    A bootstrap of three runs, which cannot leave their range, would miss one time in five.
    """
    from scipy.special import stdtrit

    scores = np.sort(np.concatenate(strata, axis=-1), axis=-1)
    count = scores.shape[-1]
    cut = count // 4
    kept = count - 2 * cut
    winsorised = [
        np.sort(each).clip(scores[..., [cut]], scores[..., [-1 - cut]]) for each in strata
    ]
    squares = sum((each.shape[-1] - 1) * each.var(axis=-1, ddof=1) for each in winsorised)
    squares *= (count - 1) / (count - len(strata))  # Each stratum has its own mean.
    degrees = min(kept - 1, count - len(strata))
    width = stdtrit(degrees, 1 - _NOMINAL_LEVEL / 2) * np.sqrt(squares / (kept * (kept - 1)))
    centre = interquartile_mean(*strata)
    return centre - width, centre + width


def probability_of_beating(first: Sequence[Array], second: Sequence[Array]) -> tuple[float, float]:
    """Return how likely a run of the first beats one of the second, and the p-value of that.

    The probability is a mean over the strata, and a tie counts as half. The p-value is how often
    it lies as far from a half once the runs are dealt to the two groups at random. Unlike the
    bootstrap, that test keeps its level however few the runs are.
    """
    from scipy.stats import rankdata

    rng = np.random.default_rng(0)
    probabilities = np.zeros(1 + _PERMUTATIONS)
    for own, others in zip(first, second, strict=True):
        ranks = rankdata(np.concatenate([own, others]))
        dealt = rng.permuted(np.tile(np.sort(ranks), (_PERMUTATIONS, 1)), axis=1)
        rank_sums = np.vstack([ranks, dealt])[:, : len(own)].sum(axis=1)
        wins = rank_sums - len(own) * (len(own) + 1) / 2  # This is Mann and Whitney's U.
        probabilities += wins / (len(own) * len(others)) / len(first)
    distances = np.abs(probabilities - 0.5)
    return float(probabilities[0]), float(np.mean(distances >= distances[0] - 1e-12))


def could_tell(first: Sequence[Array], second: Sequence[Array]) -> bool:
    """Say whether the runs are so many that even the clearest difference would be beyond noise."""
    pairs = zip(first, second, strict=True)
    deals = math.prod(math.comb(len(own) + len(others), len(own)) for own, others in pairs)
    return 2 / deals < LEVEL
