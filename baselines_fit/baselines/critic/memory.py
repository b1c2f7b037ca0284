"""The steps that a critic keeps from one call to the next. Each rank has its own.

Steps that have been fitted stay only if the policy can say how likely they still are. Steps of a
batch that was too small to fit stay in any case, until enough have gathered.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ...paths import spaces
from ...paths.nested import named_leaves, with_leaves
from ...regressors.learner import OWN_PREFIX, State
from ...state_dicts import checked_state, prefixed, under
from .batches import Batch
from .transitions import Transitions

LogProb = Callable[[Any, Any], Any]

MAX_ROWS = 8192  # This is for the whole group. Four times as many gave no gain, and were slower.
MAX_VALUES = 2**22  # Wide observations, such as images, get fewer rows.
_SAMPLING = "sampling."
_LOG_PROBS = "log_probs"


def capacity(width: int, ranks: int) -> int:
    """How many fitted steps one rank keeps."""
    return max(1, min(MAX_ROWS // ranks, MAX_VALUES // width))


def as_state(steps: Transitions) -> State:
    """The steps as a state's own part, with each observation stored once."""
    if len(steps) == 0:
        return {}
    elsewhere = steps.leads_elsewhere()
    arrays = {
        "observations": steps.observations,
        "leads_elsewhere": elsewhere,
        "other_observations": steps.next_observations[elsewhere],
        "rewards": steps.rewards,
        "terminated": steps.terminated,
        "ends": steps.ends,
        "new": steps.new,
        **prefixed(_SAMPLING, steps.sampling),
    }
    # Copies neither follow the caller's buffers, nor keep a large batch alive.
    return prefixed(OWN_PREFIX, {name: array.copy() for name, array in arrays.items()})


def from_state(state: State) -> Transitions | None:
    arrays = under(OWN_PREFIX, state)
    if not arrays:
        return None
    others = arrays["other_observations"]
    following = np.roll(arrays["observations"], -1, axis=0).astype(others.dtype)
    following[arrays["leads_elsewhere"]] = others
    return Transitions(
        observations=arrays["observations"],
        next_observations=following,
        rewards=arrays["rewards"],
        terminated=arrays["terminated"],
        ends=arrays["ends"],
        ratios=np.ones(len(following)),
        new=arrays["new"],
        sampling=under(_SAMPLING, arrays),
    )


def checked_memory(entries: Mapping[str, Any], width: int, heads: int) -> State:
    """Copies of a stored memory's arrays, whose lengths and dtypes vary but must agree."""
    if not entries:
        return {}
    given = {
        name: checks.numeric(f"state[{OWN_PREFIX + name!r}]", value)
        for name, value in under(OWN_PREFIX, entries).items()
    }
    elsewhere = given.get("leads_elsewhere", np.zeros(0))
    rows = elsewhere.size
    shapes = {
        "observations": (rows, width),
        "other_observations": (np.count_nonzero(elsewhere), width),
        **{name: (rows, *a.shape[1:]) for name, a in given.items() if name.startswith(_SAMPLING)},
    }
    if under(_SAMPLING, given):
        shapes[_SAMPLING + _LOG_PROBS] = (rows,)
    template = {
        name: np.empty(shape, given.get(name, elsewhere).dtype) for name, shape in shapes.items()
    }
    template["rewards"] = np.empty((rows, heads))
    for name in ("leads_elsewhere", "terminated", "ends", "new"):
        template[name] = np.empty(rows, bool)
    return checked_state(entries, prefixed(OWN_PREFIX, template))


def recalled(
    remembered: Transitions | None,
    batch: Batch,
    space: spaces.Space,
    log_prob: LogProb | None,
    kept_rows: int,
) -> Transitions:
    """The remembered steps, each with its ratio under today's policy, and then the batch's.

    Only the batch's last ``kept_rows`` can be remembered, so the policy is not asked about others.
    """
    if log_prob is None:
        if remembered is None or remembered.sampling:
            return batch.usable_steps
        return remembered.followed_by(batch.usable_steps)
    if batch.actions is None:
        # This rank has no paths to show the form that log_prob takes, so it forgets its steps.
        return batch.transitions

    sampling = {**named_leaves(batch.actions, "actions"), _LOG_PROBS: np.zeros(len(batch.valid))}
    if "box" not in space:  # A box's observations follow from the flat ones.
        sampling |= named_leaves(batch.observations, "observations")
    fresh = replace(batch.transitions, sampling=sampling).where(batch.usable)
    if remembered is None or not remembered.sampling:
        remembered = fresh.last(0)
    _require_same_form(remembered.sampling, fresh.sampling)

    steps = remembered.followed_by(fresh)
    old = len(remembered)
    asked = np.r_[:old, max(old, len(steps) - kept_rows) : len(steps)]
    if len(asked) == 0:
        return steps
    now = _log_probs(log_prob, steps, asked, batch, space)
    if np.isneginf(now[old:]).any():
        raise ValueError(
            "log_prob returned -inf for an action of this batch; it must be the log-probability "
            "under the policy that took the actions, so call it before the policy's update"
        )
    # `followed_by` made these arrays, so nobody else holds them.
    steps.ratios[:old] = np.exp(np.minimum(now[:old] - remembered.sampling[_LOG_PROBS], 0))
    steps.sampling[_LOG_PROBS][asked[old:]] = now[old:]
    return steps


def _require_same_form(remembered: Mapping[str, Array], fresh: Mapping[str, Array]) -> None:
    for argument in ("observations", "actions"):
        before, now = (
            {name: a.shape[1:] for name, a in arrays.items() if name.startswith(argument)}
            for arrays in (remembered, fresh)
        )
        if before != now:
            raise ValueError(
                f"{argument} must keep the form that the critic remembers, in which a step has "
                f"the shapes {before}, got {now}; a call without log_prob clears the memory"
            )


def _log_probs(
    log_prob: LogProb, steps: Transitions, asked: Array, batch: Batch, space: spaces.Space
) -> Array:
    """The policy's answer for some of the steps, which it gets in the form that the batch had."""
    leaves = {name: array[asked] for name, array in steps.sampling.items()}
    if "box" in space:
        observations = steps.observations[asked].reshape(-1, *batch.observations.shape[1:])
    else:
        observations = with_leaves(batch.observations, "observations", leaves)
    actions = with_leaves(batch.actions, "actions", leaves)

    answer = checks.numeric("the result of log_prob", log_prob(observations, actions))
    if answer.shape not in ((len(asked),), (len(asked), 1)):
        raise ValueError(
            f"log_prob must return one number for each of its {len(asked)} rows, summed over the "
            f"parts of an action, got shape {answer.shape}"
        )
    answer = answer.ravel().astype(np.float64)
    wrong = np.isnan(answer) | np.isposinf(answer)
    if wrong.any():
        raise ValueError(
            f"log_prob returned {answer[wrong][0]} for {wrong.sum()} of {len(asked)} finite rows"
        )
    return answer
