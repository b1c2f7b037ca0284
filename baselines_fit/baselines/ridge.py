"""ValueBaseline's linear part: ridge regression on the standardised inputs and the step number."""

from dataclasses import dataclass

import numpy as np

from ..checks import Array
from ..fitting.learner import Portion, State
from ..parallel.group import Group
from ..stats.normalization import normalize_into
from .least_squares import solve

CLIP = 10.0
PENALTY = 0.01  # Per row.
CARRIED = 0.3  # The share of the normal equations that comes from earlier fits.
MAX_INPUTS = 1024  # The equations grow with the square; past this only the step number is used.
_END_STEPS = 100  # Returns fall away over about this many steps before a time limit.


@dataclass(frozen=True)
class Ridge:
    """It works in the network's normalised units, so old equations fit drifting data."""

    inputs: int  # With the step number, which is last if there is one.
    uses_step: bool

    @property
    def _columns(self) -> slice:
        return slice(0 if self.inputs <= MAX_INPUTS else self.inputs - self.uses_step, self.inputs)

    @property
    def _size(self) -> int:
        return self.inputs - self._columns.start + 3 * self.uses_step + 1

    def initial_state(self) -> State:
        return {
            "ridge.coefficients": np.zeros(self._size),
            "ridge.equations": np.zeros((self._size, self._size + 1)),
            "ridge.last_step": np.zeros(()),
        }

    def _design(self, state: State, xs: Array) -> tuple[Array, Array]:
        """The standardised inputs; and beside them u², u³, the nearness of the end, and 1."""
        xs, mean, std = (array[:, self._columns] for array in (xs, state["x_mean"], state["x_std"]))
        x, extra = (
            np.empty(xs.shape, np.float32),
            np.ones((len(xs), self._size - xs.shape[1]), np.float32),
        )
        normalize_into(x, xs, mean, std, CLIP)
        if self.uses_step:
            # A cubic must not be followed past the steps that it has seen.
            steps = np.minimum(xs[:, -1], state["ridge.last_step"], dtype=np.float64)
            x[:, -1] = u = np.minimum(x[:, -1], (steps - mean[0, -1]) / std[0, -1]).clip(-CLIP)
            extra[:, 0], extra[:, 1] = u * u, u * u * u
            extra[:, 2] = 3 * np.exp((steps - state["ridge.last_step"]) / _END_STEPS)
        return x, extra

    def predict(self, state: State, xs: Array) -> Array:
        x, extra = self._design(state, xs)
        of_x, of_extra = np.split(state["ridge.coefficients"].astype(np.float32), [x.shape[1]])
        # Not BLAS, whose bits change with its number of threads.
        standardised = np.einsum("ij,j->i", x, of_x) + np.einsum("ij,j->i", extra, of_extra)
        return standardised * state["y_std"][0] + state["y_mean"][0]

    def fit(self, state: State, portion: Portion, group: Group) -> State:
        rows = portion.rows
        last_step = max(state["step_range"][1], 0.0) if self.uses_step else 0.0
        state = {**state, "ridge.last_step": np.array(last_step)}
        sums = np.zeros((self._size + 1,) * 2)
        for chunk in rows.chunks():
            y = ((chunk.ys - state["y_mean"]) / state["y_std"]).astype(np.float32)
            design = np.hstack([*self._design(state, chunk.xs), y])
            sums += design.T @ design
        equations = group.allreduce(sums[:-1]) / portion.counts.sum()
        equations = CARRIED * state["ridge.equations"] + (1 - CARRIED) * equations
        penalty = np.append(np.full(self._size - 1, PENALTY), 0)  # None on the intercept.
        coefficients = solve(equations[:, :-1], equations[:, -1], penalty, group)
        return {**state, "ridge.equations": equations, "ridge.coefficients": coefficients}
