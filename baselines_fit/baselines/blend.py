"""How ValueBaseline weighs its two models, from their errors on batches that they had not seen."""

import numpy as np

from ..checks import Array
from ..fitting.learner import State

_ERROR_MEMORY = 0.7
_SHARPNESS = 3  # A model's weight is its recent squared error to the minus this.
_BIAS_MEMORY = 0.8
_BIAS_PRIOR = 0.02  # Biases whose squares add up to less than this are not yet a trend.
# Bootstrapped targets feed the correction back into itself; at more than this it overshoots.
_MAX_PERSISTENCE = 0.5


def initial_state() -> State:
    # The bias is the last one, the sum of each times the one before, and the sum of squares.
    return {"blend.errors": np.zeros(2), "blend.bias": np.zeros(3)}


def started(state: State) -> State:
    """After the first fit, the two count the same."""
    return state if state["blend.errors"].any() else {**state, "blend.errors": np.full(2, 1e-3)}


def weights(state: State) -> Array:
    """Of the network and the ridge model. Before the first fit they are 0."""
    errors = np.abs(state["blend.errors"])
    if not errors.any():
        return errors
    # Products, since `**` can round differently on the machines of a group.
    powers = np.prod([errors[::-1] / errors.max()] * _SHARPNESS, axis=0)
    return powers / powers.sum()


def expected_bias(state: State) -> float:
    """While a policy improves, each batch's returns lie above the last fit's.

    This repeats as much of the last bias as biases have lately repeated.
    """
    last, products, squares = state["blend.bias"].tolist()
    persistence = min(max(products / (abs(squares) + _BIAS_PRIOR), 0.0), _MAX_PERSISTENCE)
    return persistence * last * state["y_std"].item()


def scored(state: State, means: Array, variances: Array) -> State:
    """Take in the mean and variance of each model's residuals on a new batch."""
    errors = means * means + variances
    if not (state["blend.errors"].any() and 0 < errors.sum() < np.inf):
        return state
    last, products, squares = state["blend.bias"]
    bias = np.clip((weights(state) * means).sum() / state["y_std"].item(), -1, 1)
    trend = [bias, _BIAS_MEMORY * products + bias * last, _BIAS_MEMORY * squares + last * last]
    shares = _ERROR_MEMORY * state["blend.errors"] + errors / errors.sum()
    return {**state, "blend.errors": shares, "blend.bias": np.array(trend)}
