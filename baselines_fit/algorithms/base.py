"""What `train` asks of an algorithm, and what it gives one."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from ..critics.transitions import NewSteps
from ..envs.base import Envs
from ..envs.collector import Collector, Rollout
from ..envs.making import Source
from ..envs.scoring import Episode
from ..envs.wrappers import action_space_of
from ..fitting.model import Model, core_of
from ..fitting.options import planning
from ..parallel.group import ALONE, Group
from .learner import PolicyLearner
from .policy import Policy, take_actions_of
from .settings import AlgorithmSettings, RunSettings

_HELD_STEPS = 4000
_MOST_HELD_SHARE = 1 / 3
_RISING_STEPS = 100_000

Settings = TypeVar("Settings", bound=AlgorithmSettings)


@dataclass(frozen=True)
class Plan(Generic[Settings]):
    """All that a run is made from."""

    run: RunSettings
    settings: Settings
    source: Source
    make_baseline: Callable[..., Any]
    given: frozenset[str]  # The caller gave these settings.
    saved: frozenset[str]  # These come from the run that is resumed.
    trained: Policy | None = None  # This is the policy of ``start_from``, until it has been taken.
    # These are paths or their file, until `validated` puts their checked steps in their place.
    demonstrations: Any = None
    inherited_steps: int = 0  # The baseline's memory will begin with up to so many.

    def is_chosen(self, name: str) -> bool:
        """Whether a setting is more than a default, which the environment may overrule."""
        return name in self.given or name in self.saved

    def with_run(self, **changes: Any) -> Self:
        return replace(self, run=replace(self.run, **changes))

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changes))

    @property
    def total_steps(self) -> int:
        return self.settings.steps * self.run.iterations

    def seed_of(self, part: str) -> int:
        """The models' seeds are the same on all ranks, which sample before they fit together."""
        seeds = np.random.SeedSequence(self.run.seed).generate_state(4).tolist()
        return seeds[("policy", "baseline", "collector", "evaluation").index(part)]


class Algorithm(ABC, Generic[Settings]):
    """An algorithm's checks, its models and its iteration, on one rank.

    `train` first builds one on trial, without a group or a logger, so that a mistake is found
    before any file is written.
    """

    learner: ClassVar[type[PolicyLearner]]
    collects_with: ClassVar[type[Collector]] = Collector
    least_vector_steps: ClassVar[int] = 1  # By default each member of a vector takes so many.
    replays_demonstrations: ClassVar[bool] = False  # If so, a run keeps a copy to resume with.

    def __init__(self, plan: Plan[Settings], envs: Envs, rng: Any, **process: Any) -> None:
        """``rng`` draws the actions. ``process`` has the models' ``group`` and ``logger``."""
        self.plan = plan
        self.settings = plan.settings
        self.group: Group = process.get("group", ALONE)
        self.seconds: dict[str, float] = {}  # These are logged and cleared after each iteration.
        with planning(plan.inherited_steps + plan.total_steps):
            self.baseline = self.make_baseline(envs.env, seed=plan.seed_of("baseline"), **process)
        self.policy = Policy(
            envs.env,
            action_space_of(envs.env),
            plan.run.algo,
            masks=plan.run.masks,
            wrappers=plan.run.wrappers,
            privileged=plan.run.privileged,
            seed=plan.seed_of("policy"),
            **self.policy_arguments(envs.env),
            **process,
        )
        self.collector = self.collects_with(envs, self.policy, rng)

    @classmethod
    def validated(cls, plan: Plan[Settings], envs: Envs) -> Plan[Settings]:
        """Raise if the algorithm cannot learn in this environment. Return the plan to record."""
        return plan

    @abstractmethod
    def make_baseline(self, env: Any, **arguments: Any) -> Any:
        """Build the run's baseline through `built_baseline`, and check it."""

    @abstractmethod
    def iteration(self, number: int) -> list[Episode]:
        """Take the settings' ``steps`` and learn from them. Return the episodes that ended."""

    @abstractmethod
    def learn_from(self, demonstrations: NewSteps) -> None:
        """Take all the demonstrations. Any checkpoint is restored afterwards."""

    def policy_arguments(self, env: Any) -> dict[str, Any]:
        """Return the settings of the policy's learner, and any other arguments of the `Policy`."""
        return dict(vars(self.settings))

    def checkpointed(self) -> dict[str, Any]:
        """Return the objects that a checkpoint holds beside the policy, by their names there."""
        return {"baseline": self.baseline, "sampler": self.collector}

    def warm_start(self, trained: Policy) -> None:
        """Give the new policy the weights and the statistics of a trained one."""
        old, new = core_of(trained), core_of(self.policy)
        if type(old.learner.distribution) is not type(new.learner.distribution):
            raise ValueError(
                f"start_from has a policy of {old.settings['algo']}, and {new.settings['algo']} "
                "needs another kind of network; leave algo out"
            )
        require_same("hidden_sizes", old.settings["hidden_sizes"], new.settings["hidden_sizes"])
        require_same("privileged", *(sorted(each.settings["privileged"]) for each in (old, new)))
        take_actions_of(self.policy, old.settings)
        new.learner = new.learner.matching(old.state)
        new.commit(new.learner.warm_started(new.new_state(), old.state))

    def built_baseline(self, make: Callable[..., Any], env: Any, **arguments: Any) -> Any:
        """Call a baseline's constructor. The run's ``baseline_args`` overrule the arguments."""
        given = self.plan.run.baseline_args
        try:
            return make(env, **{**arguments, **given})
        except (TypeError, ValueError) as error:
            if not given:
                raise
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"with baseline_args = {given}: {error}") from error

    def collect(self, steps: int, noise: Any = None) -> Rollout:
        """Take this rank's share of so many steps."""
        started = time.perf_counter()
        batch = self.collector.collect(len(range(self.group.rank, steps, self.group.size)), noise)
        self.add_seconds("SampleTime", time.perf_counter() - started)
        return batch

    def add_seconds(self, key: str, seconds: float) -> None:
        self.seconds[key] = self.seconds.get(key, 0.0) + seconds

    def is_policy_held(self, steps_done: int) -> bool:
        """Whether a trained policy still waits for its critic, whose first values may wreck it.

        It waits for at least an iteration, so that the first row of the log is wholly its own.
        """
        run, total, steps = self.plan.run, self.plan.total_steps, self.settings.steps
        wanted = max(steps, min(_HELD_STEPS, int(_MOST_HELD_SHARE * total)))
        held = min(wanted, total - steps)
        is_cloned = run.demonstrations is not None and not self.replays_demonstrations
        return (is_cloned or run.start_from is not None) and steps_done < held


def scheduled(remaining: float, model: Model, steps: int) -> float:
    """Return the share of a run that a model's rates follow, so many steps after its last update.

    When a run is extended, more of it remains at once. A leap in the rates could lose its policy.
    """
    return min(remaining, float(core_of(model).state["remaining"]) + steps / _RISING_STEPS)


def require_same(what: str, trained: Any, own: Any) -> None:
    if not np.array_equal(trained, own):
        raise ValueError(
            f"start_from has {what} = {trained}, and this run's would have {own}; "
            "they must be the same"
        )
