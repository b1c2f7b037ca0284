"""Discounted sums: the critics' targets, returns, and the variance that a prediction explains."""

import math
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array, frozen
from ..compiling.deferred import deferred_kernel
from .path import listed, require_one_episode, series


def generalized_advantages(
    rewards: Array,
    values: Array,
    next_values: Array,
    ends: Array,
    discounts: Array | float,
    gae_lambda: float,
    ratios: Array | None = None,
) -> Array:
    """Return A[t] = c[t] (δ[t] + γλ A[t + 1]), where δ[t] = r[t] + γ V(next) - V.

    With ratios c this is V-trace (Espeholt et al., 2018), and without them GAE (Schulman et al.,
    2016). ``next_values`` must be 0 after a termination. The shapes are as for `discounted`.
    """
    with np.errstate(all="ignore"):
        deltas = np.multiply(next_values, discounts, dtype=np.float64)
        deltas += rewards
        deltas -= values
    return discounted(deltas, discounts * gae_lambda, ends, ratios)


def q_lambda_returns(
    rewards: Array,
    next_values: Array,
    bonus: Array,
    terminated: Array,
    ends: Array,
    discount: float,
    trace_lambda: float,
) -> Array:
    """Return Peng's Q(λ): G[t] = r[t] + γ (bonus[t] + (1 - λ) Q(s', a') + λ G[t + 1]).

    At an end, Q(s', a') stands for G[t + 1], and after a termination there is only the reward.
    The trace has no off-policy correction (Kozuno et al., 2021).
    """
    later = bonus + np.where(ends, 1, 1 - trace_lambda) * next_values
    terms = rewards + discount * np.where(terminated, 0, later)
    return discounted(terms, discount * trace_lambda, ends | terminated)


def reached_by(flags: Array, ends: Array) -> Array:
    """Say which steps have a flag, or come before one in their episode."""
    return discounted(flags, 1.0, ends) > 0


def discounted(
    terms: Array, factors: Array | float, ends: Array | None = None, ratios: Array | None = None
) -> Array:
    """Return the discounted sums to each episode's end, along the first axis, in float64.

    ``terms`` may have columns, each with its own factor, and ``ends`` may have them too. Each
    step's sum is multiplied by its entry of ``ratios``, before earlier steps build on it.
    """
    matrix = np.ascontiguousarray(terms, np.float64).reshape(len(terms), math.prod(terms.shape[1:]))
    factors = np.full(matrix.shape[1], factors, np.float64)
    ends = np.zeros(len(terms), bool) if ends is None else np.ascontiguousarray(ends)
    ends = ends if ends.ndim == 2 else ends[:, None]
    ratios = np.zeros(0) if ratios is None else np.ascontiguousarray(ratios, np.float64)
    sums = np.empty(matrix.shape)
    _accumulate(frozen(matrix), factors, frozen(ends), frozen(ratios), sums)
    return sums.reshape(terms.shape)


@deferred_kernel
def _accumulate(terms: Array, factors: Array, ends: Array, ratios: Array, sums: Array) -> None:
    """Across an end nothing is multiplied, so a NaN stays within its episode."""
    last = len(sums) - 1
    ends_differ = ends.shape[1] > 1
    for t in range(last, -1, -1):
        ratio = ratios[t] if len(ratios) else 1.0
        for column in range(len(factors)):
            factor = factors[column]
            starts_afresh = t == last or factor == 0 or ends[t, column if ends_differ else 0]
            later = 0.0 if starts_afresh else factor * sums[t + 1, column]
            sums[t, column] = ratio * (terms[t, column] + later)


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
