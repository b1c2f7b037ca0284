"""Discounted returns, and how much of their variance a prediction explains."""

import math
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array, frozen
from .path import listed, require_one_episode, series


def discounted(
    terms: Array, factor: float, ends: Array | None = None, ratios: Array | None = None
) -> Array:
    """Return the discounted sums to each episode's end, along the first axis, in float64.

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
    """Apply `discounted` to each column of ``terms``, with that column's factor."""
    columns = zip(terms.T, factors.tolist(), strict=True)
    sums = [discounted(column, factor, ends, ratios) for column, factor in columns]
    return np.stack(sums, axis=1)


def add_returns(paths: Any, discount: float = 0.99) -> None:
    """Write each path's discounted ``returns``, in place.

    ``returns[t] = rewards[t] + discount * returns[t + 1]``, and nothing follows the last step.
    Paths that are marked ``cut`` are therefore refused; `add_advantages` bootstraps those.

    Args:
        paths: A list of dicts with ``rewards``, or one such dict.
        discount: The discount γ, from 0 to 1.
    """
    paths = listed(paths)
    discount = checks.fraction("discount", discount)
    all_rewards = [series(path, "rewards", f"paths[{number}]") for number, path in enumerate(paths)]
    for number, path in enumerate(paths):
        require_one_episode(path, f"paths[{number}]")
        if path.get("cut", False):
            raise ValueError(
                f"paths[{number}] was cut before its episode ended, so its returns would lack the "
                "rest; add_advantages bootstraps them"
            )
    for path, rewards in zip(paths, all_rewards, strict=True):
        path["returns"] = discounted(rewards, discount)


def explained_variance(*, predicted: Any, actual: Any) -> float:
    """Return ``1 - Var(actual - predicted) / Var(actual)``.

    It is 1 for a perfect prediction, 0 for a constant one, and negative for one that is worse.
    It is NaN if ``actual`` does not vary. Both arguments are keywords, so they cannot be swapped.

    Args:
        predicted: A baseline's values. Shape (N, 1) counts as (N,).
        actual: The returns, in the same shape.
    """
    predicted = _float_series("predicted", predicted)
    actual = _float_series("actual", actual)
    if predicted.shape != actual.shape:
        raise ValueError(
            f"predicted and actual must have one shape, got {predicted.shape} and {actual.shape}"
        )
    if actual.size == 0 or actual.min() == actual.max():
        return math.nan
    with np.errstate(all="ignore"):
        return float(1 - np.var(actual - predicted) / np.var(actual))


def _float_series(name: str, values: Any) -> Array:
    array = checks.numeric(name, values).astype(np.float64)
    return array[:, 0] if array.shape[1:] == (1,) else array
