"""The steps that a critic keeps from one call to the next. Each rank has its own.

Steps that have been fitted stay only if the policy can say how likely they still are. Steps of a
batch that was too small to fit stay in any case, until enough have gathered.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ... import checks
from ...batch import Batch, joined
from ...checks import Array
from ...optimizers.context import State
from ...ring import Ring
from ...storage.state_dicts import checked_state, prefixed, under, without
from .carry import CARRY, Carry
from .sampling import LOG_PROBS, LogProb, is_same_form, log_probs_of, sampled
from .transitions import SAMPLING, Given, other_observations, transitions

MIN_FIT_ROWS = 256  # Smaller batches are gathered, since each fit goes over the whole memory.
MAX_ROWS = 8192  # This is for the whole group.
MAX_VALUES = 2**22  # Wide observations, such as images, get fewer rows.


class Memory(NamedTuple):
    width: int
    heads: int
    carry: Carry
    fitted: Ring = Ring()
    gathered: Batch | None = None

    def with_steps(
        self, fresh: Batch, given: Given, log_prob: LogProb | None, due: bool, ranks: int
    ) -> tuple[Batch, Ring]:
        """Return the steps to fit or to gather, and the fitted ones as they will be after a fit.

        Without a policy the fitted steps cannot be used, and they stay as they are for a later
        call. A rank without paths has none to ask, since nothing shows the form that it takes.
        """
        if not (log_prob is None or callable(log_prob)):
            raise TypeError(
                "log_prob must be a function of observations and actions, "
                f"got {type(log_prob).__name__}"
            )
        gathered = [self.gathered] if self.gathered else []
        plain = Batch(
            {name: fresh[name] for name in fresh.columns if not name.startswith(SAMPLING)}
        )
        if log_prob is None or given.actions is None:
            return joined([*gathered, plain]), self.fitted

        capacity = max(1, min(MAX_ROWS // ranks, MAX_VALUES // self.width))
        fresh = sampled(fresh, log_prob, given, kept_rows=max(capacity, MIN_FIT_ROWS))
        known = [steps for steps in gathered if is_same_form(steps, fresh)]
        if not due:
            return joined([*gathered, fresh if known == gathered else plain]), self.fitted
        ring = self.fitted
        if ring.rows and not is_same_form(Batch(ring.arrays), fresh):
            ring = Ring()
        steps = joined([*ring.parts(), *known, fresh])
        earlier = steps.select(slice(len(steps) - len(fresh)))
        ratios = np.ones(len(steps))
        log_ratios = log_probs_of(earlier, log_prob, given) - earlier[LOG_PROBS]
        ratios[: len(earlier)] = np.exp(np.minimum(log_ratios, 0))
        steps = steps.with_columns(ratios=ratios, new=np.arange(len(steps)) >= ring.rows)
        ring = ring.added(steps.select(slice(ring.rows, None)), capacity)
        # Gathered steps that the policy cannot be asked about are recent, and are fitted this once.
        if known != gathered:
            steps = joined([*gathered, Batch({name: steps[name] for name in plain.columns})])
        return steps, ring

    def entries(self) -> State:
        entries = dict(self.carry.entries())
        if self.fitted.rows:
            entries |= prefixed("fitted.", _stored(joined(self.fitted.parts())))
        if self.gathered:
            entries |= prefixed("gathered.", _stored(self.gathered))
        return entries

    def restored(self, entries: Mapping[str, Any]) -> "Memory":
        """The arrays' lengths and dtypes vary, but must agree."""
        arrays = {name: checks.numeric(f"state['own.{name}']", a) for name, a in entries.items()}
        carry = self.carry.restored(arrays)
        arrays = without(arrays, CARRY)
        template: dict[str, Array] = {}
        for store in ("fitted.", "gathered."):
            if given := under(store, arrays):
                template |= prefixed(store, self._template(given))
        arrays = under("own.", checked_state(prefixed("own.", arrays), prefixed("own.", template)))

        fitted, gathered = (
            _recalled(under("fitted.", arrays)),
            _recalled(under("gathered.", arrays)),
        )
        ring = Ring().added(fitted, len(fitted)) if fitted else Ring()
        return Memory(self.width, self.heads, carry, ring, gathered)

    def _template(self, given: State) -> State:
        elsewhere = given.get("leads_elsewhere", np.zeros(0))
        rows = elsewhere.size
        shapes = {
            "observations": (rows, self.width),
            "other_observations": (np.count_nonzero(elsewhere), self.width),
            **{
                name: (rows, *a.shape[1:]) for name, a in given.items() if name.startswith(SAMPLING)
            },
        }
        if under(SAMPLING, given):
            shapes[LOG_PROBS] = (rows,)
        template = {
            name: np.empty(shape, given.get(name, elsewhere).dtype)
            for name, shape in shapes.items()
        }
        flags = {name: np.empty(rows, bool) for name in ("leads_elsewhere", "terminated", "ends")}
        return {**template, **flags, "rewards": np.empty((rows, self.heads))}


def _stored(steps: Batch) -> State:
    """Return the steps with each observation only once."""
    others, successors = other_observations(steps)
    sampling = [name for name in steps.columns if name.startswith(SAMPLING)]
    return {
        "observations": steps["observations"],
        "leads_elsewhere": successors >= len(steps),
        "other_observations": others.astype(np.result_type(others, steps["observations"])),
        **{name: steps[name] for name in ("rewards", "terminated", "ends", *sampling)},
    }


def _recalled(arrays: State) -> Batch | None:
    if not arrays:
        return None
    observations, others = arrays["observations"], arrays["other_observations"]
    following = np.roll(observations, -1, axis=0).astype(others.dtype)
    following[arrays["leads_elsewhere"]] = others
    sampling = {name: array for name, array in arrays.items() if name.startswith(SAMPLING)}
    rewards, terminated, ends = arrays["rewards"], arrays["terminated"], arrays["ends"]
    return transitions(observations, following, rewards, terminated, ends, sampling)
