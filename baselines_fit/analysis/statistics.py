"""Statistics of a few runs' scores, after Agarwal et al. (2021).

Scores come in *strata*, one array for each environment. Runs are resampled only within their own.
"""

import math
from collections.abc import Sequence

import numpy as np

from ..checks import Array

LEVEL = 0.05  # Intervals miss, and groups that are alike are called different, about this often.
_RESAMPLES = 2000
_PERMUTATIONS = 10_000
_MOST_VALUES = 2**22  # The bootstrap holds no more than this many values at once.


def interquartile_mean(*strata: Array, axis: int = -1) -> Array:
    """Return the mean of the scores without their lowest and their highest quarter."""
    scores = np.moveaxis(np.sort(np.concatenate(strata, axis=axis), axis=axis), axis, -1)
    count = scores.shape[-1]
    return scores[..., count // 4 : count - count // 4].mean(axis=-1)


def interval(strata: Sequence[Array], resamples: int = _RESAMPLES) -> tuple[Array, Array]:
    """Return the percentile bootstrap's interval of the interquartile mean along the last axis.

    Each stratum needs two runs. The same scores, in any order, give the same interval.
    """
    from scipy.stats import bootstrap

    result = bootstrap(
        [np.sort(stratum, axis=-1) for stratum in strata],
        interquartile_mean,
        n_resamples=resamples,
        batch=max(1, _MOST_VALUES // sum(stratum.size for stratum in strata)),
        vectorized=True,
        axis=-1,
        confidence_level=1 - LEVEL,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return result.confidence_interval.low, result.confidence_interval.high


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
