"""The baseline for given returns: a network and a ridge model, blended by their errors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch
from ..data.path import Path, place_in
from ..data.returns import reached_by
from ..engines.base import Prediction, Predictor
from ..envs import spaces
from ..fitting.fit import Fit
from ..fitting.learner import Learner, Step, optimize
from ..fitting.options import arguments_of, checked_options
from ..networks.layers import mlp
from ..networks.network import Network
from ..optimizers.adam import AdamOptimizer
from ..optimizers.context import OPTIMIZER_PREFIX, Context, State
from ..parallel.group import Group
from ..regressors.gaussian_learner import GaussianLearner
from ..stats.moments import Moments
from ..storage.files import PathLike
from . import blend
from .baseline import Baseline
from .episodes import Episodes, pieces_of
from .features import Features
from .least_squares import predict_in_chunks
from .outliers import (
    differ,
    initial_histogram,
    is_outlier,
    warn_of_rewards,
    with_rewards_seen,
)
from .ridge import CLIP, Ridge
from .steps import UNLIMITED, step_range, with_steps_within

HIDDEN_SIZES = (64, 64)
LEARNING_RATE = 6e-3
MAX_EPOCHS = 10
FLOP_PER_ROW = 300_000  # Wide inputs get fewer epochs, which also keeps them from overfitting.
MINIBATCH_ROWS = (32, 256)
STEPS_PER_EPOCH = 16
MAX_STEPS_PER_EPOCH = 64  # In a group each step is an exchange, so their number is bounded.
_LEAST_STEPS = 100  # Fewer errors do not show a level.
FIRST_LAYER_SCALE = 0.3  # The network starts nearly linear, and bends only as the data asks.


@dataclass(frozen=True)
class ValueLearner(Learner):
    mlp: GaussianLearner
    ridge: Ridge

    def initial_state(self, rng: np.random.Generator | None) -> State:
        state = self.mlp.initial_state(rng)
        if rng is not None:
            self.mlp.network.split(state["params"])[0] *= FIRST_LAYER_SCALE
        steps = {"step_range": np.array(UNLIMITED)}
        return {
            **state,
            **self.ridge.initial_state(),
            **blend.initial_state(),
            **steps,
            **initial_histogram(1),
        }

    def param_sizes(self, state: State, trainable: bool) -> dict[str, int]:
        """They are all that predictions depend on. The last step stands for the steps' range."""
        left_out = (OPTIMIZER_PREFIX, "ridge.equations", "step_range", "rewards.")
        sizes = {name: a.size for name, a in state.items() if not name.startswith(left_out)}
        return sizes | self.mlp.param_sizes(state, trainable)

    def candidates(self, state: State, threads: int) -> Callable[[Array], Array]:
        """Return a function whose columns are the blend, the network and the ridge model."""
        predict_mlp = self.mlp.predictor(state, threads)
        mlp_weight, ridge_weight = blend.weights(state)
        bias = blend.expected_bias(state)

        def columns(xs: Array) -> Array:
            if self.ridge.uses_step:
                xs = with_steps_within(xs, state["step_range"])
            of_mlp = predict_mlp(xs, False).outputs[:, 0]
            of_ridge = self.ridge.predict(state, xs)
            blended = mlp_weight * of_mlp + ridge_weight * of_ridge + bias
            return np.array([blended, of_mlp, of_ridge]).T

        return columns

    def predictor(self, state: State, threads: int) -> Predictor:
        columns = self.candidates(state, threads)

        def predict(xs: Array, with_std: bool) -> Prediction:
            return predict_in_chunks(xs, lambda chunk: columns(chunk)[:, 0])

        return predict

    def begin(self, state: State, rows: Batch, context: Context) -> State:
        return self.mlp.begin(state, rows, context)

    def train(self, state: State, batch: Batch, context: Context) -> Step:
        rows = int(context.counts.sum())
        size = int(np.clip(rows // STEPS_PER_EPOCH, *MINIBATCH_ROWS))
        size = max(size, rows // MAX_STEPS_PER_EPOCH)
        flop_per_epoch = 6 * self.mlp.network.size
        epochs = min(max(FLOP_PER_ROW // flop_per_epoch, 1), MAX_EPOCHS)
        adam = AdamOptimizer(LEARNING_RATE, epochs, size, decay="linear")
        step = optimize(adam, self.mlp.objective(state, batch, context), state)
        fitted = dict(step.state)
        if self.ridge.uses_step:
            fitted["step_range"] = step_range(batch, context.group)
        return step._replace(state=blend.started(self.ridge.fit(fitted, batch, context)))


class ValueBaseline(Baseline):
    """A 64×64 tanh network and a ridge model, blended by their errors on each new batch.

    With ``time_feature`` both see the step number, which matters for the returns of whole episodes
    with a time limit. A fit to bootstrapped returns does without it. There is nothing to tune.
    It regresses the returns that it is given; where a trainer bootstraps, use a `Critic`.

    ``env_spec`` is an environment, an observation space, a width or a shape. The log's keys begin
    with ``name``. The other keyword arguments are as for `GaussianMLPRegressor`.
    """

    def __init__(
        self,
        env_spec: Any,
        *,
        time_feature: bool = True,
        name: str = "vf",
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        on_nonfinite: str = "drop",
    ) -> None:
        arguments = arguments_of(locals())
        features = Features(spaces.describe(env_spec), checks.flag("time_feature", time_feature))
        tower = mlp((features.width, *HIDDEN_SIZES, 1), "tanh")
        network = Network(features.width, 1, tower, "vector", learn_std=False)
        part = GaussianLearner(network, "fused", "float32", AdamOptimizer(), None, clip_inputs=CLIP)
        learner = ValueLearner(part, Ridge(features.width, features.uses_step))
        super().__init__(learner, features, checked_options(arguments), arguments)

    def level_error(self, rewards: Array, deltas: Array, discounts: Array) -> float:
        """For `add_advantages`: what all values lack, in a batch in which no episode terminates.

        Bootstrapped returns take hundreds of fits to bring in a constant in every reward, and until
        then it drowns the rest. Equal rewards are left alone, since low values then lead a policy
        to unvisited states.
        """
        (discount,) = discounts
        deltas = deltas[np.isfinite(deltas)]
        is_fitted = self._core.state["blend.errors"].any()
        if discount == 1 or len(deltas) < _LEAST_STEPS or not is_fitted:
            return 0.0
        varies = differ(np.nanmin(rewards), np.nanmax(rewards))
        is_drowned = abs(deltas.mean()) > deltas.std()
        return float(deltas.mean() / (1 - discount)) if varies and is_drowned else 0.0

    def _run(self, fit: Fit, state: State, errors: Moments, paths: list[Path]) -> State | None:
        """Fit the returns that no outlier among the rewards has reached."""
        lengths = [len(path["returns"]) for path in paths]
        rewards = np.concatenate([[], *map(_rewards_or_zeros, paths, lengths)])[:, None]
        rewards[~np.isfinite(rewards)] = 0  # The fit deals with these.
        # It keeps nothing of its own on a rank, so each path counts as an episode.
        begun = state["rewards.counts"].sum(dtype=np.int64)
        times, _ = Episodes(begun).timed(pieces_of(paths, lengths))
        state = with_rewards_seen(state, rewards, times, fit.group)

        is_last = np.isin(np.arange(len(rewards)) + 1, np.cumsum(lengths))
        is_reached = reached_by(is_outlier(state, rewards), is_last)[:, 0]
        rows = fit.good
        if is_reached.any():
            warn_of_rewards(self._core.name, state, rewards, partial(place_in, lengths))
            rows = rows.select(np.flatnonzero(~is_reached[rows.numbers()]))
        fitted = fit.run(blend.scored(state, errors.mean[2:], errors.var[2:]), rows)
        return state if fitted is None and not fit.has_failed else fitted

    def _candidates(self, state: State, threads: int) -> Callable[[Array], Array]:
        return self._core.learner.candidates(state, threads)

    def set_param_values(self, flat: Any, trainable: bool = False) -> None:
        """Replace the parameters with a vector like that of `get_param_values`."""
        super().set_param_values(flat, trainable)
        steps = np.array([0.0, self._core.state["ridge.last_step"]])
        self._core.commit({**self._core.state, "step_range": steps})


def _rewards_or_zeros(path: Path, length: int) -> Array:
    """A path needs no rewards to be fitted."""
    rewards = checks.numeric("rewards", () if path.get("rewards") is None else path["rewards"])
    return rewards.ravel() if rewards.size == length else np.zeros(length)
