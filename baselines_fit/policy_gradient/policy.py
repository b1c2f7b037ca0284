"""The policy that `train` learns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..baselines.features import Features
from ..checks import Array
from ..fitting.call import fit_model
from ..fitting.core import Core, Widths
from ..fitting.fit import Fit, Screened
from ..fitting.learner import State
from ..fitting.model import Model
from ..fitting.options import arguments_of, checked_options
from ..fitting.report import FitReport
from ..fitting.rows import Chunk, Rows
from ..networks.network import Network
from ..networks.towers import tower_for
from ..parallel.group import Group
from ..paths import spaces
from ..paths.path import Path
from ..storage.files import PathLike
from .actions import Actions, CategoricalActions, actions_for, describe_actions
from .algorithms import ALGORITHMS, algorithm_settings
from .learner import PolicyLearner, Samples

POLICY_SETTINGS = ("hidden_sizes", "init_std", "entropy", "learning_rate", "step_size")
_MOST_AUTO_STD = 0.6

# This takes stacked observations. It gives the actions as the policy keeps them, and the
# rows whose observation was not finite, where the action is arbitrary.
Draw = Callable[[Any], tuple[Array, list[int]]]


class Policy(Model):
    """A network on observations that running statistics standardise.

    `train` makes one, and `load` reads it from a run. `act` gives its actions, `evaluate` its
    returns, and `export` writes it as ONNX. The other members are the trainer's.
    """

    __slots__ = ("_features", "actions")

    _core: Core[PolicyLearner]
    actions: Actions

    def __init__(
        self,
        env_spec: Any,
        action_space: Any,
        algo: str,
        *,
        hidden_sizes: Sequence[int] | None = None,
        init_std: float | str | None = None,
        entropy: float | None = None,
        learning_rate: float | None = None,
        step_size: float | None = None,
        # A stored policy that lacks one of these two was made without it.
        convolutions: bool = False,
        open_unit: float | None = None,
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
    ) -> None:
        arguments = arguments_of(locals())
        arguments["env_spec"] = spaces.describe(env_spec)
        arguments["action_space"] = describe_actions(action_space)
        self._features = Features(arguments["env_spec"])
        self.actions = actions_for(arguments["action_space"], open_unit)
        own = algorithm_settings(algo, {name: arguments[name] for name in POLICY_SETTINGS}, {})
        if own["init_std"] == "auto":
            # The noise as a whole is then no longer than 1, however many parts an action has.
            own["init_std"] = min(_MOST_AUTO_STD, self.actions.width**-0.5)
        arguments |= own

        inputs = self._features.width
        outputs = self.actions.width
        shape = arguments["env_spec"].get("box") if convolutions else None
        tower = tower_for(shape or [inputs], tuple(own.pop("hidden_sizes")), outputs)
        init_std = own.pop("init_std")
        if isinstance(self.actions, CategoricalActions):
            network = Network(inputs, outputs, tower, "none", choices=self.actions.sizes)
        else:
            network = Network(inputs, outputs, tower, "vector", init_std=init_std)
        own = {name: value for name, value in own.items() if value is not None}
        super().__init__(
            ALGORITHMS[algo](network=network, **own),
            Widths(inputs, targets=outputs + 1),  # A row's targets are its action and advantage.
            checked_options({**arguments, "name": "policy", "on_nonfinite": "drop"}),
            arguments,
        )

    def act(self, observations: Any, rng: np.random.Generator | None = None) -> Any:
        """Return what an environment's ``step`` takes, for one observation or for a batch.

        A batch has any leading axes, and so have its actions. An action is the most likely one,
        or with a NumPy generator as ``rng`` one that is drawn.
        """
        rows, leading = spaces.flatten_leading(self._space, observations, "observations")
        mean, log_std, bad_rows = self._core.predict(rows, with_std=True)
        if bad_rows:
            raise ValueError(f"an observation must be finite, got {observations!r}")
        noise = 0.0 if rng is None else self.actions.noise(rng, len(rows))
        actions = self.actions.for_environment(self.actions.draw(mean, log_std, noise))
        if leading:
            return actions.reshape(leading + self.actions.shape)
        return self.actions.separated(actions)[0]

    def stacked(self, observations: list[Any]) -> Any:
        """Return a copy of these observations as one array, or as a dict or tuple of arrays."""
        if "box" in self._space:
            return np.array(observations)
        return spaces.as_arrays(self._space, observations, "observations")

    def drawing(self, rng: np.random.Generator) -> Draw:
        """Return a function that draws the actions of the policy as it is now."""
        space = self._space
        actions = self.actions
        predict = self._core.learner.predictor(self._core.state, 1)

        def draw(observations: Any) -> tuple[Array, list[int]]:
            rows = spaces.flatten(space, observations, "observations")
            mean, log_std, bad_rows = predict(rows, True)
            noise = actions.noise(rng, len(rows))
            if not bad_rows:
                return actions.draw(mean, log_std, noise), []
            blind = np.flatnonzero(np.isnan(mean).any(axis=1)).tolist()
            return actions.draw(np.nan_to_num(mean), np.nan_to_num(log_std), noise), blind

        return draw

    def log_prob(self, observations: Any, actions: Array) -> Array:
        """Return the log-probability of each row's action, which is as the policy keeps it."""
        rows = self._features.of_path({"observations": observations})
        mean, log_std, _ = self._core.predict(rows, with_std=True)
        return self.actions.log_prob(mean, log_std, actions)

    def update(self, paths: list[Path], remaining: float = 1.0) -> FitReport:
        """Learn from paths with advantages. Steps that are not valid are dropped.

        ``remaining`` is the share of the run that is still ahead, this update included.
        """

        def prepare() -> Rows:
            actions = np.concatenate([path["actions"] for path in paths])
            valid = np.concatenate([path["valid"] for path in paths])
            advantages = np.concatenate([path["advantages"] for path in paths])
            # A NaN makes the fit drop the row, and record it.
            targets = Samples.targets(actions, np.where(valid, advantages, np.nan))
            return replace(self._features.rows(paths), ys=targets)

        return fit_model(self._core, prepare, partial(self._update, remaining), self._log)

    @property
    def _space(self) -> spaces.Space:
        return self._core.settings["env_spec"]

    def _update(
        self, remaining: float, fit: Fit, state: State, screened: Screened
    ) -> tuple[State | None, dict[str, float]]:
        learner = self._core.learner
        # The schedule is part of the state, so that a failure's record repeats the update.
        state = learner.scheduled(state, remaining)
        predict = learner.predictor(state, fit.context.threads)

        def entropies(chunk: Chunk) -> Array:
            mean, log_std, _ = predict(chunk.xs, True)
            return self.actions.entropy(mean, log_std)

        (entropy,) = screened.good.average(entropies, 1, fit.context.group)
        updated = fit.run(state, screened)
        return updated, {"Entropy": float(entropy), **learner.figures(state, fit.steps)}

    def _log(self, entries: Mapping[str, float]) -> None:
        # There is one batch, so MeanKL says it all.
        super()._log({key: value for key, value in entries.items() if key != "TotalKL"})


def require_policy(policy: Any) -> None:
    if not isinstance(policy, Policy):
        raise TypeError(
            f"policy must be a policy from train or load, got a {type(policy).__name__}"
        )
