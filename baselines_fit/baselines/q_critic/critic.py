"""The action-value critic's public face: its arguments, and its way through a fit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ... import checks
from ...batch import Batch, rounding_of
from ...checks import Array
from ...fitting.core import Core
from ...fitting.fit import Fit
from ...fitting.model import Model
from ...fitting.options import arguments_of, checked_options
from ...fitting.planning import planned_steps
from ...fitting.report import FitReport
from ...optimizers.context import State
from ...parallel.group import Group, gather, together
from ...paths import spaces
from ...paths.autoreset import checked_mode, declared_mode
from ...paths.path import listed
from ...storage.files import PathLike
from ..critic.carry import no_carry
from ..critic.transitions import screened, warn_of_outliers, with_steps_seen
from .figures import figures_of
from .form import Act, Form, describe_box
from .intake import Intake, from_arrays, from_paths
from .learner import MINIBATCH_ROWS, QLearner
from .memory import SEGMENT_STEPS, ReplayMemory, no_rows, require_room
from .twins import Twins

SWEEP_ROWS = 2048
_LEAST_ROWS = 1024  # Steps gather until they call for this many rows.
_EARLY_STEPS = 20_000
_MOST_HASTE = 4.0


def haste(steps_so_far: float) -> float:
    """Return the factor by which a run's first steps are replayed more than later ones."""
    return min(max(_EARLY_STEPS / max(steps_so_far, 1), 1.0), _MOST_HASTE)


class QCritic(Model):
    """An action-value function, which remembers its steps and tells a policy which way to move.

    Call `update` with each batch of new steps, or `fit` with paths. Then train the policy along
    the `gradients` at its own actions, in observations from `sample`.

    Args:
        env_spec: An environment, an observation space, a width or a shape. Images are refused.
        action_space: A ``Box`` with finite bounds. By default it is that of ``env_spec``.
        discount: The values' γ.
        trace_lambda: The λ of the targets. At 0 they look one step ahead.
        hidden_sizes: The widths of the hidden layers in each of its two networks.
        memory: The most steps that it remembers, over the whole group.
        learning_rate: Adam's greatest rate. It falls with ``remaining``, and after 100,000 steps.
        replay_ratio: The rows that it fits for each new step. Early steps get up to 4 times that.
        autoreset_mode: As for a `PathRecorder`, and by default the one that ``env_spec`` declares.

    The other arguments are those of every baseline.
    """

    __slots__ = ("_form",)

    _core: Core[QLearner]

    def __init__(
        self,
        env_spec: Any,
        action_space: Any = None,
        *,
        discount: float = 0.99,
        trace_lambda: float = 0.6,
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
        arguments["action_space"] = box = describe_box(env_spec, action_space)
        arguments["autoreset_mode"] = checked_mode(autoreset_mode) or declared_mode(env_spec)
        arguments["replay_ratio"] = checks.number("replay_ratio", replay_ratio, 1, closed="[")
        self._form = Form(space, np.shape(box["low"]))
        low, high = np.ravel(box["low"]), np.ravel(box["high"])
        observed = spaces.width_of(space)
        hidden = checks.integers("hidden_sizes", arguments["hidden_sizes"])
        learner = QLearner(
            Twins(observed + len(low), hidden),
            spaces.one_hot_columns(space),
            action_centre=(low + high) / 2,
            action_unit=np.where(high > low, (high - low) / 2, 1.0),
            discount=checks.fraction("discount", discount),
            trace_lambda=checks.fraction("trace_lambda", trace_lambda),
            learning_rate=checks.number("learning_rate", learning_rate),
        )
        columns = no_rows(observed, len(low))
        require_room(int(min(checks.integer("memory", memory), planned_steps())), columns)
        options = checked_options(arguments)
        empty = ReplayMemory(columns, -(-memory // options.group.size), no_carry(observed))
        template = self._sweep(empty, np.zeros(0, np.int64), 0, policy=id)
        super().__init__(learner, template, options, arguments)
        self._core.memory = empty

    @property
    def discount(self) -> float:
        """The values' γ."""
        return self._core.learner.discount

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
        share of the run that is left. If the call raises, the critic is as it was.
        """
        arrays = dict(locals())
        mode = self._core.settings["autoreset_mode"]
        return self._learn(partial(from_arrays, arrays, self._form, mode), policy, remaining)

    def fit(self, paths: Any, *, policy: Act, remaining: float = 1.0) -> FitReport:
        """Do as `update` with paths, which need ``actions``.

        A path that did not terminate leads to its ``final_observation``.
        """
        return self._learn(
            lambda memory: from_paths(listed(paths), self._form, memory), policy, remaining
        )

    def values(self, observations: Any, actions: Any) -> Array:
        """The value of each action in its observation. They may have any leading axes, or none."""
        rows, flat, leading = self._rows(observations, actions)
        prediction = self._core.predict(np.hstack([rows, flat]), warn_of="an observation or action")
        return prediction.outputs.reshape(leading)

    def gradients(self, observations: Any, actions: Any) -> Array:
        """dQ/da for each row of `values`, in the shape of ``actions`` and in their units."""
        rows, flat, _ = self._rows(observations, actions)
        gradients = self._core.learner.gradients(self._core.state, rows, flat)
        if not (np.isfinite(rows).all() and np.isfinite(flat).all()):
            gradients[np.isnan(self.values(observations, actions)).ravel()] = np.nan
        return gradients.reshape(checks.numeric("actions", actions).shape)

    def sample(self, rows: int) -> Any:
        """Draw remembered observations to train a policy on. A quarter are recent ones."""
        memory = self._core.memory
        rows = checks.integer("rows", rows)
        if memory.ring.rows == 0:
            raise ValueError("the memory is empty; call update first")
        drawn = memory.steps(self._core.rng.permutation(memory.draw(rows, self._core.rng)))
        return self._form.observations(drawn["observations"], memory.notes)

    def _rows(self, observations: Any, actions: Any) -> tuple[Array, Array, tuple[int, ...]]:
        rows, leading = spaces.flatten_leading(self._form.space, observations, "observations")
        return rows, self._form.flat_actions("actions", actions, leading), leading

    def _learn(
        self, read: Callable[[ReplayMemory], Intake], policy: Act, remaining: float
    ) -> FitReport:
        core = self._core
        fit = Fit(core)

        def checked_intake() -> Intake:
            if not callable(policy):
                raise TypeError(f"policy must be a function of observations, got {policy!r}")
            checks.fraction("remaining", remaining)
            return read(core.memory)

        given, envs, notes = together(fit.group, checked_intake)
        bad, good = screened(given, propagates=False)
        with fit.on(given.steps, bad):
            is_admitted = fit.admit(fit.state)
            state = with_steps_seen(fit.state, given, good, fit.group)
        if not is_admitted:
            carry = core.memory.carry.past(given.carry)
            return fit.finish(None, {}, replace(core.memory, carry=carry))
        per_env = np.bincount(good * envs // max(len(given.steps), 1), minlength=envs)
        memory = core.memory.added(given.steps.select(good), per_env)
        memory = replace(memory, carry=given.carry, notes=notes)

        figures: dict[str, float] = {}
        with core.rewinding_generator():
            if sizes := self._sweep_sizes(memory, fit.group):
                # The schedule is part of the state, so that a failure's record repeats the sweep.
                state = {**state, "remaining": np.array(float(remaining))}
                state, figures = self._sweeps(fit, state, memory, sizes, policy)
                memory = replace(memory, unseen=0)
            warn_of_outliers(core.name, state, given, good)
            return fit.finish(state, figures, memory)

    def _sweep_sizes(self, memory: ReplayMemory, group: Group) -> list[int]:
        """Return this rank's rows in each sweep. Ranks take shares as their memories are full."""
        unseen, counts, held = gather(group, [memory.unseen, memory.count, memory.ring.rows]).T
        wanted = unseen.sum() * self._core.settings["replay_ratio"] * haste(counts.sum())
        if wanted < _LEAST_ROWS and unseen.max() < memory.capacity:
            return []
        minibatches = max(1, round(wanted / MINIBATCH_ROWS))
        sweeps = math.ceil(minibatches * MINIBATCH_ROWS / SWEEP_ROWS)
        sizes = MINIBATCH_ROWS * np.diff(np.arange(sweeps + 1) * minibatches // sweeps)
        return (sizes * held[group.rank] // held.sum()).tolist()

    def _sweeps(
        self, fit: Fit, state: State, memory: ReplayMemory, sizes: list[int], policy: Act
    ) -> tuple[State, dict[str, float]]:
        """Keep or roll back each sweep. The first has all the new steps, in place of drawn ones."""
        core = self._core
        figures: dict[str, float] = {}
        for number, size in enumerate(sizes):
            new = memory.unseen if number == 0 else 0
            drawn = memory.segments(max(size - new, 0), core.rng)
            steps = together(fit.group, partial(self._sweep, memory, drawn, new, policy))
            with fit.on(steps):
                before, state = state, fit.run(state, fit.good) or state
                if number == 0:
                    figures = figures_of(core.learner, before, state, fit.good, fit.context)
            if fit.has_to_raise:
                break
        return state, figures

    def _sweep(self, memory: ReplayMemory, drawn: Array, new: int, policy: Act) -> Batch:
        """Return the ``drawn`` segments and the ``new`` last steps, with the policy's answer."""
        numbers = np.append(drawn, np.arange(memory.count - new, memory.count))
        steps = memory.steps(numbers)
        columns = {name: steps[name] for name in steps.columns if name != "back"}
        columns["ends"][: len(drawn)][::-SEGMENT_STEPS] = True
        columns["new"] = np.arange(len(numbers)) >= len(drawn)
        answer = self._form.ask(policy, columns["next_observations"], memory.notes)
        columns["next_actions"], columns["bonus"] = answer

        def locate(row: int) -> str:
            name = "action" if np.isfinite(columns["bonus"][row]) else "bonus"
            return f"the policy's {name} is not finite after step {numbers[row]} of the memory"

        return Batch(columns, rounding=rounding_of(columns["observations"].dtype), locate=locate)
