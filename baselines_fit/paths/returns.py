"""Discounted returns, and how much of their variance a prediction explains."""

import math
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array, frozen
from ..errors import warn
from .path import listed, series


def discounted(
    terms: Array, factor: float, ends: Array | None = None, ratios: Array | None = None
) -> Array:
    """Discounted sums to each episode's end, along the first axis, in float64.

    Each step's sum is multiplied by its entry of ``ratios``, before earlier steps build on it.
    """
    from .kernels import discounted_sums

    shape = (len(terms), math.prod(terms.shape[1:]))
    matrix = frozen(np.ascontiguousarray(terms, np.float64).reshape(shape))
    ends = np.zeros(shape, bool) if ends is None else np.ascontiguousarray(ends).reshape(shape)
    sums = np.empty(shape)
    ratios = np.zeros(0) if ratios is None else np.ascontiguousarray(ratios, np.float64)
    discounted_sums(matrix, frozen(ends), frozen(ratios), factor, sums)
    return sums.reshape(terms.shape)


def discounted_by_head(
    terms: Array, factors: Array, ends: Array, ratios: Array | None = None
) -> Array:
    """`discounted` for each column of ``terms``, with that column's factor."""
    columns = zip(terms.T, factors.tolist(), strict=True)
    sums = [discounted(column, factor, ends, ratios) for column, factor in columns]
    return np.stack(sums, axis=1)


def add_returns(paths: Any, discount: float = 0.99) -> None:
    """Write ``returns[t] = rewards[t] + discount * returns[t + 1]``, ending in 0, to each path."""
    paths, discount = listed(paths), checks.fraction("discount", discount)
    rewards = [series(path, "rewards", f"paths[{i}]") for i, path in enumerate(paths)]
    if cut := [i for i, path in enumerate(paths) if path.get("cut", False)]:
        warn(
            f"{len(cut)} of {len(paths)} paths, first paths[{cut[0]}], were cut before their "
            "episodes ended, so their returns lack the rest; add_advantages bootstraps them"
        )
    for path, own in zip(paths, rewards, strict=True):
        path["returns"] = discounted(own, discount)


def explained_variance(*, predicted: Any, actual: Any) -> float:
    """``1 - Var(actual - predicted) / Var(actual)``, or NaN where ``actual`` does not vary."""
    predicted, actual = (
        checks.numeric(name, value).astype(np.float64)
        for name, value in (("predicted", predicted), ("actual", actual))
    )
    predicted, actual = (a[:, 0] if a.shape[1:] == (1,) else a for a in (predicted, actual))
    if predicted.shape != actual.shape:
        raise ValueError(
            f"predicted and actual must have one shape, got {predicted.shape} and {actual.shape}"
        )
    if actual.size == 0 or actual.min() == actual.max():
        return math.nan
    with np.errstate(all="ignore"):
        return float(1 - np.var(actual - predicted) / np.var(actual))
