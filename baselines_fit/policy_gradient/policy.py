"""The policy that `train` learns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .. import checks
from ..baselines.features import Features
from ..checks import Array
from ..fitting.learner import Context, State
from ..fitting.model import Model
from ..fitting.options import arguments_of, checked_options
from ..fitting.report import FitReport
from ..fitting.rows import Rows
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
from .learner import PolicyLearner

HIDDEN_SIZES = (64, 64)
# Each algorithm's optimiser, and its trust region. Strong damping keeps TRPO out of directions
# in which the Fisher matrix is small and the gradient is mostly noise.
ALGORITHMS = {
    "trpo": (ConjugateGradientOptimizer(reg_coeff=0.4), 0.05),
    "vpg": (AdamOptimizer(1e-2, max_epochs=1, batch_size=None), None),
}


class Policy(Model):
    """A 64×64 tanh network on observations that running statistics standardise."""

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
        arguments |= {
            "env_spec": spaces.describe(env_spec),
            "action_space": describe_actions(action_space),
        }
        self._features, self._actions = (
            Features(arguments["env_spec"]),
            actions_for(arguments["action_space"]),
        )
        inputs, outputs = self._features.width, self._actions.width
        tower = MLP((inputs, *HIDDEN_SIZES, outputs), "tanh")
        network = Network(
            inputs,
            outputs,
            tower,
            "none" if isinstance(self._actions, CategoricalActions) else "vector",
        )
        learner = PolicyLearner(network, *ALGORITHMS[checks.choice("algo", algo, ALGORITHMS)])
        options = checked_options({**arguments, "name": "policy", "on_nonfinite": "drop"})
        super().__init__(learner, options, arguments)

    def act(self, observation: Any, rng: np.random.Generator | None = None) -> Any:
        """An action for the environment: drawn with ``rng``, or else the most likely one."""
        action, finite = self._draw(observation, rng)
        if not finite:
            raise ValueError(f"observation must be finite, got {observation!r}")
        return self._actions.for_environment(action)

    def _draw(self, observation: Any, rng: np.random.Generator | None) -> tuple[Array, bool]:
        """An action as the policy keeps it, and whether the observation was finite."""
        if (
            type(observation) is np.ndarray
            and "box" in self._settings["env_spec"]
            and observation.size == self._features.width
        ):
            row = observation.reshape(1, -1)
        else:
            row = self._features.of_path(
                {"observations": map_nested(lambda a: np.asarray(a)[None], observation)}
            )
        mean, log_std, bad = self._predict(row, True, what="")
        outputs = (np.zeros_like(mean[0]),) * 2 if bad else (mean[0], log_std[0])
        return self._actions.draw(
            *outputs, 0.0 if rng is None else self._actions.noise(rng)
        ), not bad

    def _log_prob(self, observations: Any, actions: Array) -> Array:
        """The log-probability of each row's action, which is as the policy keeps it."""
        rows = self._features.of_path({"observations": observations})
        mean, log_std, _ = self._predict(rows, True, what="")
        return self._actions.log_prob(mean, log_std, actions)

    def _update(self, paths: list[Path]) -> FitReport:
        """One step on paths with advantages. Steps that are not valid are dropped and recorded."""

        def prepare() -> Rows:
            rows = self._features.rows(paths)
            parts = [
                np.c_[p["actions"], np.where(p["valid"], p["advantages"], np.nan)] for p in paths
            ]
            return replace(rows, ys=np.concatenate(parts))

        return self._fit(prepare, log=True)

    def _assess(self, state: State, rows: Rows, context: Context) -> tuple[State, dict[str, float]]:
        predict = self._learner.predictor(state, context.threads)
        entropy = rows.average(
            lambda chunk: self._actions.entropy(*predict(chunk.xs, True)[:2]), 1, context.group
        )
        return state, {"Entropy": float(entropy[0])}

    def _log(self, entries: Mapping[str, float]) -> None:
        # There is one batch, so MeanKL says it all.
        super()._log({key: value for key, value in entries.items() if key != "TotalKL"})

    def _widths(self) -> tuple[int, int]:
        return self._features.width, self._actions.width + 1
