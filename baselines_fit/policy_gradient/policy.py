"""The policy that `train` learns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..baselines.features import Features
from ..checks import Array
from ..fitting.core import Widths
from ..fitting.fit import Fit, Screened
from ..fitting.learner import State
from ..fitting.model import Model
from ..fitting.options import arguments_of, checked_options
from ..fitting.report import FitReport
from ..fitting.rows import Chunk, Rows
from ..networks.mlp import MLP
from ..networks.network import Network
from ..optimizers.adam import AdamOptimizer
from ..optimizers.conjugate_gradient import ConjugateGradientOptimizer
from ..parallel.group import Group
from ..paths import spaces
from ..paths.nested import map_nested
from ..paths.path import Path
from ..storage.files import PathLike
from .actions import CategoricalActions, actions_for, describe_actions
from .learner import PolicyLearner, Samples

HIDDEN_SIZES = (64, 64)
# Each algorithm's optimiser, and its trust region. Strong damping keeps TRPO out of directions
# in which the Fisher matrix is small and the gradient is mostly noise.
ALGORITHMS = {
    "trpo": (ConjugateGradientOptimizer(reg_coeff=0.4), 0.05),
    "vpg": (AdamOptimizer(1e-2, max_epochs=1, batch_size=None), None),
}


class Draw(NamedTuple):
    """An action as the policy keeps it: one-hot, or unclipped and in units of the bounds."""

    action: Array
    finite: bool  # If the observation was not, the action is arbitrary.


class Policy(Model):
    """A 64×64 tanh network on observations that running statistics standardise.

    `train` makes one, and `load` reads it from a run's policy.npz. `act` gives its actions. The
    methods `draw`, `for_environment`, `log_prob` and `update` are the trainer's.
    """

    __slots__ = ("_actions", "_features")

    def __init__(
        self,
        env_spec: Any,
        action_space: Any,
        algo: str,
        *,
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
    ) -> None:
        arguments = arguments_of(locals())
        arguments["env_spec"] = spaces.describe(env_spec)
        arguments["action_space"] = describe_actions(action_space)
        self._features = Features(arguments["env_spec"])
        self._actions = actions_for(arguments["action_space"])

        inputs = self._features.width
        outputs = self._actions.width
        tower = MLP((inputs, *HIDDEN_SIZES, outputs), "tanh")
        is_categorical = isinstance(self._actions, CategoricalActions)
        network = Network(inputs, outputs, tower, "none" if is_categorical else "vector")
        optimizer, step_size = ALGORITHMS[checks.choice("algo", algo, ALGORITHMS)]
        super().__init__(
            PolicyLearner(network, optimizer, step_size),
            Widths(inputs, targets=outputs + 1),  # A row's targets are its action and advantage.
            checked_options({**arguments, "name": "policy", "on_nonfinite": "drop"}),
            arguments,
        )

    def act(self, observation: Any, rng: np.random.Generator | None = None) -> Any:
        """Return an action that the environment's ``step`` takes, for one observation.

        It is the most likely action, or with a NumPy generator as ``rng`` one that is drawn.
        """
        action, finite = self.draw(observation, rng)
        if not finite:
            raise ValueError(f"observation must be finite, got {observation!r}")
        return self.for_environment(action)

    def draw(self, observation: Any, rng: np.random.Generator | None) -> Draw:
        """Return an action as the policy keeps it, and whether the observation was finite."""
        mean, log_std, bad_rows = self._core.predict(self._row(observation), with_std=True)
        if bad_rows:
            mean = log_std = np.zeros_like(mean)
        noise = 0.0 if rng is None else self._actions.noise(rng)
        return Draw(self._actions.draw(mean[0], log_std[0], noise), finite=not bad_rows)

    def for_environment(self, action: Array) -> Any:
        """Return what the environment takes, for an action that `draw` gave."""
        return self._actions.for_environment(action)

    def log_prob(self, observations: Any, actions: Array) -> Array:
        """Return the log-probability of each row's action, which is as `draw` gave it."""
        rows = self._features.of_path({"observations": observations})
        mean, log_std, _ = self._core.predict(rows, with_std=True)
        return self._actions.log_prob(mean, log_std, actions)

    def update(self, paths: list[Path]) -> FitReport:
        """Take one step on paths with advantages. Steps that are not valid are dropped."""

        def prepare() -> Rows:
            actions = np.concatenate([path["actions"] for path in paths])
            valid = np.concatenate([path["valid"] for path in paths])
            advantages = np.concatenate([path["advantages"] for path in paths])
            # A NaN makes the fit drop the row, and record it.
            targets = Samples.targets(actions, np.where(valid, advantages, np.nan))
            return replace(self._features.rows(paths), ys=targets)

        return self._fit(prepare, log=True)

    def _row(self, observation: Any) -> Array:
        # This runs at every step of the environment, so the usual case takes a short cut.
        is_box = "box" in self._core.settings["env_spec"]
        if is_box and type(observation) is np.ndarray and observation.size == self._features.width:
            return observation.reshape(1, -1)
        one_step = map_nested(lambda part: np.asarray(part)[None], observation)
        return self._features.of_path({"observations": one_step})

    def _train(
        self, fit: Fit, state: State, screened: Screened
    ) -> tuple[State | None, dict[str, float]]:
        predict = self._core.learner.predictor(state, fit.context.threads)

        def entropies(chunk: Chunk) -> Array:
            mean, log_std, _ = predict(chunk.xs, True)
            return self._actions.entropy(mean, log_std)

        (entropy,) = screened.good.average(entropies, 1, fit.context.group)
        return fit.run(state, screened), {"Entropy": float(entropy)}

    def _log(self, entries: Mapping[str, float]) -> None:
        # There is one batch, so MeanKL says it all.
        super()._log({key: value for key, value in entries.items() if key != "TotalKL"})
