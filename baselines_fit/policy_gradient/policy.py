"""The policy that `train` learns."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from ..baselines.features import Features
from ..batch import Batch
from ..checks import Array
from ..errors import warn
from ..fitting.core import Core
from ..fitting.fit import Fit
from ..fitting.model import Model
from ..fitting.options import arguments_of, checked_options
from ..fitting.report import FitReport
from ..networks.categorical import masked
from ..parallel.group import Group, together
from ..paths import spaces
from ..paths.path import Path
from ..stats.moments import batch_mean
from ..storage.files import PathLike
from .actions import Actions, actions_for, describe_actions
from .algorithms import ALGORITHMS, POLICY_SETTINGS, algorithm_settings
from .learner import PolicyLearner
from .masks import flat_masks, require_choice
from .surrogate import SurrogateLearner

_MOST_AUTO_STD = 0.6

# This takes stacked observations, and any masks. It gives the actions as the policy keeps them,
# and the rows whose observation was not finite, where the action is arbitrary.
Draw = Callable[[Any, Array | None], tuple[Array, list[int]]]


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
        # A stored policy that lacks one of these four was made without it.
        convolutions: bool = False,
        masks: bool = False,
        wrappers: Sequence[str] = (),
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
        shapes = spaces.part_shapes(arguments["env_spec"])
        if not convolutions:
            shapes = [[self._features.width]]
        network = kind.network_for(shapes, self.actions, own)
        given: dict[str, Any] = arguments | {
            "network": network,
            "one_hot": spaces.one_hot_columns(arguments["env_spec"]),
        }
        learner = kind(**{field.name: given[field.name] for field in fields(kind)})
        super().__init__(
            learner,
            learner.template,
            checked_options({**arguments, "name": "policy", "on_nonfinite": "drop"}),
            arguments,
        )

    @property
    def takes_masks(self) -> bool:
        """Whether it was trained with action masks."""
        return self._core.settings["masks"]

    def act(
        self, observations: Any, rng: np.random.Generator | None = None, *, mask: Any = None
    ) -> Any:
        """Return what an environment's ``step`` takes, for one observation or for a batch.

        A batch has any leading axes, and so have its actions. An action is the most likely one,
        or with a NumPy generator as ``rng`` one that is drawn. ``mask`` has the same leading axes,
        and then a flag for each discrete choice, which is true if that is allowed.
        """
        rows, leading = spaces.flatten_leading(self._space, observations, "observations")
        outputs, bad_rows = self._core.predict(rows, with_std=True)
        if bad_rows:
            raise ValueError(f"an observation must be finite, got {observations!r}")
        if mask is not None:
            mask = flat_masks(self.actions, mask, leading, "mask")
            require_choice(self.actions, mask, "in row {} of the mask".format)
        elif self.takes_masks:
            warn("this policy was trained with action masks; without mask it may take any action")
        drawn = self._core.learner.distribution.sample(masked(outputs, mask), rng)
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

        def draw(observations: Any, masks: Array | None) -> tuple[Array, list[int]]:
            rows = spaces.flatten(space, observations, "observations")
            outputs, bad_rows = predict(rows, True)
            if not bad_rows:
                return sample(masked(outputs, masks), rng), []
            blind = np.flatnonzero(np.isnan(outputs).any(axis=1)).tolist()
            return sample(masked(np.nan_to_num(outputs), masks), rng), blind

        return draw

    def log_prob(self, observations: Any, actions: Any) -> Array:
        """Return the log-probability of each row's action, which is as the policy keeps it.

        With masks, ``actions`` is the pair of the actions and their masks.
        """
        actions, masks = actions if self.takes_masks else (actions, None)
        rows = self._features.of_path({"observations": observations})
        outputs, _ = self._core.predict(rows, with_std=True)
        return self._surrogate_learner().distribution.log_prob(masked(outputs, masks), actions)

    def update(
        self, paths: list[Path], remaining: float = 1.0, is_trusted: bool = False
    ) -> FitReport:
        """Learn from paths with advantages. Steps that are not valid are dropped.

        ``remaining`` is the share of the run that is still ahead, this update included. Only if
        the batch ``is_trusted`` to have no false reward does it bear on the scale of later ones.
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
                masks = chunk["masks"] if self.takes_masks else None
                return learner.distribution.entropy(masked(outputs, masks))

            (entropy,) = batch_mean(fit.good, entropies, 1, fit.group)
            updated = fit.run(state, fit.good)
        if updated is not None and not is_trusted:
            updated = {**updated, "tail_std": state["tail_std"]}
        return fit.finish(updated, {"Entropy": float(entropy), **learner.figures(state, fit.steps)})

    def _surrogate_learner(self) -> SurrogateLearner:
        if not isinstance(learner := self._core.learner, SurrogateLearner):
            raise ValueError("a policy from SAC has no log_prob or update; resume its run instead")
        return learner

    def _batch_of(self, paths: list[Path]) -> Batch:
        rows = self._features.batch(paths)
        columns = {"observations": rows["xs"]}
        for name in list(self._core.template.columns)[1:]:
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
