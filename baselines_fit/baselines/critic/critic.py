"""The critic's public face: its arguments, and its way through a fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ... import checks
from ...checks import Array
from ...fitting.core import Core, Widths
from ...fitting.fit import Fit, Screened
from ...fitting.learner import Context, State, shared_part
from ...fitting.options import arguments_of, checked_options
from ...fitting.parameters import flat_parameters
from ...fitting.report import FitReport
from ...fitting.rows import Rows
from ...logs.logger import TabularLogger
from ...networks.network import Network
from ...networks.towers import tower_for
from ...parallel.group import Group, together
from ...paths import spaces
from ...paths.autoreset import checked_mode, declared_mode
from ...paths.path import Path, listed
from ...stats.moments import moments_of
from ...storage.files import PathLike
from ...storage.migrations import critic_state_of_flat
from ..baseline import Baseline
from ..features import Features
from ..figures import Extremes, batch_figures, max_abs
from ..rewards import believed
from . import anchors, memory, scaling
from .batches import Batch, BatchReader, Grid
from .learner import CriticLearner
from .sampling import LogProb, current_policy
from .transitions import ROW_FLAGS, Transitions


@dataclass(frozen=True, kw_only=True)
class _BatchRows(Rows):
    """A call's rows, as the screening and the records see them."""

    batch: Batch
    steps: Transitions  # The earlier steps that it joins, and then the batch's usable ones.
    kept: Transitions | None  # What the memory is to hold afterwards, or None if it stays.
    due: bool  # Whether enough steps have gathered for a fit.
    advantages: Array  # The fit writes the batch's here, before it learns from them.

    def screen(self) -> tuple[Array, Array]:
        return np.flatnonzero(self.batch.spoiled), np.zeros(0, np.int64)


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
        tower = tower_for(space.get("box") or [features.width], hidden, heads)
        learner = CriticLearner(
            Network(features.width, heads, tower, "vector", learn_std=False),
            _checked_discounts(arguments["discount"], heads),
            checks.fraction("gae_lambda", gae_lambda),
        )
        widths = Widths(inputs=2 * features.width, targets=heads + len(ROW_FLAGS))
        super().__init__(learner, features, checked_options(arguments), arguments, widths)

    @property
    def discount(self) -> float | tuple[float, ...]:
        """The discount: one number, or one for each head if it was given so."""
        discounts = self._core.learner.discounts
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
        ``valid``, the rows that only reset an environment are found from the arrays.

        ``log_prob(observations, actions)`` gives the log-probability of each row under the policy
        that took this batch's ``actions``, for NumPy arrays with one leading axis. With it the
        critic remembers earlier batches. If the call raises, the critic is as it was.
        """

        def read() -> tuple[Batch, Grid]:
            if log_prob is not None and actions is None:
                raise ValueError("log_prob needs actions, the ones that the policy took")
            return self._reader().from_arrays(
                observations, rewards, next_observations, terminated, truncated, valid, actions
            )

        batch, grid = together(self._core.options.group, read)
        advantages = np.zeros(batch.transitions.rewards.shape)
        self._fit_batch(batch, log_prob, advantages)
        return grid.arranged(self._without_single_head(advantages))

    def fit(self, paths: Any, *, log_prob: LogProb | None = None) -> FitReport:
        """Fit the paths' ``rewards``, and then call `add_advantages`.

        A path that did not terminate ends in the value of its ``final_observation``. With
        ``log_prob``, which is as for `update`, the paths need ``actions``.
        """

        def read() -> tuple[list[Path], Batch]:
            given = listed(paths)
            return given, self._reader().from_paths(given, with_actions=log_prob is not None)

        given, batch = together(self._core.options.group, read)
        with self._fitting(given):
            return self._fit_batch(batch, log_prob, np.zeros(batch.transitions.rewards.shape))

    def values(self, observations: Any) -> Array:
        """The value of each observation, in float64. They may have any leading axes, or none."""
        rows, leading = spaces.flatten_leading(self._space, observations, "observations")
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

    def believed_rewards(self, rewards: Array) -> Array:
        """For `add_advantages`: a batch's rewards, with any absurd ones clipped."""
        return believed(self._core.state, rewards)

    def set_param_values(self, flat: Any, trainable: bool = False) -> None:
        """Replace the parameters with a finite vector like that of `get_param_values`."""
        flat = checks.numeric("flat", flat)
        network = self._core.learner.network
        sizes = (network.trainable, network.inputs, network.outputs)
        stored = None if trainable else critic_state_of_flat(flat, *sizes)
        if stored is not None:
            flat = flat_parameters(self._core.learner, {**self._core.state, **stored}, False)
        super().set_param_values(flat, trainable)

    def force_compile(self) -> None:
        """Compile now, so that workers started afterwards need not. The critic does not change."""
        for dtype in (np.float32, np.float64):
            twin = Critic(self._space, seed=0, logger=TabularLogger())
            observations = np.zeros((4, self._features.width), dtype)
            flags = np.zeros(4, bool)
            twin.update(observations, np.ones(4), observations, flags, flags)

    @property
    def _space(self) -> spaces.Space:
        return self._core.settings["env_spec"]

    def _can_score(self, state: State) -> bool:
        return scaling.has_seen_signal(self._core.state)

    def _reader(self) -> BatchReader:
        propagates = self.gae_lambda * max(self._core.learner.discounts) > 0
        mode = self._core.settings["autoreset_mode"]
        ends = memory.recalled_ends(self._core.state)
        return BatchReader(self._space, self.heads, propagates, mode, ends)

    def _fit_batch(self, batch: Batch, log_prob: LogProb | None, advantages: Array) -> FitReport:
        gathered = memory.count(self._core.state, memory.GATHERED)
        own = [gathered + len(batch.usable_steps), self._core.state["x_count"]]
        waiting, seen = self._core.options.group.allreduce(np.array(own, np.float64))
        # The first batch is fitted however small it is, so that the values have their scale.
        due = bool(waiting >= (memory.MIN_FIT_ROWS if seen else 1))

        def prepare() -> Rows:
            capacity = memory.capacity(self._features.width, self._core.options.group.size)
            policy = current_policy(log_prob, batch, self._space)
            steps, kept = memory.with_batch(self._core.state, batch, policy, capacity, due)
            rows = vars(batch.as_rows())
            return _BatchRows(
                **rows, batch=batch, steps=steps, kept=kept, due=due, advantages=advantages
            )

        return self._fit(prepare, log=True)

    def _train(
        self, fit: Fit, state: State, screened: Screened
    ) -> tuple[State | None, dict[str, float]]:
        rows = cast(_BatchRows, screened.good)
        batch = rows.batch
        shared = shared_part(state)
        steps = batch.usable_steps
        values, advantages = self._evaluate(shared, steps)
        # The log has the true rewards, so that an absurd one shows there.
        entries = self._figures(steps, values, advantages, fit.context)
        rewards = believed(shared, steps.rewards, fit.context.group)
        if (rewards != steps.rewards).any():
            _, advantages = self._evaluate(shared, replace(steps, rewards=rewards))
        rows.advantages[batch.usable] = advantages
        if not fit.admit(shared, screened):
            return None, entries

        own = memory.lasting_part(state) | memory.stored_ends(batch.last_ends)
        if not rows.due:
            return {**shared, **own, **memory.stored(rows.steps, memory.GATHERED)}, entries
        anchored, held = anchors.with_anchors(rows.steps, state)
        fitted = fit.run(shared, Screened(anchored.as_rows(rows.epsilon), screened.bad[:0]))
        if fitted is None:
            # Gathered steps go with their batch, or one of them could fail every later fit.
            return {**shared, **own}, entries
        if not scaling.has_seen_signal(fitted):
            # There is nothing to memorise, and the newest values lead best to unvisited states.
            rows.advantages[batch.usable] = self._evaluate(fitted, steps)[1]
        if rows.kept is not None:
            own = memory.with_fitted(own, rows.kept)
        return {**fitted, **own, **held}, entries

    def _log(self, entries: Mapping[str, float]) -> None:
        # A call that only gathers has no losses, and must not overwrite those of the last fit.
        if math.isnan(entries["LossAfter"]) and not entries["RolledBack"]:
            entries = {key: value for key, value in entries.items() if "Loss" not in key}
        super()._log(entries)

    def _evaluate(self, state: State, steps: Transitions) -> tuple[Array, Array]:
        """The steps' values and advantages, with a column for each head."""
        observations, successors = steps.distinct_observations()
        values = self._core.learner.predictor(state, self._core.threads)(observations, False).mean
        discounts = np.array(self._core.learner.discounts)
        advantages = steps.advantages(values, successors, discounts, self.gae_lambda)
        return values[: len(steps)], advantages

    def _figures(
        self, steps: Transitions, values: Array, advantages: Array, context: Context
    ) -> dict[str, float]:
        """How well the values predicted the batch's λ-returns. Later heads' keys have a number."""
        largest_input = max_abs(steps.observations)
        entries: dict[str, float] = {}
        for head, discount in enumerate(self._core.learner.discounts):
            targets = values[:, head] + advantages[:, head]
            columns = np.column_stack([targets, advantages[:, head]])
            moments = moments_of(columns, context.group)
            extremes = Extremes(
                target=max_abs(targets),
                value=max_abs(values[:, head]),
                observation=largest_input,
                reward=max_abs(steps.rewards[:, head]),
            )
            figures = batch_figures(moments, extremes, discount, context.group)
            prefix = f"Head{head}_" if head else ""
            entries |= {prefix + key: figure for key, figure in figures.items()}
        return entries

    def _values(self, xs: Array, warn_of: str | None = None) -> Array:
        return self._without_single_head(self._core.predict(xs, warn_of=warn_of).mean)

    def _without_single_head(self, columns: Array) -> Array:
        return columns[:, 0] if self.heads == 1 else columns

    def _checked_own_part(self, entries: Mapping[str, Any]) -> State:
        return memory.checked_memory(entries, self._features.width, self.heads)


def _checked_discounts(discount: Any, heads: int) -> tuple[float, ...]:
    if isinstance(discount, str) or np.ndim(discount) == 0:
        return (checks.fraction("discount", discount),) * heads
    if len(discount) != heads:
        raise ValueError(
            f"discount must be one number, or one for each of the {heads} heads, got {discount!r}"
        )
    return tuple(checks.fraction("each discount", number) for number in discount)
