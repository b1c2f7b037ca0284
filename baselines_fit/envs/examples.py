"""Whole episodes of a run, by which a later run can tell whether its task is still the same.

There are up to four: the first and the latest to terminate, and to be truncated. So they have
both falls and successes, and they show a task that changed while it was learned.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..checks import Array
from ..storage.state_dicts import prefixed, under
from . import spaces
from .base import Envs
from .collector import Actor, Collector, Draw, Row
from .env_list import MAX_REPLAYED_STEPS, EnvList
from .scoring import Episode, reward_of
from .seeding import seed_spaces
from .wrappers import action_space_of

_PREFIX = "example."
_Steps = deque[tuple[Array, float]]  # These are an episode's actions and rewards.


class ExampleCollector(Collector):
    """Keeps ``examples`` in its state. Their actions must be arrays."""

    def __init__(self, envs: Envs, policy: Actor, rng: Any) -> None:
        super().__init__(envs, policy, rng)
        self.examples: dict[str, Array] = {}
        # Only a list's episodes have seeds of their own.
        count = envs.count if isinstance(envs, EnvList) else 0
        self._steps: list[_Steps] = [deque(maxlen=MAX_REPLAYED_STEPS) for _ in range(count)]

    def step(self, draw: Draw, count: int, abort: Sequence[int] = ()) -> Row:
        row = super().step(draw, count, abort)
        if not self._steps:
            return row
        following, rewards, ended, _ = row.outcome
        for env in range(count):
            self._steps[env].append((row.actions[env], rewards[env]))
        for env, episode in ended.items():
            # An episode lacks its first steps if the run was resumed in it.
            if len(self._steps[env]) == episode.length and not episode.is_aborted:
                last = spaces.flatten(self.envs.space, following, "observations")[env]
                self._keep(episode, self._steps[env], last)
            self._steps[env].clear()
        return row

    def _keep(self, episode: Episode, steps: _Steps, last: Array) -> None:
        actions, rewards = map(np.array, zip(*steps, strict=True))
        example = {
            "seed": np.array(episode.seed),
            "actions": self._policy.actions.for_environment(actions),
            "rewards": rewards,
            "last_observation": last,
            "terminated": np.array(episode.terminated),
        }
        ending = "terminated" if episode.terminated else "truncated"
        which = "latest" if f"first_{ending}.seed" in self.examples else "first"
        self.examples |= prefixed(f"{which}_{ending}.", example)

    def state_dict(self) -> dict[str, Array]:
        return super().state_dict() | prefixed(_PREFIX, self.examples)

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        super().load_state_dict(state)
        self.examples = examples_in(state)


def examples_in(state: Mapping[str, Array]) -> dict[str, Array]:
    """Return those in the state of an `ExampleCollector`."""
    return under(_PREFIX, state)


def repeats(env: Any, examples: Mapping[str, Array]) -> bool:
    """Whether each episode has the same rewards and the same end here, to the bit."""
    names = sorted({name.partition(".")[0] for name in examples})
    return all(_repeats(env, under(f"{name}.", examples)) for name in names)


def _repeats(env: Any, example: Mapping[str, Array]) -> bool:
    if example["actions"].shape[1:] != action_space_of(env).shape:
        return False
    seed = int(example["seed"])
    seed_spaces(env, seed)
    env.reset(seed=seed)
    is_over = False
    for action, expected in zip(example["actions"], example["rewards"], strict=True):
        if is_over:
            return False
        observation, reward, terminated, truncated, _ = env.step(np.array(action))
        if reward_of(reward) != expected:
            return False
        is_over = terminated or truncated
    (last,) = spaces.flatten(spaces.describe(env), [observation], "observations")
    ends_alike = is_over and bool(terminated) == example["terminated"]
    return bool(ends_alike) and np.array_equal(last, example["last_observation"], equal_nan=True)
