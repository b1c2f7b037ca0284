"""The policy that `train` learns."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from ..baselines.features import Features
from ..batch import Batch
from ..checks import Array
from ..fitting.core import Core
from ..fitting.fit import Fit
from ..fitting.model import Model
from ..fitting.options import arguments_of, checked_options
from ..fitting.report import FitReport
from ..parallel.group import Group, together
from ..paths import spaces
from ..paths.path import Path
from ..stats.moments import batch_mean
from ..storage.files import PathLike
from .actions import Actions, actions_for, describe_actions
from .algorithms import ALGORITHMS, POLICY_SETTINGS, algorithm_settings
from .learner import PolicyLearner
from .surrogate import SurrogateLearner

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
        # A stored policy that lacks one of these two was made without it.
        convolutions: bool = False,
        open_unit: float | None = None,
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        **settings: Any,
    ) -> None:
        arguments = arguments_of(locals())
        del arguments["settings"]
        arguments["env_spec"] = spaces.describe(env_spec)
        arguments["action_space"] = describe_actions(action_space)
        self._features = Features(arguments["env_spec"])
        self.actions = actions_for(arguments["action_space"], open_unit)
        own = algorithm_settings(algo, dict.fromkeys(POLICY_SETTINGS) | settings, {})
        if own["init_std"] == "auto":
            # The noise as a whole is then no longer than 1, however many parts an action has.
            own["init_std"] = min(_MOST_AUTO_STD, self.actions.width**-0.5)
        arguments |= own

        kind = ALGORITHMS[algo]
        shape = arguments["env_spec"].get("box") if convolutions else None
        network = kind.network_for(shape or [self._features.width], self.actions, own)
        names = [field.name for field in fields(kind) if field.name != "network"]
        learner = kind(network=network, **{name: own[name] for name in names})
        super().__init__(
            learner,
            learner.template,
            checked_options({**arguments, "name": "policy", "on_nonfinite": "drop"}),
            arguments,
        )

    def act(self, observations: Any, rng: np.random.Generator | None = None) -> Any:
        """Return what an environment's ``step`` takes, for one observation or for a batch.

        A batch has any leading axes, and so have its actions. An action is the most likely one,
        or with a NumPy generator as ``rng`` one that is drawn.
        """
        rows, leading = spaces.flatten_leading(self._space, observations, "observations")
        outputs, bad_rows = self._core.predict(rows, with_std=True)
        if bad_rows:
            raise ValueError(f"an observation must be finite, got {observations!r}")
        drawn = self._core.learner.distribution.sample(outputs, rng)
        actions = self.actions.for_environment(drawn)
        if leading:
            return actions.reshape(leading + self.actions.shape)
        return self.actions.separated(actions)[0]

    def stacked(self, observations: list[Any]) -> Any:
        """Return a copy of these observations as one array, or as a dict or tuple of arrays."""
        if "box" in self._space:
            return np.array(observations)
        return spaces.as_arrays(self._space, observations, "observations")

    def drawing(self, rng: Any) -> Draw:
        """Return a function that draws the actions of the policy as it is now."""
        space = self._space
        sample = self._core.learner.distribution.sample
        predict = self._core.learner.predictor(self._core.state, 1)

        def draw(observations: Any) -> tuple[Array, list[int]]:
            rows = spaces.flatten(space, observations, "observations")
            outputs, bad_rows = predict(rows, True)
            if not bad_rows:
                return sample(outputs, rng), []
            blind = np.flatnonzero(np.isnan(outputs).any(axis=1)).tolist()
            return sample(np.nan_to_num(outputs), rng), blind

        return draw

    def log_prob(self, observations: Any, actions: Array) -> Array:
        """Return the log-probability of each row's action, which is as the policy keeps it."""
        rows = self._features.of_path({"observations": observations})
        outputs, _ = self._core.predict(rows, with_std=True)
        return self._surrogate_learner().distribution.log_prob(outputs, actions)

    def update(self, paths: list[Path], remaining: float = 1.0) -> FitReport:
        """Learn from paths with advantages. Steps that are not valid are dropped.

        ``remaining`` is the share of the run that is still ahead, this update included.
        """
        fit = Fit(self._core)
        learner = self._surrogate_learner()
        batch = together(fit.group, lambda: self._batch_of(paths))
        with fit.on(batch, bad=np.flatnonzero(~(batch["valid"] & batch.finite()))):
            # The schedule is part of the state, so that a failure's record repeats the update.
            state = learner.scheduled(fit.state, remaining)
            predict = learner.predictor(state, fit.context.threads)

            def entropies(chunk: Batch) -> Array:
                outputs, _ = predict(chunk["observations"], True)
                return learner.distribution.entropy(outputs)

            (entropy,) = batch_mean(fit.good, entropies, 1, fit.group)
            updated = fit.run(state, fit.good)
        return fit.finish(updated, {"Entropy": float(entropy), **learner.figures(state, fit.steps)})

    def _surrogate_learner(self) -> SurrogateLearner:
        if not isinstance(learner := self._core.learner, SurrogateLearner):
            raise ValueError("a policy from SAC has no log_prob or update; resume its run instead")
        return learner

    def _batch_of(self, paths: list[Path]) -> Batch:
        rows = self._features.batch(paths)
        columns = {"observations": rows["xs"]}
        for name in ("actions", "advantages", "valid"):
            columns[name] = np.concatenate([path[name] for path in paths])
        return Batch(columns, rounding=rows.rounding, locate=rows.locate)

    @property
    def _space(self) -> spaces.Space:
        return self._core.settings["env_spec"]


def require_policy(policy: Any) -> None:
    if not isinstance(policy, Policy):
        raise TypeError(
            f"policy must be a policy from train or load, got a {type(policy).__name__}"
        )
