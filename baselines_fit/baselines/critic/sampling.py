"""Asks the caller's policy how likely steps are, to correct for how it has changed since."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ...paths import spaces
from ...paths.nested import named_leaves, with_leaves
from .batches import Batch
from .transitions import Transitions

LogProb = Callable[[Any, Any], Any]
LOG_PROBS = "log_probs"


@dataclass(frozen=True)
class CurrentPolicy:
    """The caller's ``log_prob``, and a batch that shows the form in which it takes steps."""

    log_prob: LogProb
    batch: Batch
    space: spaces.Space

    def sampled(self, kept_rows: int) -> Transitions:
        """The batch's usable steps, with what it takes to ask about them again.

        Only the last ``kept_rows`` can be remembered, so the others get no log-probability.
        """
        batch = self.batch
        sampling = named_leaves(batch.actions, "actions")
        if "box" not in self.space:  # A box's observations follow from the flat ones.
            sampling |= named_leaves(batch.observations, "observations")
        steps = replace(batch.transitions, sampling=sampling).where(batch.usable)
        log_probs = np.zeros(len(steps))
        log_probs[-kept_rows:] = self._log_probs(steps.last(kept_rows))
        if np.isneginf(log_probs).any():
            raise ValueError(
                "log_prob returned -inf for an action of this batch; it must be that of the "
                "policy which took the actions, so update the critic before the policy"
            )
        return replace(steps, sampling={**steps.sampling, LOG_PROBS: log_probs})

    def corrected(self, earlier: Transitions) -> Transitions:
        """Earlier steps, each with its ratio under this policy."""
        log_ratios = self._log_probs(earlier) - earlier.sampling[LOG_PROBS]
        return replace(earlier, ratios=np.exp(np.minimum(log_ratios, 0)))

    def _log_probs(self, steps: Transitions) -> Array:
        rows = len(steps)
        if rows == 0:
            return np.zeros(0)
        # The function gets copies, which it may write to or hand to PyTorch.
        leaves = {name: array.copy() for name, array in steps.sampling.items()}
        like = self.batch.observations
        if "box" in self.space:
            observations = steps.observations.astype(like.dtype).reshape(-1, *like.shape[1:])
        else:
            observations = with_leaves(like, "observations", leaves)
        actions = with_leaves(self.batch.actions, "actions", leaves)

        answer = checks.numeric("the result of log_prob", self.log_prob(observations, actions))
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


def current_policy(log_prob: Any, batch: Batch, space: spaces.Space) -> CurrentPolicy | None:
    """A rank without paths has no policy to ask, since nothing shows the form that it takes."""
    if not (log_prob is None or callable(log_prob)):
        raise TypeError(
            "log_prob must be a function of observations and actions, "
            f"got {type(log_prob).__name__}"
        )
    if log_prob is None or batch.actions is None:
        return None
    return CurrentPolicy(log_prob, batch, space)


def is_same_form(earlier: Transitions, fresh: Transitions) -> bool:
    """Whether the policy can be asked about the earlier steps as it is about the fresh ones.

    Steps with other parts, such as a mask, are another policy's. A changed shape is a mistake.
    """
    if earlier.sampling.keys() != fresh.sampling.keys():
        return False
    for name, array in fresh.sampling.items():
        if array.shape[1:] != earlier.sampling[name].shape[1:]:
            raise ValueError(
                f"{name} must keep the form that the critic remembers, in which a step has the "
                f"shape {earlier.sampling[name].shape[1:]}, got {array.shape[1:]}"
            )
    return True
