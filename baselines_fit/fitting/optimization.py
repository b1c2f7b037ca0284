"""What the learners of networks share: the entries of their states, and running an optimiser."""

import math

import numpy as np

from ..optimizers.base import NonFiniteGradientError, Optimizer
from ..optimizers.objective import Objective
from ..stats.normalization import Normalization
from ..storage.state_dicts import prefixed, under
from .learner import DivergedError, State, Step

# The entries of a state whose names begin with this are the optimiser's own.
OPTIMIZER_PREFIX = "optimizer."


def constants_of(state: State) -> Normalization:
    """Return the constants that a state's inputs and targets are standardised with."""
    return Normalization(state["x_mean"], state["x_std"], state["y_mean"], state["y_std"])


def optimize(optimizer: Optimizer, objective: Objective, state: State) -> Step:
    """Run an optimiser on one batch, from the state's parameters and the optimiser's entries."""
    try:
        point, optimizer_state = optimizer.minimize(objective, under(OPTIMIZER_PREFIX, state))
    except NonFiniteGradientError:
        raise DivergedError("the loss or its gradient was not finite at the start") from None
    # The start is measured only now, since most optimisers will have done it on their way.
    before = objective.measure(objective.origin)
    after = objective.measure(point)
    params = objective.params_at(point)
    has_trust_region = objective.step_size is not None
    return Step(
        state={**state, "params": params, **prefixed(OPTIMIZER_PREFIX, optimizer_state)},
        loss_before=before.loss,
        loss_after=after.loss,
        kl=after.kl if has_trust_region else math.nan,
        stalled=has_trust_region and np.array_equal(params, objective.start),
        evaluations=objective.evaluations,
    )
