"""How ValueBaseline weighs its two models, from their errors on batches that they had not seen."""

from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..optimizers.context import State

_ERROR_MEMORY = 0.7
_SHARPNESS = 3  # A model's weight is its recent squared error to the power of minus this.
_BIAS_MEMORY = 0.8
_BIAS_PRIOR = 0.02  # Biases whose squares add up to less than this are not yet a trend.
# Bootstrapped targets feed the correction back into itself, and at more than this it overshoots.
_MAX_PERSISTENCE = 0.5


class _Trend(NamedTuple):
    """The blend's mean errors on new batches, in units of the targets' std."""

    last: float
    products: float  # This is a fading sum of each error times the one before.
    squares: float  # This is the same for the squares of those earlier errors.


def initial_state() -> State:
    return {"blend.errors": np.zeros(2), "blend.bias": np.zeros(len(_Trend._fields))}


def started(state: State) -> State:
    """After the first fit, the two models count the same."""
    if state["blend.errors"].any():
        return state
    return {**state, "blend.errors": np.full(2, 1e-3)}


def weights(state: State) -> Array:
    """Give the network's weight and the ridge model's. Both are 0 before the first fit."""
    errors = np.abs(state["blend.errors"])
    if not errors.any():
        return errors
    # With two models, weighing by the other's error is weighing by the inverse of one's own.
    others = errors[::-1] / errors.max()
    # This multiplies, since `**` can round differently on the machines of a group.
    powers = np.prod([others] * _SHARPNESS, axis=0)
    return powers / powers.sum()


def expected_bias(state: State) -> float:
    """While a policy improves, each batch's returns lie above the last fit's.

    This repeats as much of the last bias as biases have lately repeated.
    """
    trend = _Trend(*state["blend.bias"].tolist())
    slope = trend.products / (abs(trend.squares) + _BIAS_PRIOR)
    persistence = min(max(slope, 0.0), _MAX_PERSISTENCE)
    return persistence * trend.last * state["y_std"].item()


def scored(state: State, means: Array, variances: Array) -> State:
    """Take in the mean and the variance of each model's residuals on a new batch."""
    errors = means * means + variances
    if not (state["blend.errors"].any() and 0 < errors.sum() < np.inf):
        return state
    shares = _ERROR_MEMORY * state["blend.errors"] + errors / errors.sum()

    old = _Trend(*state["blend.bias"])
    bias = np.clip((weights(state) * means).sum() / state["y_std"].item(), -1, 1)
    trend = _Trend(
        last=bias,
        products=_BIAS_MEMORY * old.products + bias * old.last,
        squares=_BIAS_MEMORY * old.squares + old.last * old.last,
    )
    return {**state, "blend.errors": shares, "blend.bias": np.array(trend)}
