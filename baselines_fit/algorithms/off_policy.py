"""What the algorithms share whose actor follows the gradients of a `QCritic`.

An iteration is short rounds, which each take some steps, update the critic, and then the actor.
"""

import json
import math
from typing import Any

import numpy as np

from ..checks import Array
from ..critics import BASELINES
from ..critics.critic import Critic
from ..critics.q_critic import QCritic, latest_steps, replay_warm_up
from ..critics.sources import replay_demonstrations, replay_in_hindsight, set_demonstrated_share
from ..critics.transitions import NewSteps
from ..data.batch import Batch
from ..envs import spaces
from ..envs.actions import describe_actions, is_box_of_floats, open_parts
from ..envs.base import Envs
from ..envs.collector import Rollout
from ..envs.examples import ExampleCollector
from ..envs.goals import Goals, has_goals
from ..envs.scoring import Episode
from ..envs.wrappers import action_space_of
from ..errors import warn
from ..fitting.model import core_of
from ..fitting.report import FitReport
from ..networks.towers import is_image
from .actor import MINIBATCH_ROWS, OffPolicySettings
from .anchor import Anchor
from .base import Algorithm, Plan, require_same, scheduled
from .policy import Policy

ROUND_STEPS = 128  # Early rounds are shorter, as their steps are replayed more.
FIRST_ROUND_STEPS = 512


class OffPolicy(Algorithm[OffPolicySettings]):
    collects_with = ExampleCollector
    replays_demonstrations = True

    collector: ExampleCollector

    def __init__(self, plan: Plan[OffPolicySettings], envs: Envs, rng: Any, **process: Any) -> None:
        super().__init__(plan, envs, rng, **process)
        self._anchor: Anchor | None = None
        self._goals = Goals(envs) if self.settings.hindsight else None
        if self._goals is not None:
            replay_in_hindsight(self.critic, self._goals)

    @property
    def critic(self) -> QCritic:
        """This is the run's baseline."""
        return self.baseline

    @classmethod
    def validated(cls, plan: Plan[OffPolicySettings], envs: Envs) -> Plan[OffPolicySettings]:
        space = action_space_of(envs.env)
        actions = describe_actions(space)
        images = list(filter(is_image, spaces.box_shapes(envs.space)))
        if not is_box_of_floats(actions):
            problem = f"needs actions in a Box of floats, got {space}"
        elif open_parts(actions).any():
            problem = f"needs finite bounds on every action, got {space}"
        elif images and not plan.saved:
            problem = f"cannot learn from images, got observations of shape {tuple(images[0])}"
        elif plan.run.baseline in BASELINES.keys() - {"critic"}:
            problem = f"has its own critic, and cannot use the baseline {plan.run.baseline!r}"
        else:
            return plan.with_settings(hindsight=_relabels(plan, envs))
        raise ValueError(f'{cls.__name__} {problem}; use PPO (algo="ppo", or --algo ppo)')

    def make_baseline(self, env: Any, **arguments: Any) -> QCritic:
        """A user's function chooses the critic's settings itself, but these must be the run's."""
        settings, make = self.settings, self.plan.make_baseline
        shared: dict[str, Any] = {"discount": self.plan.run.discount, "memory": settings.memory}
        shared["replay_ratio"] = settings.replay_ratio
        if "trace_lambda" in self.plan.given:
            shared["trace_lambda"] = settings.trace_lambda
        if make in (Critic, QCritic):
            arguments |= {
                "hidden_sizes": settings.hidden_sizes,
                "trace_lambda": settings.trace_lambda,
                "action_space": action_space_of(env),
            }
            arguments |= {"learning_rate": settings.learning_rate, **shared}
            make, env = QCritic, spaces.describe(env)
        critic = self.built_baseline(make, env, **arguments)

        if not isinstance(critic, QCritic):
            kind = type(critic).__name__
            raise ValueError(f"{type(self).__name__}'s baseline must be a QCritic, got a {kind}")
        for name, value in shared.items():
            if (own := core_of(critic).settings[name]) != value:
                raise ValueError(f"{name} is {value}, but the QCritic's is {own}")
        return critic

    def policy_arguments(self, env: Any) -> dict[str, Any]:
        critic_sizes = core_of(self.critic).learner.hidden_sizes
        return super().policy_arguments(env) | {"critic_sizes": critic_sizes}

    def warm_start(self, trained: Policy) -> None:
        """The critic starts from the copy that the trained actor holds."""
        super().warm_start(trained)
        actor, critic = core_of(trained), core_of(self.critic)
        observed = (json.dumps(each.settings["env_spec"]) for each in (actor, critic))
        require_same("a critic with the observations", *observed)
        sizes = actor.settings["critic_sizes"], critic.learner.hidden_sizes
        require_same("a critic with hidden_sizes", *sizes)
        values = actor.learner.critic_entries(actor.state)
        critic.commit(critic.learner.warm_started(critic.state, values))

    def learn_from(self, demonstrations: NewSteps) -> None:
        replay_demonstrations(self.critic, demonstrations)
        self._anchor = Anchor(demonstrations, self.policy.actions, self.collector.envs.count)

    def checkpointed(self) -> dict[str, Any]:
        own = {"anchor": self._anchor, "goals": self._goals}
        return super().checkpointed() | {name: item for name, item in own.items() if item}

    def iteration(self, number: int) -> list[Episode]:
        episodes = []
        done = number * self.settings.steps
        for size in _rounds(done, self.settings.steps, least=self.settings.envs * self.group.size):
            steps = self.collect(size, self.noise_generator())
            episodes += steps.episodes
            if self._goals is not None:
                self._goals.check(steps, self.group)
            if self._anchor is not None:
                self._anchor.judge(steps, self.group)
                set_demonstrated_share(self.critic, self._anchor.replayed_share)
            remaining = scheduled(1 - done / self.plan.total_steps, self.critic, size)
            report = self.update_critic(steps, remaining)
            if report.batches and not self.is_policy_held(done):
                self.update_actor(math.ceil(report.rows / MINIBATCH_ROWS))
            done += size
        return episodes

    def noise_generator(self) -> Any:
        """Return what stands in for the generator that draws the actions, if anything does."""
        return None

    def update_critic(self, steps: Rollout, remaining: float) -> FitReport:
        actions = self.policy.actions.for_environment(steps.actions.reshape(steps.valid.size, -1))
        report = self.critic.update(
            steps.observations,
            actions.reshape(steps.valid.shape + actions.shape[1:]),
            steps.rewards,
            steps.next_observations,
            steps.terminated,
            steps.truncated,
            policy=self._next_actions,
            valid=steps.valid,
            remaining=remaining,
        )
        self.add_seconds(f"{core_of(self.critic).options.name}_FitTime", report.seconds)
        return report

    def update_actor(self, adam_steps: int, **given: Array) -> None:
        """Take a round's steps on replayed observations, along the critic as it is now.

        The critic's networks and anything ``given`` join the actor's state first.
        """
        actor = core_of(self.policy)
        batch = actor.template
        if len(latest_steps(self.critic, 1)):  # All of this rank's steps may have been dropped.
            rows = math.ceil(adam_steps * MINIBATCH_ROWS / self.group.size)
            drawn = spaces.flatten(self.collector.envs.space, self.critic.sample(rows), "sample")
            batch = Batch({"observations": drawn})
        copied = actor.learner.copied_from(core_of(self.critic).state)
        if self._anchor is not None:
            batch = self._anchor.added_to(batch, float(copied["remaining"]), actor.rng)
        self.add_seconds("policy_FitTime", self.policy.update(batch, copied | given).seconds)

    def _next_actions(self, observations: Any) -> tuple[Array, Any]:
        """This is the critic's ``policy``."""
        actor = core_of(self.policy)
        learner, state = actor.learner, actor.state
        rows = spaces.flatten(learner.space, observations, "observations")
        inputs = learner.standardized(state, rows)
        outputs = learner.engine.outputs(state["params"], inputs, 1)
        actions, bonus = learner.next_actions(state, outputs, actor.rng)
        return self.policy.actions.for_environment(actions), learner.value_std(state) * bonus


def _relabels(plan: Plan[OffPolicySettings], envs: Envs) -> bool:
    """By default, do without hindsight where it cannot be had."""
    if not plan.settings.hindsight:
        return False
    problem = "observations with an achieved_goal and a desired_goal, and a method compute_reward"
    if has_goals(envs):
        try:
            Goals(envs)
            return True
        except (LookupError, TypeError, AttributeError, NotImplementedError) as error:
            problem = f"a compute_reward that works with an empty info, and it raised {error!r}"
        if not plan.is_chosen("hindsight"):
            warn(f"goals are not relabelled: that needs {problem}")
    if plan.is_chosen("hindsight"):
        raise ValueError(f"hindsight needs {problem}")
    return False


def _rounds(done: int, steps: int, least: int) -> list[int]:
    """Split an iteration's steps, such that every environment takes a step in each round."""
    first = min(math.ceil(FIRST_ROUND_STEPS / least) * least, steps) if done == 0 else 0
    if steps - first < least:
        return [steps]
    rest = steps - first
    count = min(math.ceil(rest * replay_warm_up(done) / ROUND_STEPS), rest // least)
    edges = np.arange(count + 1) * (rest // least) // count * least
    edges[-1] = rest
    return [first] * (first > 0) + np.diff(edges).tolist()
