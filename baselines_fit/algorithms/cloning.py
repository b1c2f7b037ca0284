"""Behaviour cloning, which gives an on-policy algorithm its first policy."""

from itertools import pairwise

import numpy as np

from ..checks import Array
from ..critics.transitions import SEEN_ROWS, NewSteps
from ..data.batch import Batch
from ..engines.losses import Imitation
from ..optimizers.context import Context, State
from ..optimizers.descent import Schedule, adam_entries, descend
from ..parallel.group import ALONE
from .surrogate import SurrogateLearner

_ROUNDS = 40
_ROUND_STEPS = 100
_MINIBATCH_ROWS = 128
_RATE = 3e-3
# The clone of a rule would be sure of itself, and never try anything better. So its numbers keep
# this share of their first std, and its choices this much of the uniform distribution.
_KEPT_STD = 0.5
_KEPT_UNIFORM = 0.1


def cloned(
    learner: SurrogateLearner, state: State, shown: NewSteps, rng: np.random.Generator
) -> State:
    """Return the state of a policy that takes the actions shown. Every rank computes the same."""
    observations = shown.steps["observations"][:, learner.seen_columns]
    actions = learner.actions.kept(shown.actions, "actions")
    rows = _ROUND_STEPS * _MINIBATCH_ROWS
    context = Context(ALONE, rng, 1, np.array([rows]), rounding=shown.steps.rounding)

    seen = observations[rng.permutation(len(observations))[:SEEN_ROWS]]
    state = learner.with_observations_seen(state, seen, context)
    state = {**state, **adam_entries(learner.network.size, "float32")}
    rates = np.linspace(_RATE, 0, _ROUNDS + 1)
    for first_rate, final_rate in pairwise(rates):
        drawn = rng.integers(len(actions), size=rows)
        columns = {
            "inputs": learner.standardized(state, observations[drawn]),
            "actions": _smoothed(learner, actions[drawn], rng),
        }
        schedule = Schedule(_ROUND_STEPS, 1, first_rate, final_rate)
        loss = Imitation(learner.distribution)
        state = descend(learner.engine, loss, state, Batch(columns), schedule, context)
    return {**state, "x_rounding": np.array(context.rounding)}


def _smoothed(learner: SurrogateLearner, actions: Array, rng: np.random.Generator) -> Array:
    numbers, choices = np.hsplit(actions, [learner.actions.numbers])
    noise = _KEPT_STD * learner.network.init_std * rng.standard_normal(numbers.shape)
    sizes = np.array(learner.actions.sizes, int)
    mixed = (1 - _KEPT_UNIFORM) * choices + _KEPT_UNIFORM / np.repeat(sizes, sizes)
    return np.hstack([numbers + noise, mixed]).astype(np.float32)
