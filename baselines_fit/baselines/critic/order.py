"""Reads from a trainer's arrays which steps follow each other.

A step's next observation is the following step's observation, unless an episode ended between them.
A noisy wrapper makes the two differ a little, and then they need only be close.
"""

import math
from functools import cached_property

import numpy as np

from ...checks import Array

# A distance is a mean square. These two are in units of that between consecutive steps.
_CLOSE = 10.0
_APART = 100.0
_ROUNDING = 1e-8  # The two arrays may have different precisions.
_MOST_NOISE = 0.05  # In variances. Two unrelated observations are 2 apart.
_BETTER_FIT = 0.1
_LEAST_PAIRS = 24  # Fewer could fit another order by chance, and so could fewer breaks.
_LEAST_BREAKS = 8
_SAMPLE_VALUES = 2**16


class Timeline:
    """A trainer's steps, with each environment's laid end to end. Observations are flat."""

    def __init__(
        self,
        shape: tuple[int, ...],
        observations: Array,
        next_observations: Array,
        rewards: Array,
        terminated: Array,
        truncated: Array,
        valid: Array,
    ) -> None:
        self.shape = shape  # It is (steps, envs) or (steps,).
        self.observations = observations
        self.next_observations = next_observations
        self.rewards = rewards
        self.terminated = terminated
        self.valid = valid
        self.ended = valid & (terminated | truncated)
        # This says whether each row and the following one are valid steps of one environment.
        self.has_successor = valid & np.roll(valid, -1)
        self.has_successor[shape[0] - 1 :: shape[0]] = False
        self._plain_rows = np.flatnonzero(self.has_successor & ~self.ended)

        # These are the plain rows that did not lead exactly to the following one.
        differs = (next_observations[:-1] != observations[1:]).any(axis=1)
        rows = self._plain_rows[differs[self._plain_rows]]
        # A caller who has no next observations gives each step's own, which say nothing.
        if len(rows) and np.array_equal(next_observations, observations):
            rows = rows[:0]
        distances = self._gaps(rows, rows + 1) if len(rows) else np.zeros(0)
        self._mismatches = rows, distances
        self._noise = float(np.median(distances)) if 2 * len(rows) > len(self._plain_rows) else 0.0
        # This says whether each step has no end flag, and yet did not lead to the following row.
        self.breaks = np.zeros(len(valid), bool)
        self.breaks[rows] = distances > _APART * self._noise + _ROUNDING

    def sample_of(self, rows: Array) -> Array:
        """Some evenly spaced ones of these row numbers."""
        count = np.clip(_SAMPLE_VALUES // self.observations.shape[1], 32, 256)
        return rows[:: max(1, len(rows) // count)]

    def are_same(self, first: Array, second: Array) -> Array:
        """Whether two observations of each row are one, as far as the noise lets it be seen."""
        if self._noise > 0:
            rows = self.sample_of(self._plain_rows)
            noise = self._squares(self.next_observations[rows], self.observations[rows + 1]).mean(0)
            telling = noise < _MOST_NOISE
            if telling.any():
                distances = self._squares(first, second)[:, telling].mean(axis=1)
                return distances <= _CLOSE * noise[telling].mean() + _ROUNDING
        return np.asarray((first == second).all(axis=1))

    def require_steps_first(self) -> None:
        """Raise if the steps follow each other far better in an order other than the given one."""
        broken, distances = self._mismatches
        if len(broken) < _LEAST_BREAKS:
            return
        given = np.zeros(len(self.valid))
        given[broken] = distances
        # Where each row lies in the caller's arrays, and which row lies at each such place.
        rows_at = np.arange(len(given)).reshape(self.shape[::-1]).T.ravel()
        places = np.argsort(rows_at)

        def fits_better(lag: int, rows: Array, least_pairs: int = 0) -> bool:
            rows = rows[places[rows] + lag < len(places)]
            found = self._gaps(rows, rows_at[places[rows] + lag])
            is_enough = len(rows) >= least_pairs and np.count_nonzero(given[rows]) >= _LEAST_BREAKS
            return bool(is_enough and found.sum() < _BETTER_FIT * given[rows].sum())

        sample = self.sample_of(broken)
        for lag in _divisors(len(given)):
            if fits_better(lag, sample) and fits_better(lag, self._plain_rows, _LEAST_PAIRS):
                mistake = "flattened" if len(self.shape) == 1 else "transposed or reshaped"
                raise ValueError(
                    f"the arrays of shape {self.shape} seem to have been {mistake}: in their "
                    f"order in memory, next_observations[i] is observations[i + {lag}]; give them "
                    "the axes (steps, envs), with time first"
                )

    def _gaps(self, rows: Array, successors: Array) -> Array:
        step = max(1, _SAMPLE_VALUES // self.observations.shape[1])
        parts = (slice(start, start + step) for start in range(0, len(rows), step))
        pairs = ((self.next_observations[rows[p]], self.observations[successors[p]]) for p in parts)
        return np.concatenate([np.zeros(0), *(self._squares(*pair).mean(axis=1) for pair in pairs)])

    def _squares(self, first: Array, second: Array) -> Array:
        """The squares of the standardised differences, or 0 for a number that is not finite."""
        differences = np.subtract(first, second, dtype=np.float64) / self._scale
        return np.nan_to_num(np.square(differences), posinf=0)

    @cached_property
    def _scale(self) -> Array:
        sample = self.observations[self.sample_of(np.flatnonzero(self.valid))]
        std = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0).std(axis=0)
        return np.where(std > 0, std, 1)


def _divisors(number: int) -> list[int]:
    small = [k for k in range(1, math.isqrt(number) + 1) if number % k == 0]
    return sorted({*small, *(number // k for k in small)} - {number})
