"""A model's parameters as one flat vector, as rllab has them."""

from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..optimizers.context import State
from .core import checked_like
from .learner import Learner


def flat_parameters(learner: Learner, state: State, trainable: bool) -> Array:
    sizes = learner.param_sizes(state, trainable)
    parts = [state[name].ravel()[:size] for name, size in sizes.items()]
    return np.concatenate(parts) if parts else np.zeros(0)


def with_flat_parameters(learner: Learner, state: State, flat: Any, trainable: bool) -> State:
    """The state, with the entries that make up the vector replaced."""
    flat = checks.numeric("flat", flat)
    sizes = learner.param_sizes(state, trainable)
    total = sum(sizes.values())
    if flat.shape != (total,):
        raise ValueError(f"flat must have shape ({total},), got {flat.shape}")
    if not np.isfinite(flat).all():
        raise ValueError(f"flat must be finite, got {flat[~np.isfinite(flat)][0]} in it")

    changed = dict(state)
    start = 0
    for name, size in sizes.items():
        # The check below casts it back, and refuses a value that its dtype cannot hold.
        changed[name] = state[name].astype(np.float64)
        changed[name].flat[:size] = flat[start : start + size]
        start += size
    return checked_like(changed, state)
