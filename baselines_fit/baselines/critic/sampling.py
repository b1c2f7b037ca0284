"""Asks the caller's policy how likely steps are, to correct for how it has changed since."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import checks
from ...batch import Batch
from ...checks import Array
from ...paths.nested import map_nested
from .transitions import SAMPLING, Given

LogProb = Callable[[Any, Any], Any]

LOG_PROBS = SAMPLING + "log_probs"


def log_probs_of(steps: Batch, log_prob: LogProb, given: Given) -> Array:
    """Ask the policy about the steps, in the form that the caller's own arrays have."""
    rows = len(steps)
    if rows == 0:
        return np.zeros(0)
    # The function gets copies, which it may write to or hand to PyTorch.
    like = given.observations
    if isinstance(like, np.ndarray):
        observations = steps["observations"].astype(like.dtype).reshape(-1, *like.shape[1:])
    else:
        observations = map_nested(lambda name: steps[name].copy(), like)
    actions = map_nested(lambda name: steps[name].copy(), given.actions)

    answer = checks.numeric("the result of log_prob", log_prob(observations, actions))
    if answer.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"log_prob must return one number for each of its {rows} rows, summed over the "
            f"parts of an action, got shape {answer.shape}"
        )
    answer = answer.ravel().astype(np.float64)
    wrong = np.isnan(answer) | np.isposinf(answer)
    if wrong.any():
        raise ValueError(
            f"log_prob returned {answer[wrong][0]} for {wrong.sum()} of {rows} finite rows"
        )
    return answer


def sampled(fresh: Batch, log_prob: LogProb, given: Given, kept_rows: int) -> Batch:
    """Add the log-probabilities of the last ``kept_rows``, since no others can be remembered."""
    log_probs = np.zeros(len(fresh))
    log_probs[-kept_rows:] = log_probs_of(fresh.select(slice(-kept_rows, None)), log_prob, given)
    if np.isneginf(log_probs).any():
        raise ValueError(
            "log_prob returned -inf for an action of this batch; it must be that of the "
            "policy which took the actions, so update the critic before the policy"
        )
    return fresh.with_columns(**{LOG_PROBS: log_probs})


def is_same_form(earlier: Batch, fresh: Batch) -> bool:
    """Whether the policy can be asked about the earlier steps as it is about the fresh ones.

    Steps with other parts, such as a mask, are another policy's. A changed shape is a mistake.
    """
    if earlier.columns.keys() != fresh.columns.keys():
        return False
    for name, column in fresh.columns.items():
        if column.shape[1:] != (shape := earlier.columns[name].shape[1:]):
            raise ValueError(
                f"{name.removeprefix(SAMPLING)} must keep the form that the critic remembers, in "
                f"which a step has the shape {shape}, got {column.shape[1:]}"
            )
    return True
