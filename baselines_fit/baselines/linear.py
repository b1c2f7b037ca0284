"""rllab's linear baseline."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch
from ..data.path import Path
from ..engines.base import Predictor
from ..envs import spaces
from ..fitting.learner import Learner, Step
from ..fitting.options import arguments_of, checked_options
from ..optimizers.context import Context, State
from ..parallel.group import Group
from ..stats.moments import batch_mean, batch_moments
from ..storage.files import PathLike
from .baseline import Baseline
from .features import Features
from .least_squares import predict_in_chunks, solve, unit_loss
from .steps import UNLIMITED, step_range, with_steps_within

# The normal equations have (2 × inputs + 4)² numbers, which is 8 GB here, and a fit copies them.
MOST_INPUTS = 16_000


def _design(xs: Array) -> Array:
    """Give the features of rows whose last column is the step number."""
    o = np.clip(xs[:, :-1], -10, 10, dtype=np.float64)
    t = xs[:, -1:].astype(np.float64) / 100
    return np.hstack([o, o * o, t, t * t, t * t * t, np.ones_like(t)])


@dataclass(frozen=True)
class LinearLearner(Learner):
    size: int
    reg_coeff: float

    def initial_state(self, rng: np.random.Generator | None) -> State:
        return {"coefficients": np.zeros(self.size), "step_range": np.array(UNLIMITED)}

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        return {"coefficients": self.size}

    def predictor(self, state: State, threads: int) -> Predictor:
        def values(xs: Array) -> Array:
            # This avoids BLAS, whose bits change with its number of threads.
            return np.einsum("ij,j->i", _design(xs), state["coefficients"])

        return lambda xs, with_std: predict_in_chunks(xs, values)

    def train(self, state: State, rows: Batch, context: Context) -> Step:
        group = context.group
        # The Gram matrix and, in a last row, the right-hand side are added up in one exchange.
        sums = np.zeros((self.size + 1, self.size))
        for chunk in rows.chunks():
            design = _design(chunk["xs"])
            sums[:-1] += design.T @ design
            sums[-1] += chunk["ys"][:, 0] @ design
        sums = group.allreduce(sums)
        coefficients = solve(sums[:-1], sums[-1], self.reg_coeff, group)
        both = np.stack([state["coefficients"], coefficients], axis=1)

        def squared_errors(chunk: Batch) -> Array:
            return np.square(chunk["ys"] - _design(chunk["xs"]) @ both)

        variance = batch_moments(rows, "ys", group).var[0]
        before, after = batch_mean(rows, squared_errors, 2, group)
        fitted = {"coefficients": coefficients, "step_range": step_range(rows, group)}
        return Step(fitted, unit_loss(before, variance), unit_loss(after, variance))


class LinearFeatureBaseline(Baseline):
    """rllab's linear baseline: ridge regression of the returns, with the penalty ``reg_coeff``.

    Its features are [o, o², t, t², t³, 1], where o is the observation clipped to ±10, and t is the
    step number divided by 100. A fit to bootstrapped returns does without t.

    ``env_spec`` is an environment, an observation space, a width or a shape. The log's keys begin
    with ``name``. The other keyword arguments are as for `GaussianMLPRegressor`.
    """

    def __init__(
        self,
        env_spec: Any,
        reg_coeff: float = 1e-5,
        *,
        name: str = "vf",
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        on_nonfinite: str = "drop",
    ) -> None:
        arguments = arguments_of(locals())
        features = Features(spaces.describe(env_spec), uses_step=True)
        penalty = checks.number("reg_coeff", reg_coeff, closed="[")
        learner = LinearLearner(2 * features.observed + 4, penalty)
        super().__init__(learner, features, checked_options(arguments), arguments)

    def _inputs(self, path: Path, name: str) -> Array:
        xs = super()._inputs(path, name)
        if not path.get("cut", False) and np.array_equal(xs[:, -1], np.arange(len(xs))):
            return xs  # A whole episode gets rllab's values, however long it is.
        return with_steps_within(xs, self._core.state["step_range"])


def linear_within_limit(env_spec: Any, **arguments: Any) -> LinearFeatureBaseline:
    """Build the linear baseline of a run, unless its first fit would exhaust the memory."""
    inputs = Features(spaces.describe(env_spec), uses_step=True).observed
    if inputs > MOST_INPUTS:
        raise ValueError(
            f"the linear baseline takes at most {MOST_INPUTS:,} inputs, got {inputs:,}; "
            "choose another baseline"
        )
    return LinearFeatureBaseline(env_spec, **arguments)
