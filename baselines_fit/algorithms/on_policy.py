"""The checks, models and iteration of the algorithms that learn from their latest advantages."""

import math
from typing import Any

import numpy as np

from ..baselines.outliers import is_outlier
from ..baselines.value import ValueBaseline
from ..checks import Array
from ..critics.critic import Critic
from ..critics.q_critic import QCritic
from ..critics.transitions import NewSteps
from ..data.advantages import add_advantages
from ..data.batch import Batch, rounding_of
from ..data.recorder import paths_of, to_grid
from ..data.returns import reached_by
from ..envs import spaces
from ..envs.actions import describe_actions, open_parts, units_of
from ..envs.base import Envs
from ..envs.collector import Rollout
from ..envs.nested import map_nested, named_leaves
from ..envs.scoring import Episode
from ..envs.wrappers import action_space_of
from ..fitting.model import core_of
from .base import Algorithm, Plan, require_same, scheduled
from .cloning import cloned
from .policy import Policy
from .surrogate import OnPolicySettings, first_std


class OnPolicy(Algorithm[OnPolicySettings]):
    least_vector_steps = 16  # Shorter runs of steps would leave the advantages to the critic.

    @classmethod
    def validated(cls, plan: Plan[OnPolicySettings], envs: Envs) -> Plan[OnPolicySettings]:
        """Settle ``init_std``. It is None where no std is set: for choices, or a trained policy."""
        if plan.run.start_from is not None and plan.run.demonstrations is not None:
            raise ValueError(
                f"{plan.run.algo} takes either start_from or demonstrations, since a clone would "
                "replace the trained policy"
            )
        space = action_space_of(envs.env)
        actions, init_std = describe_actions(space), plan.settings.init_std
        is_chosen = plan.is_chosen("init_std") and init_std != "auto"
        numbers = len(open_parts(actions))
        if not numbers and is_chosen and "init_std" in plan.given:
            raise ValueError(f"init_std needs actions in a Box, got {space}")
        if not numbers or (plan.run.start_from is not None and not is_chosen):
            return plan.with_settings(init_std=None)
        if open_parts(actions).any() and not is_chosen:
            raise ValueError(
                f"the actions {space} lack a bound, so their scale is unknown; give the space "
                "finite bounds, or set init_std (--init-std) to the size of a typical action"
            )
        return plan.with_settings(init_std=first_std(init_std, numbers))

    def make_baseline(self, env: Any, **arguments: Any) -> Any:
        """A user's function chooses the baseline's settings itself."""
        run, settings, make = self.plan.run, self.settings, self.plan.make_baseline
        if make is Critic:
            arguments |= {"discount": run.discount, "gae_lambda": settings.gae_lambda}
            arguments["hidden_sizes"] = settings.hidden_sizes
        baseline = self.built_baseline(make, env, **arguments)
        if isinstance(baseline, QCritic):
            raise ValueError(f"a QCritic gives no advantages for {run.algo}; use it with sac")
        if isinstance(baseline, Critic):
            baseline.advantage_settings(run.discount, None)  # This refuses another discount.
            if baseline.heads != 1:
                raise ValueError(f"train needs a critic with one head, got {baseline.heads}")
        return baseline

    def policy_arguments(self, env: Any) -> dict[str, Any]:
        """Where an action lacks a bound, ``init_std`` is its unit, and the std begins at 1."""
        actions, arguments = describe_actions(action_space_of(env)), super().policy_arguments(env)
        if arguments["init_std"] is not None and open_parts(actions).any():
            arguments |= {"action_units": units_of(actions, arguments["init_std"]), "init_std": 1.0}
        return arguments

    def warm_start(self, trained: Policy) -> None:
        """The policy keeps the std that it has learned, unless ``init_std`` is given."""
        super().warm_start(trained)
        core, std = core_of(self.policy), self.settings.init_std
        if not isinstance(std, float):
            return
        _, units = np.array(core.settings["action_units"])
        if len(units := units[open_parts(core.settings["action_space"])]):
            require_same("init_std", round(float(units[0]), 9), round(std, 9))
        else:
            params = core.state["params"].copy()
            params[-self.policy.actions.width :] = math.log(std)  # These are the log stds.
            core.commit({**core.state, "params": params})

    def learn_from(self, demonstrations: NewSteps) -> None:
        """Clone the demonstrations. The policy then goes on as a trained one does."""
        core = core_of(self.policy)
        state = cloned(core.learner, core.state, demonstrations, core.rng)
        core.commit(core.learner.warm_started(core.state, state))

    def iteration(self, number: int) -> list[Episode]:
        steps = self.collect(self.settings.steps)
        if isinstance(self.baseline, Critic):
            advantages, valid = self._advantages_from_critic(steps)
        else:
            advantages, valid = self._advantages_from_paths(steps)
        if not self.is_policy_held(number * self.settings.steps):
            remaining = 1 - number / self.plan.run.iterations
            given = {
                "remaining": np.array(scheduled(remaining, self.policy, self.settings.steps)),
                "has_no_outlier": self._has_no_outlier(steps, valid),
            }
            self.policy.update(self._batch(steps, advantages, valid), given)
        return steps.episodes

    def _advantages_from_critic(self, steps: Rollout) -> tuple[Array, Array]:
        """Fit the critic. Return the advantages, and where no non-finite number reached them."""
        advantages = self.baseline.update(
            steps.observations,
            steps.rewards,
            steps.next_observations,
            steps.terminated,
            steps.truncated,
            valid=steps.valid,
            # The critic remembers an action in any form, so a mask can go with it.
            actions=steps.actions if steps.masks is None else (steps.actions, steps.masks),
            log_prob=self._log_prob,
            gae_lambda=self.settings.gae_lambda,
        )
        spoiled = _non_finite(steps.observations) | ~np.isfinite(steps.rewards)
        spoiled |= _non_finite(steps.next_observations) & ~steps.terminated
        if self.plan.run.discount * self.settings.gae_lambda > 0:
            spoiled = reached_by(spoiled & steps.valid, steps.terminated | steps.truncated)
        return advantages, steps.valid & ~spoiled

    def _log_prob(self, observations: Any, actions: Any) -> Array:
        """Return each action's log-probability now. With masks, ``actions`` is a pair."""
        core = core_of(self.policy)
        actions, masks = actions if self.policy.takes_masks else (actions, None)
        rows = spaces.flatten(core.learner.space, observations, "observations")
        outputs, _ = core.predict(rows, with_std=True)
        return core.learner.distribution.log_prob(core.learner.masked(outputs, masks), actions)

    def _advantages_from_paths(self, steps: Rollout) -> tuple[Array, Array]:
        """Do the same with a baseline that is fitted to returns, which it helps to make."""
        paths = paths_of(steps)
        add_advantages(paths, self.baseline, self.plan.run.discount, self.settings.gae_lambda)
        self.baseline.fit(paths)
        return to_grid(paths, "advantages")

    def _has_no_outlier(self, steps: Rollout, valid: Array) -> Array:
        """Whether the baseline looks for outliers among the rewards, and has found none here."""
        if not isinstance(self.baseline, Critic | ValueBaseline):
            return np.array(False)
        outliers = is_outlier(core_of(self.baseline).state, steps.rewards[valid][:, None])
        return np.array(self.group.allreduce(np.count_nonzero(outliers)) == 0)

    def _batch(self, steps: Rollout, advantages: Array, valid: Array) -> Batch:
        """Lay the environments' steps end to end, without the rows in which none was taken."""
        envs, times = np.nonzero(steps.valid.T)

        def rows(array: Array) -> Array:
            if steps.valid.all():  # This makes no copy of the observations.
                return array.swapaxes(0, 1).reshape(len(envs), *array.shape[2:])
            return array[times, envs]

        def locate(row: int) -> str:
            return f"a non-finite number reached step {times[row]} of environment {envs[row]}"

        space = core_of(self.policy).learner.space
        observations = spaces.flatten(space, map_nested(rows, steps.observations), "observations")
        columns = {"actions": steps.actions, "advantages": advantages, "valid": valid}
        if steps.masks is not None:
            columns["masks"] = steps.masks
        columns = {"observations": observations, **map_nested(rows, columns)}
        return Batch(columns, rounding=rounding_of(observations.dtype), locate=locate)


def _non_finite(observations: Any) -> Any:
    """Say which steps have such a number, in observations that begin with (steps, envs)."""
    found: Any = False
    for part in named_leaves(observations, "").values():
        if part.dtype.kind == "f" and not (finite := np.isfinite(part)).all():
            found |= ~finite.all(axis=tuple(range(2, part.ndim)))
    return found
