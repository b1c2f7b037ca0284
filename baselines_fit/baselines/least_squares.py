"""Regularised least squares from sums, which add across chunks and ranks."""

import math
from collections.abc import Callable

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..engines.base import Prediction
from ..networks.gaussian import HALF_LOG_2PI
from ..optimizers.base import DivergedError
from ..parallel.group import Group

_PREDICT_VALUES = 2**19
_ATTEMPTS = 12


def solve(gram: Array, right: Array, penalty: float | Array, group: Group) -> Array:
    """Give ``(gram + diag(penalty))⁻¹ right``. Rank 0 solves, as LAPACK varies by machine."""
    if not (np.isfinite(gram).all() and np.isfinite(right).all()):
        raise DivergedError("the normal equations overflowed")
    return group.broadcast(_solve(gram, right, penalty) if group.rank == 0 else right)


def _solve(gram: Array, right: Array, penalty: float | Array) -> Array:
    from scipy.linalg import LinAlgError, cho_factor, cho_solve

    # Rounding in the sums outweighs a penalty that is tiny beside a column's own scale.
    for floor in np.logspace(-13, -2, _ATTEMPTS):
        matrix = gram.copy()
        added = np.maximum(penalty, floor * gram.diagonal()) + 1e-300
        matrix[np.diag_indices_from(matrix)] += added
        try:
            return cho_solve(cho_factor(matrix, overwrite_a=True, check_finite=False), right)
        except LinAlgError:
            continue
    return np.full_like(right, np.nan)


def unit_loss(squared_error: float, target_variance: float) -> float:
    """Give the regressor's loss for a fixed std, so that all baselines log on one scale."""
    if not target_variance:
        return HALF_LOG_2PI
    return HALF_LOG_2PI + 0.5 * squared_error / target_variance


def predict_in_chunks(xs: Array, values: Callable[[Array], Array]) -> Prediction:
    """Apply a function of rows in bounded memory. Rows that are not finite get NaN."""
    means = np.empty((len(xs), 1))
    chunk_rows = max(1, _PREDICT_VALUES // xs.shape[1])
    bad_rows = 0
    for start in range(0, len(xs), chunk_rows):
        span = slice(start, start + chunk_rows)
        finite = Batch({"xs": xs[span]}).finite()
        with np.errstate(all="ignore"):
            means[span, 0] = np.where(finite, values(xs[span]), math.nan)
        bad_rows += int(np.count_nonzero(~finite))
    return Prediction(means, bad_rows)
