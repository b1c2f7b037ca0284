"""ValueBaseline's linear part: ridge regression on the standardised inputs and the step number."""

from dataclasses import dataclass

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..optimizers.context import Context, State
from ..stats.normalization import normalize_into
from .least_squares import solve

CLIP = 10.0
PENALTY = 0.01  # This is for each row.
CARRIED = 0.3  # This share of the normal equations comes from earlier fits.
MAX_INPUTS = 1024  # The equations grow with the square; past this only the step number is used.
_END_STEPS = 100  # Returns fall away over about this many steps before a time limit.


@dataclass(frozen=True)
class Ridge:
    """It works in the network's normalised units, so old equations fit drifting data."""

    inputs: int  # They include the step number, which is last if there is one.
    uses_step: bool

    @property
    def _columns(self) -> slice:
        """The inputs that it uses."""
        if self.inputs <= MAX_INPUTS:
            return slice(0, self.inputs)
        return slice(self.inputs - 1 if self.uses_step else self.inputs, self.inputs)

    @property
    def _size(self) -> int:
        """The number of coefficients."""
        extra = 4 if self.uses_step else 1
        return self.inputs - self._columns.start + extra

    def initial_state(self) -> State:
        return {
            "ridge.coefficients": np.zeros(self._size),
            "ridge.equations": np.zeros((self._size, self._size + 1)),
            "ridge.last_step": np.zeros(()),
        }

    def _design(self, state: State, xs: Array) -> tuple[Array, Array]:
        """Give the standardised inputs, and the extra features.

        With u the standardised step number, the extras are u², u³, the nearness of the last step,
        and 1. Without a step number there is only the 1.
        """
        xs = xs[:, self._columns]
        mean = state["x_mean"][:, self._columns]
        std = state["x_std"][:, self._columns]
        inputs = normalize_into(np.empty(xs.shape, np.float32), xs, mean, std, CLIP)
        extra = np.ones((len(xs), self._size - xs.shape[1]), np.float32)
        if self.uses_step:
            # A cubic must not be followed past the steps that it has seen.
            last_step = state["ridge.last_step"]
            steps = np.minimum(xs[:, -1], last_step, dtype=np.float64)
            u = np.minimum(inputs[:, -1], (steps - mean[0, -1]) / std[0, -1]).clip(-CLIP)
            inputs[:, -1] = u
            extra[:, 0] = u * u
            extra[:, 1] = u * u * u
            extra[:, 2] = 3 * np.exp((steps - last_step) / _END_STEPS)
        return inputs, extra

    def predict(self, state: State, xs: Array) -> Array:
        inputs, extra = self._design(state, xs)
        coefficients = state["ridge.coefficients"].astype(np.float32)
        of_inputs, of_extra = np.split(coefficients, [inputs.shape[1]])
        # This avoids BLAS, whose bits change with its number of threads.
        standardised = np.einsum("ij,j->i", inputs, of_inputs)
        standardised += np.einsum("ij,j->i", extra, of_extra)
        return standardised * state["y_std"][0] + state["y_mean"][0]

    def fit(self, state: State, batch: Batch, context: Context) -> State:
        group = context.group
        last_step = max(state["step_range"][1], 0.0) if self.uses_step else 0.0
        state = {**state, "ridge.last_step": np.array(last_step)}

        # With the target as a last column, one product gives both sides of the normal equations.
        sums = np.zeros((self._size + 1, self._size + 1))
        for chunk in batch.chunks():
            y = ((chunk["ys"] - state["y_mean"]) / state["y_std"]).astype(np.float32)
            design = np.hstack([*self._design(state, chunk["xs"]), y])
            sums += design.T @ design
        equations = group.allreduce(sums[:-1]) / context.counts.sum()
        equations = CARRIED * state["ridge.equations"] + (1 - CARRIED) * equations

        penalty = np.full(self._size, PENALTY)
        penalty[-1] = 0  # The intercept is free.
        coefficients = solve(equations[:, :-1], equations[:, -1], penalty, group)
        return {**state, "ridge.equations": equations, "ridge.coefficients": coefficients}
