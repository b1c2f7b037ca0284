"""The steps that a critic keeps from one call to the next. Each rank has its own.

Steps that have been fitted stay only if the policy can say how likely they still are. Steps of a
batch that was too small to fit stay in any case, until enough have gathered. The two kinds are
stored apart, so that gathering does not touch the many fitted ones.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ...fitting.learner import OWN_PREFIX, State
from ...storage.state_dicts import checked_state, prefixed, under
from .batches import Batch
from .resets import LastEnds
from .sampling import LOG_PROBS, CurrentPolicy, is_same_form
from .transitions import Transitions, joined

FITTED = OWN_PREFIX + "fitted."
GATHERED = OWN_PREFIX + "gathered."
ENDS = OWN_PREFIX + "ends."  # The next batch may begin with the resets that these call for.
ANCHORS = OWN_PREFIX + "anchors"  # These are the observations that `anchors.py` holds still.
MIN_FIT_ROWS = 256  # Smaller batches are gathered, since each fit goes over the whole memory.
MAX_ROWS = 8192  # This is for the whole group.
MAX_VALUES = 2**22  # Wide observations, such as images, get fewer rows.
_SAMPLING = "sampling."


def capacity(width: int, ranks: int) -> int:
    """How many fitted steps one rank keeps."""
    return max(1, min(MAX_ROWS // ranks, MAX_VALUES // width))


def with_batch(
    state: State, batch: Batch, policy: CurrentPolicy | None, capacity: int, due: bool
) -> tuple[Transitions, Transitions | None]:
    """Return the steps to fit or to gather, and those to remember after a fit.

    Without a policy the fitted steps cannot be used, and they stay as they are for a later call.
    """
    gathered = [recalled(state, GATHERED)] if count(state, GATHERED) else []
    if policy is None:
        return joined([*gathered, batch.usable_steps]), None
    fresh = policy.sampled(kept_rows=max(capacity, MIN_FIT_ROWS))
    fitted = [recalled(state, FITTED)] if due and count(state, FITTED) else []
    known = [steps for steps in fitted + gathered if is_same_form(steps, fresh)]
    if not due:
        return joined([*gathered, fresh]), None
    remembered = joined([*map(policy.corrected, known), fresh])
    # Gathered steps that the policy cannot be asked about are recent, and are fitted this once.
    unknown = [steps for steps in gathered if not is_same_form(steps, fresh)]
    return joined([*unknown, remembered]), remembered.last(capacity)


def lasting_part(state: State) -> dict[str, Array]:
    """The entries that stay unless a fit replaces them."""
    return {name: array for name, array in state.items() if name.startswith((FITTED, ANCHORS))}


def with_fitted(own: State, steps: Transitions) -> dict[str, Array]:
    others = {name: array for name, array in own.items() if not name.startswith(FITTED)}
    return {**others, **stored(steps, FITTED)}


def stored(steps: Transitions, store: str) -> State:
    """The steps as entries of a state, with each observation stored once."""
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
        **prefixed(_SAMPLING, steps.sampling),
    }
    # Copies neither follow the caller's buffers, nor keep a large batch alive.
    return prefixed(store, {name: array.copy() for name, array in arrays.items()})


def count(state: State, store: str) -> int:
    return len(state.get(store + "rewards", ()))


def stored_ends(ends: LastEnds | None) -> dict[str, Array]:
    return prefixed(ENDS, ends._asdict()) if ends is not None and ends.envs.any() else {}


def recalled_ends(state: State) -> LastEnds | None:
    arrays = under(ENDS, state)
    return LastEnds(**arrays) if arrays else None


def recalled(state: State, store: str) -> Transitions:
    arrays = under(store, state)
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
        new=np.full(len(following), store == GATHERED),
        sampling=under(_SAMPLING, arrays),
    )


def checked_memory(entries: Mapping[str, Any], width: int, heads: int) -> State:
    """Copies of a stored memory's arrays, whose lengths and dtypes vary but must agree."""
    arrays = {name: checks.numeric(f"state[{name!r}]", value) for name, value in entries.items()}
    template: dict[str, Any] = {}
    for store in (FITTED, GATHERED):
        if given := under(store, arrays):
            template |= prefixed(store, _template(given, width, heads))
    if ANCHORS in arrays:
        anchors = arrays[ANCHORS]
        template[ANCHORS] = np.empty((*anchors.shape[:1], width), anchors.dtype)
    if ends := under(ENDS, arrays):
        envs = ends.get("envs", np.zeros(0))
        dtype = ends.get("observations", envs).dtype
        template[ENDS + "envs"] = np.empty(envs.size, bool)
        template[ENDS + "observations"] = np.empty((np.count_nonzero(envs), width), dtype)
    return checked_state(arrays, template)


def _template(given: State, width: int, heads: int) -> State:
    elsewhere = given.get("leads_elsewhere", np.zeros(0))
    rows = elsewhere.size
    shapes = {
        "observations": (rows, width),
        "other_observations": (np.count_nonzero(elsewhere), width),
        **{name: (rows, *a.shape[1:]) for name, a in given.items() if name.startswith(_SAMPLING)},
    }
    if under(_SAMPLING, given):
        shapes[_SAMPLING + LOG_PROBS] = (rows,)
    template = {
        name: np.empty(shape, given.get(name, elsewhere).dtype) for name, shape in shapes.items()
    }
    flags = {name: np.empty(rows, bool) for name in ("leads_elsewhere", "terminated", "ends")}
    return {**template, **flags, "rewards": np.empty((rows, heads))}
