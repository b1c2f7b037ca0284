"""Regularised least squares from sums, which add across chunks and ranks."""

import math
from collections.abc import Callable

import numpy as np

from ..checks import Array
from ..engines.base import Prediction
from ..fitting.learner import DivergedError
from ..networks.gaussian import HALF_LOG_2PI
from ..parallel.group import Group

_PREDICT_VALUES = 2**19
_ATTEMPTS = 12


def solve(gram: Array, right: Array, penalty: float | Array, group: Group) -> Array:
    """``(gram + diag(penalty))⁻¹ right``, from rank 0, since LAPACK differs between machines."""
    if not (np.isfinite(gram).all() and np.isfinite(right).all()):
        raise DivergedError("the normal equations overflowed")
    return group.broadcast(_solve(gram, right, penalty) if group.rank == 0 else right)


def _solve(gram: Array, right: Array, penalty: float | Array) -> Array:
    from scipy.linalg import LinAlgError, cho_factor, cho_solve

    # Rounding in the sums outweighs a penalty that is tiny beside a column's own scale.
    for floor in np.logspace(-13, -2, _ATTEMPTS):
        matrix = gram.copy()
        matrix.flat[:: len(gram) + 1] += np.maximum(penalty, floor * gram.diagonal()) + 1e-300
        try:
            return cho_solve(cho_factor(matrix, overwrite_a=True, check_finite=False), right)
        except LinAlgError:
            continue
    return np.full_like(right, np.nan)


def unit_loss(squared_error: float, target_variance: float) -> float:
    """The regressor's loss for a fixed std, so that all baselines log on one scale."""
    return HALF_LOG_2PI + 0.5 * squared_error / target_variance if target_variance else HALF_LOG_2PI


def predict_in_chunks(xs: Array, values: Callable[[Array], Array]) -> Prediction:
    means, rows = np.empty((len(xs), 1)), max(1, _PREDICT_VALUES // xs.shape[1])
    bad_rows = 0
    for start in range(0, len(xs), rows):
        chunk = xs[start : start + rows]
        with np.errstate(all="ignore"):
            means[start : start + rows, 0] = values(chunk)
        if not (finite := np.isfinite(chunk)).all():
            bad = ~finite.all(axis=1)
            means[start : start + rows][bad], bad_rows = math.nan, bad_rows + int(bad.sum())
    return Prediction(means, means[:0], bad_rows)
