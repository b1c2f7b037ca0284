"""Importance ratios: how much less likely the caller's policy has become to take earlier steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch
from ..envs.nested import leaf_names, map_nested, named_leaves
from .transitions import SAMPLING, NewSteps

LogProb = Callable[[Any, Any], Any]
LOG_PROBS = SAMPLING + "log_probs"


class Importance:
    """Asks ``log_prob`` about steps, in the form that the caller's own arrays have in this call.

    ``columns`` are what a step must keep for that.
    """

    def __init__(self, log_prob: LogProb, new: NewSteps, is_box: bool) -> None:
        if not callable(log_prob):
            raise TypeError(
                "log_prob must be a function of observations and actions, "
                f"got {type(log_prob).__name__}"
            )
        self._log_prob = log_prob
        self._actions = leaf_names(new.actions, SAMPLING + "actions")
        self.columns = named_leaves(new.actions, SAMPLING + "actions")
        # Observations in a box follow from the flat ones.
        self._box = new.observations[:0] if is_box else None
        if not is_box:
            self._observations = leaf_names(new.observations, SAMPLING + "observations")
            self.columns |= named_leaves(new.observations, SAMPLING + "observations")

    def with_log_probs(self, fresh: Batch, kept_rows: int) -> Batch:
        """Add the log-probabilities of the last ``kept_rows``, since no others can be replayed."""
        log_probs = np.zeros(len(fresh))
        log_probs[-kept_rows:] = self._log_probs(fresh.select(slice(-kept_rows, None)))
        if np.isneginf(log_probs).any():
            raise ValueError(
                "log_prob returned -inf for an action of this batch; it must be that of the "
                "policy which took the actions, so update the critic before the policy"
            )
        return fresh.with_columns(**{LOG_PROBS: log_probs})

    def ratios(self, steps: Batch) -> Array:
        """Return min(1, each action's probability now / its probability when it was taken)."""
        return np.exp(np.minimum(self._log_probs(steps) - steps[LOG_PROBS], 0))

    def can_ask_about(self, earlier: Batch) -> bool:
        """Steps with other parts, such as a mask, are another policy's. A new shape is an error."""
        names = {name for name in earlier.columns if name.startswith(SAMPLING)}
        if names != {*self.columns, LOG_PROBS}:
            return False
        for name, column in self.columns.items():
            if column.shape[1:] != (shape := earlier.columns[name].shape[1:]):
                raise ValueError(
                    f"{name.removeprefix(SAMPLING)} must keep the form that the critic remembers, "
                    f"in which a step has the shape {shape}, got {column.shape[1:]}"
                )
        return True

    def _log_probs(self, steps: Batch) -> Array:
        rows = len(steps)
        if rows == 0:
            return np.zeros(0)

        # The function gets copies, which it may write to or hand to PyTorch.
        if (like := self._box) is not None:
            observations = steps["observations"].astype(like.dtype).reshape(-1, *like.shape[1:])
        else:
            observations = map_nested(lambda name: steps[name].copy(), self._observations)
        actions = map_nested(lambda name: steps[name].copy(), self._actions)
        answer = checks.numeric("the result of log_prob", self._log_prob(observations, actions))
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
