"""The critic's public face: its arguments, and its way through a fit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import checks
from ...batch import Batch
from ...checks import Array
from ...fitting.core import Core
from ...fitting.fit import Fit
from ...fitting.options import arguments_of, checked_options
from ...fitting.report import FitReport
from ...networks.network import Network
from ...networks.towers import tower_for
from ...optimizers.context import State
from ...parallel.group import Group, together
from ...paths import spaces
from ...paths.autoreset import checked_mode, declared_mode
from ...paths.path import listed
from ...storage.files import PathLike
from ...storage.state_dicts import checked_mapping
from ..baseline import Baseline
from ..features import Features
from ..figures import batch_figures
from .arrays import Grid, arranged, read_arrays
from .carry import no_carry
from .learner import CriticLearner
from .memory import MIN_FIT_ROWS, Memory
from .paths import read_paths
from .sampling import LogProb
from .transitions import (
    Given,
    advantages_of,
    no_transitions,
    only,
    other_observations,
    screened,
    warn_of_outliers,
    with_steps_seen,
)


class Critic(Baseline):
    """A value function that learns from rewards, for any trainer that bootstraps.

    Call `update` on each batch of a trainer's arrays to get its advantages; or, with paths, `fit`
    and `add_advantages`. Given the policy's ``log_prob``, it also learns from earlier batches.

    ``env_spec`` is an environment, an observation space, a width or a shape. On images, small
    convolutions come before ``hidden_sizes``. With ``heads=k``, rewards, values and advantages have
    a last axis of ``k``, and ``discount`` may be ``k`` numbers. The log's keys begin with ``name``.
    ``autoreset_mode`` is as for a `PathRecorder`, and by default the one that ``env_spec``
    declares. The other arguments are those of every baseline.
    """

    _core: Core[CriticLearner]

    def __init__(
        self,
        env_spec: Any,
        *,
        discount: float | Sequence[float] = 0.99,
        gae_lambda: float = 0.9,
        heads: int = 1,
        hidden_sizes: Sequence[int] = (64, 64),
        autoreset_mode: Any = None,
        name: str = "vf",
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        on_nonfinite: str = "drop",
    ) -> None:
        arguments = arguments_of(locals())
        mode = checked_mode(autoreset_mode) or declared_mode(env_spec)
        arguments["autoreset_mode"] = mode
        space = spaces.describe(env_spec)
        features = Features(space)
        heads = checks.integer("heads", heads)
        hidden = checks.integers("hidden_sizes", arguments["hidden_sizes"])
        learner = CriticLearner(
            _network(spaces.part_shapes(space), hidden, heads),
            spaces.one_hot_columns(space),
            np.array(_checked_discounts(arguments["discount"], heads)),
            checks.fraction("gae_lambda", gae_lambda),
        )
        template = no_transitions(features.width, heads)
        super().__init__(learner, features, checked_options(arguments), arguments, template)
        self._core.memory = Memory(features.width, heads, no_carry(features.width))

    @property
    def discount(self) -> float | tuple[float, ...]:
        """The discount: one number, or one for each head if it was given so."""
        discounts = tuple(self._core.learner.discounts.tolist())
        one_each = self.heads > 1 and np.ndim(self._core.settings["discount"]) > 0
        return discounts if one_each else discounts[0]

    @property
    def gae_lambda(self) -> float:
        """The λ of its targets, and of the advantages that `update` gives."""
        return self._core.learner.gae_lambda

    @property
    def heads(self) -> int:
        """How many kinds of reward it predicts the value of."""
        return self._core.learner.network.outputs

    def update(
        self,
        observations: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        truncated: Any,
        *,
        valid: Any = None,
        actions: Any = None,
        log_prob: LogProb | None = None,
    ) -> Array:
        """Give a batch's advantages in the shape of ``rewards``, and fit the batch.

        The advantages are from the values before the fit, which would memorise their rewards.

        The arrays begin with the axes (steps, envs) or (steps,), and may be PyTorch tensors.
        ``next_observations[t]`` is what step ``t`` led to, before any reset. Rows that are not
        ``valid``, and rows that a non-finite number reaches, take no part and get 0. Without
        ``valid``, ``autoreset_mode`` says which rows only reset an environment.

        ``log_prob(observations, actions)`` gives the log-probability of each row under the policy
        that took this batch's ``actions``, for NumPy arrays with one leading axis. With it the
        critic remembers earlier batches. If the call raises, the critic is as it was.
        """
        arrays = dict(locals())
        core = self._core
        fit = Fit(core)

        def read() -> tuple[Given, Grid]:
            if log_prob is not None and actions is None:
                raise ValueError("log_prob needs actions, the ones that the policy took")
            space, mode = core.settings["env_spec"], core.settings["autoreset_mode"]
            return read_arrays(arrays, space, self.heads, mode, core.memory.carry)

        given, grid = together(fit.group, read)
        by_env = given.steps["ends"].reshape(grid[::-1])
        by_env[..., -1:] = True  # An advantage's sum ends with the batch.
        advantages, _ = self._learn(fit, given, log_prob)
        return arranged(grid, advantages if core.memory.heads > 1 else advantages[:, 0])

    def fit(self, paths: Any, *, log_prob: LogProb | None = None) -> FitReport:
        """Fit the paths' ``rewards``, and then call `add_advantages`.

        A path that did not terminate ends in the value of its ``final_observation``. With
        ``log_prob``, which is as for `update`, the paths need ``actions``.
        """
        fit = Fit(self._core)
        paths = list(paths) if isinstance(paths, Iterator) else paths
        form = self._core.settings["env_spec"], self.heads, log_prob is not None
        given = together(
            fit.group, lambda: read_paths(listed(paths), *form, self._core.memory.carry)
        )
        with self._fitting(listed(paths)):
            return self._learn(fit, given, log_prob)[1]

    def values(self, observations: Any) -> Array:
        """The value of each observation, in float64. They may have any leading axes, or none."""
        space = self._core.settings["env_spec"]
        rows, leading = spaces.flatten_leading(space, observations, "observations")
        values = self._values(rows, warn_of="observations")
        return values.reshape(leading + values.shape[1:])

    def advantage_settings(self, discount: Any, gae_lambda: float | None) -> tuple[Array, float]:
        """For `add_advantages`: the critic's own discounts, and by default its own λ."""
        own = self._core.learner.discounts
        if discount is not None and not np.allclose(
            _checked_discounts(discount, self.heads), own, rtol=1e-7, atol=0
        ):
            raise ValueError(
                f"discount is {discount}, but the critic's values are for {self.discount}; "
                "give the Critic the same discount"
            )
        if gae_lambda is None:
            return np.array(own), self.gae_lambda
        return np.array(own), checks.fraction("gae_lambda", gae_lambda)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the `state_dict` of a critic with the same settings, or else stay as it was."""
        core = self._core
        shape = np.shape(checked_mapping(state).get("params", ()))
        fitting = (each for each in self._forms() if shape == (each.network.size,))
        core.load_state_dict(state, next(fitting, None))

    def _forms(self) -> Iterator[CriticLearner]:
        """Yield its learner, and any other whose weights it must open.

        Stored critics may have a plain MLP on the images in a Dict. Only their size shows that.
        """
        core = self._core
        yield core.learner
        shapes = spaces.part_shapes(core.settings["env_spec"])
        if len(shapes) > 1:
            hidden = tuple(core.settings["hidden_sizes"])
            for each in (shapes, [[core.learner.network.inputs]]):
                yield replace(core.learner, network=_network(each, hidden, self.heads))

    def _can_score(self, state: State) -> bool:
        """Equal rewards leave nothing to memorise, and new values lead best to unvisited states.

        With the older ones, Acrobot and MountainCar find their goals thousands of steps later.
        """
        return bool(self._core.state["y_started"].any())

    def _values(self, xs: Array, warn_of: str | None = None) -> Array:
        values = self._core.predict(xs, warn_of=warn_of).outputs
        return values[:, 0] if self.heads == 1 else values

    def _learn(self, fit: Fit, given: Given, log_prob: LogProb | None) -> tuple[Array, FitReport]:
        """Score a call's steps, and then fit them or gather them."""
        learner, memory, group = self._core.learner, self._core.memory, fit.group
        spoiled, good = screened(given, learner.gae_lambda * learner.discounts.max() > 0)
        fresh = only(given.steps, good)
        own = [len(memory.gathered or ()) + len(fresh), fit.state["x_count"]]
        waiting, seen = group.allreduce(np.array(own, np.float64))
        # The first batch is fitted however small it is, so that the values have their scale.
        due = bool(waiting >= (MIN_FIT_ROWS if seen else 1))
        steps, ring = together(
            group, lambda: memory.with_steps(fresh, given, log_prob, due, group.size)
        )

        with fit.on(given.steps, bad=spoiled):
            values, advantages = self._evaluate(fit.state, fresh)
            figures = self._figures(fresh, values, advantages, group)
            state: State | None = None
            memory = memory._replace(carry=memory.carry.past(given.carry))
            if fit.admit(fit.state):
                state = with_steps_seen(fit.state, given, good, group)
                # Gathered steps go even if their fit fails, or one could fail every later fit.
                memory = memory._replace(carry=given.carry, gathered=None)
                if not due:  # A copy does not follow the caller's buffers.
                    gathered = Batch({name: steps[name].copy() for name in steps.columns})
                    memory = memory._replace(gathered=gathered)
                elif (state := fit.run(state, steps)) is not None:
                    memory = memory._replace(fitted=ring)
                    if not state["y_started"].any():  # `_can_score` has the reason.
                        _, advantages = self._evaluate(state, fresh)
        if state is not None:
            warn_of_outliers(self._core.name, state, given, good)

        of_all_rows = np.zeros(given.steps["rewards"].shape)
        of_all_rows[good] = advantages
        return of_all_rows, fit.finish(state, figures, memory)

    def _evaluate(self, state: State, steps: Batch) -> tuple[Array, Array]:
        """The steps' values and advantages, with a column for each head."""
        learner = self._core.learner
        others, successors = other_observations(steps)
        predict = learner.predictor(state, self._core.threads)
        values = np.vstack([predict(xs, False).outputs for xs in (steps["observations"], others)])
        advantages = advantages_of(steps, values, successors, learner.discounts, learner.gae_lambda)
        return values[: len(steps)], advantages

    def _figures(
        self, steps: Batch, values: Array, advantages: Array, group: Group
    ) -> dict[str, float]:
        """How well the values predicted the batch's λ-returns. Later heads' keys have a number."""
        entries: dict[str, float] = {}
        for head, discount in enumerate(self._core.learner.discounts):
            columns = np.column_stack([values[:, head] + advantages[:, head], values[:, head]])
            sized = steps["observations"], steps["rewards"][:, head]
            figures, _ = batch_figures(columns, *sized, discount, group)
            prefix = f"Head{head}_" if head else ""
            entries |= {prefix + key: figure for key, figure in figures.items()}
        return entries


def _network(shapes: list[list[int]], hidden_sizes: tuple[int, ...], heads: int) -> Network:
    tower = tower_for(shapes, hidden_sizes, heads)
    return Network(sum(map(math.prod, shapes)), heads, tower, "vector", learn_std=False)


def _checked_discounts(discount: Any, heads: int) -> tuple[float, ...]:
    if isinstance(discount, str) or np.ndim(discount) == 0:
        return (checks.fraction("discount", discount),) * heads
    if len(discount) != heads:
        raise ValueError(
            f"discount must be one number, or one for each of the {heads} heads, got {discount!r}"
        )
    return tuple(checks.fraction("each discount", number) for number in discount)
