"""The critic's public face: its arguments, and its way through a fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import checks
from ..baselines.baseline import Baseline, batch_figures
from ..baselines.features import Features
from ..checks import Array
from ..data.batch import Batch, joined
from ..data.path import listed
from ..envs import spaces
from ..envs.autoreset import checked_mode, declared_mode
from ..fitting.core import Core
from ..fitting.fit import Fit
from ..fitting.options import arguments_of, checked_options
from ..fitting.report import FitReport
from ..optimizers.context import State
from ..parallel.group import Group, together
from ..storage.files import PathLike
from .importance import Importance, LogProb
from .memory import Memory
from .reading import Arrays, Grid, Reader, arranged
from .replay_buffer import ReplayBuffer
from .state_values import StateValueLearner
from .transitions import SAMPLING, NewSteps, Screened, no_transitions

MIN_FIT_ROWS = 256  # Smaller batches wait for more, since each fit goes over the whole buffer.
_BUFFER_ROWS = 8192  # This is for the whole group.
_BUFFER_VALUES = 2**22  # Wide observations, such as images, get fewer rows.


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

    __slots__ = ("_reader",)
    _core: Core[StateValueLearner]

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
        heads = checks.integer("heads", heads)
        learner = StateValueLearner(
            space=space,
            discounts=np.array(_checked_discounts(arguments["discount"], heads)),
            hidden_sizes=checks.integers("hidden_sizes", arguments["hidden_sizes"]),
            gae_lambda=checks.fraction("gae_lambda", gae_lambda),
        )
        template = no_transitions(learner.network.inputs, heads).with_columns(ratios=np.zeros(0))
        super().__init__(learner, Features(space), checked_options(arguments), arguments, template)
        self._reader = Reader(space, heads, mode)
        self._core.memory = Memory.empty(template, _BUFFER_ROWS)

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
        gae_lambda: float | None = None,
    ) -> Array:
        """Give a batch's advantages in the shape of ``rewards``, and fit the batch.

        The advantages are from the values before the fit, which would memorise their rewards.

        The arrays begin with the axes (steps, envs) or (steps,), and may be PyTorch tensors.
        ``next_observations[t]`` is what step ``t`` led to, before any reset. Rows that are not
        ``valid``, and rows that a non-finite number reaches, take no part and get 0. Without
        ``valid``, ``autoreset_mode`` says which rows only reset an environment.

        ``log_prob(observations, actions)`` gives the log-probability of each row under the policy
        that took this batch's ``actions``, for NumPy arrays with one leading axis. With it the
        critic remembers earlier batches. ``gae_lambda`` replaces its own λ in these advantages, and
        not in its targets. If the call raises, the critic is as it was.
        """
        fit = Fit(self._core)
        arrays = Arrays(
            observations, actions, rewards, next_observations, terminated, truncated, valid
        )

        def read() -> tuple[NewSteps, Grid, float]:
            if log_prob is not None and actions is None:
                raise ValueError("log_prob needs actions, the ones that the policy took")
            _, own_lambda = self.advantage_settings(None, gae_lambda)
            return *self._reader.arrays(arrays, self._core.memory.carry), own_lambda

        new, grid, gae_lambda = together(fit.group, read)
        # The sums end with the batch, at each environment's last row.
        new.steps["ends"][grid[0] - 1 :: grid[0] or 1] = True
        advantages, _ = self._learn(fit, new, log_prob, gae_lambda)
        return arranged(grid, advantages if self.heads > 1 else advantages[:, 0])

    def fit(self, paths: Any, *, log_prob: LogProb | None = None) -> FitReport:
        """Fit the paths' ``rewards``, and then call `add_advantages`.

        A path that did not terminate ends in the value of its ``final_observation``. With
        ``log_prob``, which is as for `update`, the paths need ``actions``.
        """
        fit = Fit(self._core)
        paths = list(paths) if isinstance(paths, Iterator) else paths
        carry, with_actions = self._core.memory.carry, log_prob is not None
        new = together(fit.group, lambda: self._reader.paths(listed(paths), carry, with_actions))
        with self._fitting(listed(paths)):
            return self._learn(fit, new, log_prob, self.gae_lambda)[1]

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

    def _prefers_earlier(self, state: State) -> bool:
        """Equal rewards leave nothing to memorise, and new values lead best to unvisited states.

        With the older ones, Acrobot and MountainCar find their goals thousands of steps later.
        """
        return bool(self._core.state["y_started"].any())

    def _values(self, xs: Array, warn_of: str | None = None) -> Array:
        values = self._core.predict(xs, warn_of=warn_of).outputs
        return values[:, 0] if self.heads == 1 else values

    def _learn(
        self, fit: Fit, new: NewSteps, log_prob: LogProb | None, gae_lambda: float
    ) -> tuple[Array, FitReport]:
        """Give a call's steps their advantages, from their true rewards, and then fit them."""
        learner, memory, group = self._core.learner, self._core.memory, fit.group
        importance = together(group, lambda: self._importance(new, log_prob))
        columns = {"ratios": np.ones(len(new.steps)), **(importance.columns if importance else {})}
        screened = Screened(new, columns, propagates=gae_lambda * learner.discounts.max() > 0)
        fresh = screened.good_runs()
        # This asks the policy, whose errors must come before anything is recorded.
        is_due = self._is_due(fit, fresh)
        steps, buffer = together(group, lambda: self._with_earlier(fresh, importance, is_due))

        with fit.on(screened.steps, screened.bad):
            estimate = learner.estimator(fresh, gae_lambda, fit.context.threads)
            values, advantages = estimate(fit.state)
            figures = self._figures(fresh, values, advantages, group)

            state: State | None = None
            if not fit.admit(fit.state):
                memory = memory._replace(carry=memory.carry.past(new.carry))
            elif not is_due:  # A copy does not follow the caller's buffers.
                state = screened.with_rewards_seen(fit.state, group)
                pending = Batch({name: steps[name].copy() for name in steps.columns})
                memory = memory._replace(carry=new.carry, pending=pending)
            else:  # Pending steps go even if their fit fails, or one could fail every later fit.
                state = fit.run(screened.with_rewards_seen(fit.state, group), steps)
                kept = memory.buffer if state is None else buffer
                memory = memory._replace(carry=new.carry, pending=None, buffer=kept)
                if state is not None and not state["y_started"].any():
                    _, advantages = estimate(state)  # `_prefers_earlier` has the reason.

        if state is not None:
            screened.warn_of_outliers(self._core.name, state)
        of_all_rows = np.zeros(new.steps["rewards"].shape)
        of_all_rows[screened.rows] = advantages
        return of_all_rows, fit.finish(state, figures, memory)

    def _is_due(self, fit: Fit, fresh: Batch) -> bool:
        """The first batch is fitted however small it is, so that the values have their scale."""
        own = [len(self._core.memory.pending or ()) + len(fresh), fit.state["x_count"]]
        waiting, seen = fit.group.allreduce(np.array(own, np.float64))
        return bool(waiting >= (MIN_FIT_ROWS if seen else 1))

    def _importance(self, new: NewSteps, log_prob: LogProb | None) -> Importance | None:
        """A rank without paths cannot ask the policy, since nothing shows what form it takes."""
        if log_prob is None or new.actions is None:
            return None
        return Importance(log_prob, new, is_box="box" in self._reader.space)

    def _with_earlier(
        self, fresh: Batch, importance: Importance | None, is_due: bool
    ) -> tuple[Batch, ReplayBuffer]:
        """Return the steps to fit or to keep pending, and the replay buffer after a fit.

        Without a policy to ask, the buffer is not replayed, and stays as it is for a later call.
        """
        memory, ranks = self._core.memory, self._core.options.group.size
        buffer, pending = memory.buffer, [memory.pending] if memory.pending else []
        if importance is None:
            return _for_a_fit(joined([*pending, fresh]), replayed=0), buffer

        capacity = max(1, min(_BUFFER_ROWS // ranks, _BUFFER_VALUES // self._features.width))
        fresh = importance.with_log_probs(fresh, kept_rows=max(capacity, MIN_FIT_ROWS))
        # Pending steps that the policy cannot be asked about are recent, and are fitted this once.
        known = list(filter(importance.can_ask_about, pending))
        unknown = [] if known else [_without_sampling(steps) for steps in pending]
        if not is_due:
            return joined([*unknown, *known, fresh]), buffer

        if not all(map(importance.can_ask_about, buffer.ring.parts())):
            buffer = buffer.emptied()
        replayed = buffer.ring.rows
        steps = _for_a_fit(joined([*buffer.ring.parts(), *known, fresh]), replayed)
        earlier = slice(len(steps) - len(fresh))
        steps["ratios"][earlier] = importance.ratios(steps.select(earlier))
        added = steps.select(slice(replayed, None))
        buffer = replace(buffer, capacity=capacity).added(added, np.array([len(added)]))
        return joined([*(_for_a_fit(each, 0) for each in unknown), steps]), replace(
            buffer, unseen=0
        )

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


def _for_a_fit(steps: Batch, replayed: int) -> Batch:
    """Give kept steps the columns of a fit. All but the first ``replayed`` ones are new."""
    rows = len(steps)
    new = np.arange(rows) >= replayed
    return steps.with_columns(valid=np.ones(rows, bool), new=new, ratios=np.ones(rows))


def _without_sampling(steps: Batch) -> Batch:
    return Batch({name: steps[name] for name in steps.columns if not name.startswith(SAMPLING)})


def _checked_discounts(discount: Any, heads: int) -> tuple[float, ...]:
    if isinstance(discount, str) or np.ndim(discount) == 0:
        return (checks.fraction("discount", discount),) * heads
    if len(discount) != heads:
        raise ValueError(
            f"discount must be one number, or one for each of the {heads} heads, got {discount!r}"
        )
    return tuple(checks.fraction("each discount", number) for number in discount)
