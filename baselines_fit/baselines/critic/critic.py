"""The critic's public face: its arguments, and its way through a fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from ... import checks
from ...checks import Array
from ...fitting.core import Core, Widths
from ...fitting.fit import Fit, Screened
from ...fitting.learner import Context, State, shared_part
from ...fitting.options import arguments_of, checked_options
from ...fitting.report import FitReport
from ...fitting.rows import Rows
from ...logs.logger import TabularLogger
from ...networks.network import Network
from ...networks.towers import tower_for
from ...parallel.group import Group, together
from ...paths import spaces
from ...stats.moments import moments_of
from ...storage.files import PathLike
from ..baseline import Baseline
from ..features import Features
from ..figures import Extremes, batch_figures, max_abs
from . import memory
from .batches import Batch, BatchReader, Grid
from .learner import CriticLearner
from .sampling import CurrentPolicy, LogProb, require_same_form
from .transitions import ROW_FLAGS, Transitions, joined

MIN_FIT_ROWS = 256  # Smaller batches are gathered, since each fit goes over the whole memory.


@dataclass(frozen=True, kw_only=True)
class _BatchRows(Rows):
    """A call's rows, as the screening and the records see them."""

    batch: Batch
    steps: Transitions  # The earlier steps that it joins, and then the batch's usable ones.
    due: bool  # Whether enough steps have gathered for a fit.

    def screen(self) -> tuple[Array, Array]:
        return np.flatnonzero(self.batch.spoiled), np.zeros(0, np.int64)


class Critic(Baseline):
    """A value function that learns from rewards, for any trainer that bootstraps.

    Call `update` on each batch of a trainer's arrays to get its advantages; or, with paths, `fit`
    and then `add_advantages`. Given the policy's ``log_prob``, it also learns from earlier batches.

    ``env_spec`` is an environment, an observation space, a width or a shape. On images, small
    convolutions come before ``hidden_sizes``. With ``heads=k``, rewards, values and advantages have
    a last axis of ``k``, and ``discount`` may be ``k`` numbers. The log's keys begin with ``name``.
    The other arguments are those of every baseline.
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
        name: str = "vf",
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        on_nonfinite: str = "drop",
    ) -> None:
        arguments = arguments_of(locals())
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
        """Fit a batch, and then give its advantages in the shape of ``rewards``.

        The arrays begin with the axes (steps, envs) or (steps,), and may be PyTorch tensors.
        ``next_observations[t]`` is what step ``t`` led to, before any reset. Rows that are not
        ``valid``, and rows that a non-finite number reaches, take no part and get 0.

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
        self._fit_batch(batch, log_prob)
        advantages = np.zeros(batch.transitions.rewards.shape)
        advantages[batch.usable] = self._evaluate(self._core.state, batch.usable_steps)[1]
        return grid.arranged(self._without_single_head(advantages))

    def fit(self, paths: Any, *, log_prob: LogProb | None = None) -> FitReport:
        """Fit the paths' ``rewards``; `add_advantages` comes afterwards.

        A path that did not terminate ends in the value of its ``final_observation``. With
        ``log_prob``, which is as for `update`, the paths need ``actions``.
        """
        read = partial(self._reader().from_paths, paths, with_actions=log_prob is not None)
        return self._fit_batch(together(self._core.options.group, read), log_prob)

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

    def _reader(self) -> BatchReader:
        propagates = self.gae_lambda * max(self._core.learner.discounts) > 0
        return BatchReader(self._space, self.heads, propagates)

    def _capacity(self) -> int:
        return memory.capacity(self._features.width, self._core.options.group.size)

    def _fit_batch(self, batch: Batch, log_prob: LogProb | None) -> FitReport:
        gathered = memory.count(self._core.state, memory.GATHERED, log_prob is not None)
        own = [gathered + len(batch.usable_steps), self._core.state["x_count"]]
        waiting, seen = self._core.options.group.allreduce(np.array(own, np.float64))
        # The first batch is fitted however small it is, so that the values have their scale.
        due = bool(waiting >= (MIN_FIT_ROWS if seen else 1))

        def prepare() -> Rows:
            steps = self._with_earlier_steps(batch, log_prob, due)
            return _BatchRows(**vars(batch.as_rows()), batch=batch, steps=steps, due=due)

        return self._fit(prepare, log=True)

    def _with_earlier_steps(self, batch: Batch, log_prob: LogProb | None, due: bool) -> Transitions:
        """The gathered steps and the batch's. If a fit is due, the fitted ones come first."""
        if not (log_prob is None or callable(log_prob)):
            raise TypeError(
                "log_prob must be a function of observations and actions, "
                f"got {type(log_prob).__name__}"
            )
        stores = (memory.FITTED, memory.GATHERED) if due else (memory.GATHERED,)
        earlier = [
            memory.recalled(self._core.state, store)
            for store in stores
            if memory.count(self._core.state, store, log_prob is not None)
        ]
        if log_prob is None:
            return joined([*earlier, batch.usable_steps])
        if batch.actions is None:
            # This rank has no paths to show the form that log_prob takes, so it forgets its steps.
            return batch.transitions
        policy = CurrentPolicy(log_prob, batch, self._space)
        fresh = policy.sampled(kept_rows=max(self._capacity(), MIN_FIT_ROWS))
        for steps in earlier:
            require_same_form(steps, fresh)
        if due:
            earlier = [policy.corrected(steps) for steps in earlier]
        return joined([*earlier, fresh])

    def _train(
        self, fit: Fit, state: State, screened: Screened
    ) -> tuple[State | None, dict[str, float]]:
        rows = cast(_BatchRows, screened.good)
        steps = rows.steps
        shared = shared_part(state)
        entries = self._figures(shared, rows.batch, fit.context)
        if not fit.admit(shared, screened):
            return None, entries

        unchanged = {**shared, **memory.entries_of(state, memory.FITTED)}
        if not rows.due:
            kept = unchanged if steps.sampling else shared
            return {**kept, **memory.stored(steps, memory.GATHERED)}, entries
        fitted = fit.run(shared, Screened(steps.as_rows(rows.epsilon), screened.bad[:0]))
        if fitted is None:
            # Gathered steps go with their batch, or one of them could fail every later fit.
            return unchanged, entries
        remembered = steps.last(self._capacity() if steps.sampling else 0)
        return {**fitted, **memory.stored(remembered, memory.FITTED)}, entries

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
        with np.errstate(all="ignore"):
            advantages = steps.advantages(values, successors, discounts, self.gae_lambda)
        return values[: len(steps)], advantages

    def _figures(self, state: State, batch: Batch, context: Context) -> dict[str, float]:
        """How well the values predicted the batch's λ-returns. Later heads' keys have a number."""
        steps = batch.usable_steps
        values, advantages = self._evaluate(state, steps)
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
