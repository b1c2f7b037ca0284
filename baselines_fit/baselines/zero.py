"""The baseline that predicts 0."""

from typing import Any

import numpy as np

from ..data.batch import Batch
from ..engines.base import Prediction, Predictor
from ..envs import spaces
from ..fitting.learner import Learner, Step
from ..fitting.options import arguments_of, checked_options
from ..optimizers.context import Context, State
from ..parallel.group import Group
from ..stats.moments import batch_moments
from ..storage.files import PathLike
from .baseline import Baseline
from .features import Features
from .least_squares import unit_loss


class ZeroLearner(Learner):
    def initial_state(self, rng: np.random.Generator | None) -> State:
        return {}

    def predictor(self, state: State, threads: int) -> Predictor:
        return lambda xs, with_std: Prediction(np.zeros((len(xs), 1)), 0)

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        (mean,), (variance,), _ = batch_moments(batch, "ys", context.group)
        loss = unit_loss(mean * mean + variance, variance)
        return Step(state, loss, loss, evaluations=0)


class ZeroBaseline(Baseline):
    """A baseline that always predicts 0, to compare the others with.

    Its fit checks and logs the paths as theirs do, and it takes the same arguments as
    `ValueBaseline`. ``env_spec`` may be None, and then the observations are not looked at.
    """

    def __init__(
        self,
        env_spec: Any,
        *,
        name: str = "vf",
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        on_nonfinite: str = "drop",
    ) -> None:
        arguments = arguments_of(locals())
        features = Features(None if env_spec is None else spaces.describe(env_spec))
        super().__init__(ZeroLearner(), features, checked_options(arguments), arguments)
