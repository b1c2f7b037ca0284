"""The policy that `train` learns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..envs import spaces
from ..envs.actions import Actions, actions_for, describe_actions, units_of
from ..envs.collector import Draw
from ..envs.masks import flat_masks, mask_in, require_choice
from ..envs.nested import map_nested
from ..errors import warn
from ..fitting.core import Core
from ..fitting.fit import Fit
from ..fitting.model import Model, core_of
from ..fitting.options import arguments_of, checked_options
from ..fitting.report import FitReport
from ..optimizers.context import State
from ..parallel.group import Group
from ..runs.settings import filled
from ..storage.files import PathLike
from .learner import LEARNERS, PolicyLearner, settings_class


class Policy(Model):
    """A network on observations that running statistics standardise.

    `train` makes one, and `load` reads it from a run. `act` gives its actions, `evaluate` its
    returns, and `export` writes it as ONNX. The other members are the trainer's.
    """

    __slots__ = ()

    _core: Core[PolicyLearner]

    def __init__(
        self,
        env_spec: Any,
        action_space: Any,
        algo: str,
        *,
        action_units: Any = None,
        masks: bool = False,
        wrappers: Sequence[str] = (),
        privileged: Sequence[str] = (),
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        **settings: Any,
    ) -> None:
        arguments = arguments_of(locals())
        own = filled(settings_class(algo), arguments.pop("settings"))
        if unknown := settings.keys() - vars(own).keys():
            raise TypeError(f"{algo} has no setting {min(unknown)!r}")
        arguments |= vars(own)
        arguments["env_spec"] = space = spaces.describe(env_spec)
        arguments["action_space"] = described = describe_actions(action_space)
        arguments["action_units"] = units = action_units or units_of(described)

        learner = LEARNERS[algo](
            space=spaces.without_parts(space, privileged),
            whole_space=space,
            settings=own,
            actions=actions_for(described, units),
            masks=masks,
        )
        options = checked_options({**arguments, "name": "policy", "on_nonfinite": "drop"})
        super().__init__(learner, learner.template, options, arguments)

    @property
    def actions(self) -> Actions:
        """What turns the actions as the policy keeps them into those of the environment."""
        return self._core.learner.actions

    @property
    def takes_masks(self) -> bool:
        """Whether it was trained with action masks."""
        return self._core.learner.masks

    def act(
        self, observations: Any, rng: np.random.Generator | None = None, *, mask: Any = None
    ) -> Any:
        """Return what an environment's ``step`` takes, for one observation or for a batch.

        A batch has any leading axes, and so have its actions. An action is the most likely one,
        or with a NumPy generator as ``rng`` one that is drawn. ``mask`` has the same leading axes,
        and then a flag for each discrete choice, which is true if that is allowed. By default it
        is the observations' own ``action_mask``.
        """
        rows, leading = spaces.flatten_leading(self._space, observations, "observations")
        outputs, bad_rows = self._core.predict(rows, with_std=True)
        if bad_rows:
            raise ValueError(f"an observation must be finite, got {observations!r}")
        if mask is None and self.takes_masks:
            mask = mask_in(spaces.as_arrays(self._space, observations, "observations"))
        if mask is not None:
            mask = flat_masks(self.actions, mask, leading, "mask")
            require_choice(self.actions, mask, "in row {} of the mask".format)
        elif self.takes_masks:
            warn("this policy was trained with action masks; without mask it may take any action")
        learner = self._core.learner
        drawn = learner.distribution.sample(learner.masked(outputs, mask), rng)
        actions = self.actions.for_environment(drawn)
        if leading:
            return map_nested(lambda rows: rows.reshape(leading + rows.shape[1:]), actions)
        return self.actions.separated(actions)[0]

    def sampler(self, rng: Any) -> Draw:
        """Return a function that draws the actions of the policy as it is now."""
        space = self._space
        sample, masked = self._core.learner.distribution.sample, self._core.learner.masked
        predict = self._core.learner.predictor(self._core.state, 1)

        def draw(observations: Any, masks: Array | None) -> tuple[Array, list[int]]:
            rows = spaces.flatten(space, observations, "observations")
            outputs, bad_rows = predict(rows, True)
            if not bad_rows:
                return sample(masked(outputs, masks), rng), []
            non_finite = np.flatnonzero(np.isnan(outputs).any(axis=1)).tolist()
            return sample(masked(np.nan_to_num(outputs), masks), rng), non_finite

        return draw

    def update(self, batch: Batch, given: State) -> FitReport:
        """Train on a batch of the learner's columns. Rows that are not ``valid`` are dropped.

        ``given`` has whatever else the update depends on, such as the share of the run that is
        ``remaining``. It joins the state first, so that a failure's record repeats the update.
        """
        fit = Fit(self._core)
        is_good = batch.finite() & (batch["valid"] if "valid" in batch.columns else True)
        with fit.on(batch, bad=np.flatnonzero(~is_good)):
            state = {**fit.state, **given}
            updated = fit.run(state, fit.good)
            figures = self._core.learner.figures(state, updated or state, fit)
        return fit.finish(updated, figures)

    @property
    def _space(self) -> spaces.Space:
        return self._core.learner.space


def require_policy(policy: Any) -> None:
    if not isinstance(policy, Policy):
        raise TypeError(
            f"policy must be a policy from train or load, got a {type(policy).__name__}"
        )


def take_actions_of(policy: Policy, arguments: Mapping[str, Any]) -> None:
    """Give a policy the actions of a stored one, whose weights it is about to take."""
    core = core_of(policy)
    space, units = arguments["action_space"], arguments["action_units"]
    core.settings |= {"action_space": space, "action_units": units}
    core.learner = replace(core.learner, actions=actions_for(space, units))
