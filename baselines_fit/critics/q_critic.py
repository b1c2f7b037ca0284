"""The action-value critic's public face: its arguments, and its way through a fit."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch, rounding_of
from ..data.path import listed
from ..envs import spaces
from ..envs.actions import Actions, ActionSpace, actions_for, bounds_of, describe_actions
from ..envs.autoreset import checked_mode, declared_mode
from ..envs.wrappers import action_space_of, is_a
from ..fitting.core import Core
from ..fitting.fit import Fit
from ..fitting.model import Model, core_of
from ..fitting.options import arguments_of, checked_options, planned_steps
from ..fitting.report import FitReport, untrained
from ..networks.towers import is_image
from ..optimizers.context import State
from ..parallel.group import ALONE, Group, gather, together
from ..storage.files import PathLike
from .action_values import MINIBATCH_ROWS, ActionValueLearner
from .memory import Memory
from .order import Carry
from .reading import Arrays, Grid, Reader
from .replay_buffer import ReplayBuffer
from .single_steps import read_pending, with_step
from .transitions import NewSteps, Screened, no_transitions

SWEEP_ROWS = 2048
_LEAST_ROWS = 1024  # Steps gather until they call for this many rows.
_WARM_UP_STEPS = 20_000
_MOST_WARM_UP = 4.0
_NO_BOUND = 1e30  # This is how people write that there is none.

# It takes observations, and gives actions, or actions and a bonus.
Act = Callable[[Any], Any]


def replay_warm_up(steps_so_far: float) -> float:
    """Return the factor by which the replay ratio is higher for a run's first steps."""
    return min(max(_WARM_UP_STEPS / max(steps_so_far, 1), 1.0), _MOST_WARM_UP)


class QCritic(Model):
    """An action-value function, which remembers its steps and tells a policy which way to move.

    Call `update` with each batch of new steps, or `fit` with paths. Then train the policy along
    the `gradients` at its own actions, in observations from `sample`.

    Args:
        env_spec: An environment, an observation space, a width or a shape. Images are refused.
        action_space: A ``Box`` of floats with finite bounds, or a ``Discrete`` space. By default it
            is that of ``env_spec``.
        discount: The values' γ.
        trace_lambda: The λ of the targets. At 0 they look one step ahead. "auto" is 0.45, and 0.7
            under pessimism.
        hidden_sizes: The widths of the hidden layers in its network, and in that one's twin.
        memory: The most steps that it remembers, over the whole group.
        learning_rate: SOAP's greatest rate. It falls with ``remaining``, and after 100,000 steps.
        replay_ratio: The rows that it fits for each new step. Early steps get up to 4 times that.
        autoreset_mode: As for a `PathRecorder`, and by default the one that ``env_spec`` declares.

    The other arguments are those of every baseline.
    """

    __slots__ = ("_reader",)

    _core: Core[ActionValueLearner]

    def __init__(
        self,
        env_spec: Any,
        action_space: Any = None,
        *,
        discount: float = 0.99,
        trace_lambda: float | str = 0.6,
        hidden_sizes: Sequence[int] = (128, 128),
        memory: int = 1_000_000,
        learning_rate: float = 2e-3,
        replay_ratio: float = 32.0,
        autoreset_mode: Any = None,
        name: str = "qf",
        seed: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        on_nonfinite: str = "drop",
    ) -> None:
        arguments = arguments_of(locals())
        arguments["env_spec"] = space = spaces.describe(env_spec)
        arguments["action_space"] = described = _described(env_spec, action_space)
        mode = checked_mode(autoreset_mode) or declared_mode(env_spec)
        arguments["autoreset_mode"] = mode
        arguments["replay_ratio"] = checks.number("replay_ratio", replay_ratio, 1, closed="[")
        images = list(filter(is_image, spaces.box_shapes(space)))
        if images and space is not env_spec:  # A stored critic opens whatever it observes.
            raise ValueError(
                f"action values cannot be learned from images, got observations of shape "
                f"{tuple(images[0])}; use PPO or the Critic, or flatten them if they are no images"
            )

        actions = actions_for({"dtype": "float64"} | described)
        # A choice is one-hot, and its 0 stays 0.
        of_choices = np.outer([-1.0, 1.0], np.ones(actions.width))
        low, high = of_choices if actions.sizes else bounds_of(described)
        learner = ActionValueLearner(
            space=space,
            discounts=np.array([checks.fraction("discount", discount)]),
            hidden_sizes=checks.integers("hidden_sizes", arguments["hidden_sizes"]),
            action_centre=(low + high) / 2,
            action_unit=np.where(high > low, (high - low) / 2, 1.0),
            trace_lambda=checks.or_auto(checks.fraction)("trace_lambda", trace_lambda),
            learning_rate=checks.number("learning_rate", learning_rate),
        )
        self._reader = Reader(space, 1, mode, partial(_flat_actions, actions))
        steps = no_transitions(learner.network.inputs - len(low), heads=1)
        columns = {name: steps[name] for name in steps.columns if name != "valid"}
        template = Batch(columns | _action_columns(np.zeros((0, len(low)))))
        options = checked_options(arguments)
        super().__init__(learner, template, options, arguments)
        capacity = checks.integer("memory", memory)
        self._core.memory = Memory.empty(template, math.ceil(capacity / options.group.size))
        self._core.memory.buffer.require_room(int(min(capacity, planned_steps())))

    @property
    def discount(self) -> float:
        """The values' γ."""
        return self._core.learner.discounts.item()

    def update(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        truncated: Any,
        *,
        policy: Act,
        valid: Any = None,
        remaining: float = 1.0,
    ) -> FitReport:
        """Remember new steps, and fit the values of ``policy`` on steps from the whole memory.

        The arrays are as for `Critic.update`, with the axes (steps, envs) or (steps,) first.
        ``policy(observations)`` gets NumPy rows with one leading axis. It returns sampled actions,
        or ``(actions, bonus)``, where the bonus is added to their values. ``remaining`` is the
        share of the run that is left. If the call raises, nothing of it is kept.
        """
        arrays = Arrays(
            observations, actions, rewards, next_observations, terminated, truncated, valid
        )
        started = time.perf_counter()
        core = self._core
        may_wait = callable(policy) and core.options.group.size == 1  # Ranks must decide alike.
        if may_wait and (pending := with_step(self._reader, core.memory, arrays)):
            checks.fraction("remaining", remaining)
            core.memory = core.memory._replace(pending=pending)
            return untrained(time.perf_counter() - started)
        return self._learn(lambda carry: self._reader.arrays(arrays, carry)[0], policy, remaining)

    def fit(self, paths: Any, *, policy: Act, remaining: float = 1.0) -> FitReport:
        """Do as `update` with paths, which need ``actions``.

        A path that did not terminate leads to its ``final_observation``.
        """
        return self._learn(
            lambda carry: self._reader.paths(listed(paths), carry, with_actions=True),
            policy,
            remaining,
        )

    def values(self, observations: Any, actions: Any) -> Array:
        """The value of each action in its observation. They may have any leading axes, or none."""
        rows, flat, leading = self._rows(observations, actions)
        prediction = self._core.predict(np.hstack([rows, flat]), warn_of="an observation or action")
        return prediction.outputs.reshape(leading)

    def gradients(self, observations: Any, actions: Any) -> Array:
        """dQ/da for each row of `values`, in the shape of ``actions`` and in their units."""
        if "choices" in self._core.settings["action_space"]:
            raise ValueError("discrete actions have no gradients; compare their values instead")
        rows, flat, _ = self._rows(observations, actions)
        gradients = self._core.learner.gradients(self._core.state, rows, flat)
        if not (np.isfinite(rows).all() and np.isfinite(flat).all()):
            gradients[np.isnan(self.values(observations, actions)).ravel()] = np.nan
        return gradients.reshape(checks.numeric("actions", actions).shape)

    def sample(self, rows: int) -> Any:
        """Draw remembered observations to train a policy on. A quarter are recent ones."""
        memory, rng = self._core.memory, self._core.rng
        rows = checks.integer("rows", rows)
        if memory.buffer.ring.rows == 0:
            raise ValueError("the memory is empty; call update first")
        return self._unflattened(memory.replay.observations(memory.buffer, rows, rng), memory)

    def _add_pending(self) -> None:
        core = self._core
        new = read_pending(self._reader, core.memory.pending, core.memory.carry)
        screened = Screened(new, _action_columns(new.actions), propagates=False)
        state = screened.with_rewards_seen(core.state, ALONE)
        core.commit(state, _added(core.memory, new, screened)._replace(pending=None))
        screened.warn_of_outliers(core.name, state)

    def _learn(self, read: Callable[[Carry], NewSteps], policy: Act, remaining: float) -> FitReport:
        """Add a call's good steps to the replay buffer, and take the sweeps that they call for."""
        core = self._core
        if core.memory.pending:
            self._add_pending()
        fit, memory, no_actions = Fit(core), core.memory, core.template["actions"]

        def checked() -> tuple[NewSteps, Screened]:
            if not callable(policy):
                raise TypeError(f"policy must be a function of observations, got {policy!r}")
            checks.fraction("remaining", remaining)
            new = read(memory.carry)
            actions = checks.numeric("actions", new.actions) if len(new.steps) else no_actions
            return new, Screened(new, _action_columns(actions), propagates=False)

        new, screened = together(fit.group, checked)
        with fit.on(screened.steps, screened.bad):
            is_admitted = fit.admit(fit.state)
            state = screened.with_rewards_seen(fit.state, fit.group)
        if not is_admitted:
            return fit.finish(None, {}, memory._replace(carry=memory.carry.past(new.carry)))

        memory = _added(memory, new, screened)._replace(dtypes=self._dtypes(new, memory))
        figures: dict[str, float] = {}
        with core.rewinding_generator():
            if sizes := self._sweep_sizes(memory.buffer, fit.group):
                # The schedule is part of the state, so that a failure's record repeats the sweep.
                state = {**state, "remaining": np.array(float(remaining))}
                state, figures = self._sweeps(fit, state, memory, sizes, policy)
                memory = memory._replace(buffer=replace(memory.buffer, unseen=0))
            screened.warn_of_outliers(core.name, state)
            return fit.finish(state, figures, memory)

    def _sweep_sizes(self, buffer: ReplayBuffer, group: Group) -> list[int]:
        """Return this rank's rows in each sweep. Ranks take shares as their buffers are full."""
        unseen, counts, held = gather(group, [buffer.unseen, buffer.count, buffer.ring.rows]).T
        wanted = unseen.sum() * self._core.settings["replay_ratio"] * replay_warm_up(counts.sum())
        if wanted < _LEAST_ROWS and unseen.max() < buffer.capacity:
            return []
        minibatches = max(1, round(wanted / MINIBATCH_ROWS))
        sweeps = math.ceil(minibatches * MINIBATCH_ROWS / SWEEP_ROWS)
        sizes = MINIBATCH_ROWS * np.diff(np.arange(sweeps + 1) * minibatches // sweeps)
        return (sizes * held[group.rank] // held.sum()).tolist()

    def _sweeps(
        self, fit: Fit, state: State, memory: Memory, sizes: list[int], policy: Act
    ) -> tuple[State, dict[str, float]]:
        """Keep or roll back each sweep. The first has all the new steps, in place of drawn ones."""
        core = self._core
        figures: dict[str, float] = {}
        for number, size in enumerate(sizes):
            new = memory.buffer.unseen if number == 0 else 0
            steps = together(fit.group, partial(self._sweep, memory, size, new, policy))
            with fit.on(steps):
                before, state = state, fit.run(state, fit.good) or state
                if number == 0:
                    figures = core.learner.figures(before, state, fit.good, fit.context)
            if fit.has_to_raise:
                break
        return state, figures

    def _sweep(self, memory: Memory, size: int, new: int, policy: Act) -> Batch:
        """Return drawn segments and the ``new`` last steps, with the policy's answer."""
        steps = memory.replay.sweep(memory.buffer, max(size - new, 0), new, self._core.rng)
        if len(steps) == 0:
            return self._core.template
        columns = dict(steps.columns)
        numbers = columns.pop("number")
        answer = self._answer(policy, columns["next_observations"], memory)
        columns["next_actions"], columns["bonus"] = answer

        def locate(row: int) -> str:
            name = "action" if np.isfinite(columns["bonus"][row]) else "bonus"
            return f"the policy's {name} is not finite after step {numbers[row]} of the memory"

        return Batch(columns, rounding=rounding_of(columns["observations"].dtype), locate=locate)

    def _answer(self, policy: Act, observations: Array, memory: Memory) -> tuple[Array, Array]:
        """Return the policy's flat actions for flat observations, and its bonus."""
        answer, rows = policy(self._unflattened(observations, memory)), len(observations)
        actions, bonus = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, 0.0)
        bonus = checks.numeric("the policy's bonus", bonus)
        if bonus.shape not in ((), (rows,), (rows, 1)):
            raise ValueError(f"the policy's bonus must have shape ({rows},), got {bonus.shape}")
        actions = self._reader.read_actions("the policy's actions", actions, (rows,))
        return actions, np.full(rows, bonus.ravel(), np.float64)

    def _rows(self, observations: Any, actions: Any) -> tuple[Array, Array, tuple[int, ...]]:
        rows, leading = spaces.flatten_leading(self._reader.space, observations, "observations")
        flat = self._reader.read_actions("actions", actions, leading)
        return rows, flat.reshape(len(rows), flat.shape[-1]), leading

    def _dtypes(self, new: NewSteps, memory: Memory) -> tuple[Array, ...]:
        """Return a dtype for each part of an observation, to hold these and the earlier ones."""
        if len(new.steps) == 0:
            return memory.dtypes
        parts = list(spaces.leaves(self._reader.space, new.observations))
        pairs = zip(parts, memory.dtypes or parts, strict=True)
        return tuple(np.zeros(0, np.result_type(*pair)) for pair in pairs)

    def _unflattened(self, rows: Array, memory: Memory) -> Any:
        return spaces.unflatten(self._reader.space, rows, (each.dtype for each in memory.dtypes))


def answer_of(critic: QCritic, policy: Act, observations: Array) -> tuple[Array, Array]:
    return critic._answer(policy, observations, core_of(critic).memory)  # noqa: SLF001


def sweep_again(critic: QCritic, policy: Act, rate_multiplier: float) -> None:
    """Take one more sweep over the memory, with no new steps."""
    core = core_of(critic)
    fit = Fit(core)
    state = {**fit.state, "rate_multiplier": np.array(rate_multiplier)}
    with fit.on(critic._sweep(core.memory, SWEEP_ROWS, 0, policy)):  # noqa: SLF001
        moved = fit.run(state, fit.good)
    fit.finish(moved, None)


def latest_steps(critic: QCritic, count: int) -> Batch:
    """Return the last so many steps in its replay buffer."""
    buffer = core_of(critic).memory.buffer
    return buffer.steps(np.arange(max(buffer.oldest, buffer.count - count), buffer.count))


def _added(memory: Memory, new: NewSteps, screened: Screened) -> Memory:
    envs = screened.rows * new.envs // max(len(new.steps), 1)
    buffer = memory.buffer.added(screened.good, np.bincount(envs, minlength=new.envs))
    return memory._replace(buffer=buffer, carry=new.carry)


def _flat_actions(space: Actions, name: str, actions: Any, leading: Grid) -> Array:
    """Give each action one axis. Numbers stay in the environment's units."""
    rows = space.checked(actions, leading, name)
    return (space.kept(rows, name) if space.sizes else rows).reshape(*leading, space.width)


def _action_columns(actions: Array) -> dict[str, Array]:
    """The policy has not been asked yet, but a failure's record needs all of a sweep's columns."""
    unasked = {"next_actions": np.zeros_like(actions), "bonus": np.zeros(len(actions))}
    return {"actions": actions, **unasked}


def _described(env_spec: Any, action_space: Any) -> ActionSpace:
    space = action_space
    if space is None and any(hasattr(env_spec, f"{one}action_space") for one in ("", "single_")):
        space = action_space_of(env_spec)
    if space is None:
        raise ValueError("action_space is needed, since env_spec has none")
    is_described = isinstance(space, dict) and set(space) in ({"low", "high"}, {"choices", "start"})
    if is_described or is_a(space, "Discrete"):
        return describe_actions(space)
    if not is_a(space, "Box") or space.dtype.kind != "f":
        raise ValueError(
            f"action values need a Box of floats or a Discrete as the action space, got {space}; "
            "for other actions use PPO, or the Critic"
        )
    if not (np.abs([space.low, space.high], dtype=np.float64) < _NO_BOUND).all():
        raise ValueError(f"action values need finite bounds on every action, got {space}")
    return {"low": space.low.tolist(), "high": space.high.tolist()}
