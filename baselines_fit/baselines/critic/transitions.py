"""Steps of experience laid end to end, and their form as the rows of a fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...checks import Array
from ...fitting.rows import Rows
from ...paths.returns import discounted_by_head

# After its rewards, a row's targets hold these fields.
ROW_FLAGS = ("terminated", "ends", "ratios", "new")


@dataclass(frozen=True)
class Transitions:
    """Every array has one row per step. A step is followed by its successor, unless it `ends`."""

    observations: Array  # These and the next ones are flat.
    next_observations: Array
    rewards: Array  # There is a column for each head.
    terminated: Array
    ends: Array
    ratios: Array  # min(1, the action's probability now / its probability when it was sampled)
    new: Array  # It is true for the rows that no fit has seen.
    # What the policy needs to give a row's probability again, and the one that it gave at first.
    sampling: Mapping[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rewards)

    def last(self, count: int) -> "Transitions":
        start = max(0, len(self) - count)
        return _combined(lambda array: array[start:], self)

    def where(self, kept: Array) -> "Transitions":
        """The marked rows. A step whose successor is left out now ends its path."""
        if kept.all():
            return self
        ends = self.ends | ~np.append(kept[1:], False)
        return _combined(lambda array: array[kept], replace(self, ends=ends))

    def leads_elsewhere(self) -> Array:
        """Whether each step's next observation differs from the following row's observation."""
        differs = np.ones(len(self), bool)
        differs[:-1] = (self.next_observations[:-1] != self.observations[1:]).any(axis=1)
        return differs

    def distinct_observations(self) -> tuple[Array, Array]:
        """The rows' observations and then all others; and where each row's next one is among them.

        Most steps lead to the following row, so this halves the work of computing values.
        """
        elsewhere = self.leads_elsewhere()
        successors = np.arange(1, len(self) + 1)
        successors[elsewhere] = len(self) + np.arange(np.count_nonzero(elsewhere))
        return np.concatenate([self.observations, self.next_observations[elsewhere]]), successors

    def advantages(
        self, values: Array, successors: Array, discounts: Array, gae_lambda: float
    ) -> Array:
        """V-trace (Espeholt et al., 2018), from the values of `distinct_observations`.

        δ[t] = r[t] + γ V(next) - V(observation), and A[t] = c[t] (δ[t] + γλ A[t + 1]).
        Where all the ratios c are 1, this is GAE.
        """
        next_values = np.where(self.terminated[:, None], 0, values[successors])
        deltas = self.rewards + discounts * next_values - values[: len(self)]
        return discounted_by_head(deltas, discounts * gae_lambda, self.ends, self.ratios)

    def as_rows(self, epsilon: float) -> Rows:
        """Rows that hold all that training needs, so that a failure's record can repeat it."""
        xs = np.hstack([self.observations, self.next_observations])
        ys = np.column_stack([self.rewards, *(getattr(self, name) for name in ROW_FLAGS)])
        return Rows(xs, ys, None, range(len(self)), epsilon)

    @staticmethod
    def from_rows(rows: Rows) -> "Transitions":
        xs, ys, _ = rows.read()
        observations, next_observations = np.hsplit(xs, 2)
        rewards, flags = np.hsplit(ys, [-len(ROW_FLAGS)])
        terminated, ends, ratios, new = flags.T
        return Transitions(
            observations, next_observations, rewards, terminated != 0, ends != 0, ratios, new != 0
        )


def joined(parts: Sequence[Transitions]) -> Transitions:
    """The parts end to end. An empty one is left out, so that its dtypes do not count."""
    filled = [part for part in parts if len(part)] or parts[-1:]
    if len(filled) == 1:
        return filled[0]
    return _combined(lambda *arrays: np.concatenate(arrays), *filled)


def _combined(combine: Callable[..., Array], *parts: Transitions) -> Transitions:
    """Apply a function to the corresponding arrays of the parts."""
    names = ("observations", "next_observations", "rewards", *ROW_FLAGS)
    arrays = {name: combine(*(getattr(part, name) for part in parts)) for name in names}
    # Steps can be asked about again only if all of them were sampled in one form.
    is_one_form = all(part.sampling.keys() == parts[0].sampling.keys() for part in parts)
    shared = parts[0].sampling if is_one_form else ()
    sampling = {name: combine(*(part.sampling[name] for part in parts)) for name in shared}
    return Transitions(**arrays, sampling=sampling)
