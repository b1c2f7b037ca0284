"""The one collector of steps, which training and evaluation share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..checks import Array
from ..randomness import generator_state, restored_generator
from ..storage.migrations.states import migrated_state, versioned_state
from .actions import Actions
from .base import Envs, Outcome
from .env_list import EnvList
from .masks import checked_masks
from .nested import map_nested
from .scoring import Episode, Scorekeeper
from .seeding import seed_globals
from .vector import Vector
from .wrappers import is_vector

# This takes stacked observations, and any masks. It gives the actions as the policy keeps them,
# and the rows whose observation was not finite, where the action is arbitrary.
Draw = Callable[[Any, Array | None], tuple[Array, list[int]]]


class Actor(Protocol):
    """What a collector needs of a policy."""

    @property
    def actions(self) -> Actions: ...

    @property
    def takes_masks(self) -> bool: ...

    def sampler(self, rng: Any) -> Draw: ...


class Rollout(NamedTuple):
    """Arrays that begin with the axes (steps, envs). Observations may be nested."""

    observations: Any
    actions: Array  # They are as the policy keeps them.
    rewards: Array
    next_observations: Any
    terminated: Array
    truncated: Array
    valid: Array  # It is false where an environment took no step, or only reset.
    masks: Array | None
    first_steps: Array  # For each environment, this is its first row's number in its episode.
    episodes: list[Episode]  # These have ended, and have a finite return.


class Row(NamedTuple):
    """One step of all the environments, and the whole episodes that are known after it."""

    observations: Any
    masks: Array | None
    actions: Array
    outcome: Outcome
    episodes: dict[int, Episode]


def adapted(envs: list[Any], seeds: Callable[[], int | None], summed: Sequence[str] = ()) -> Envs:
    """Reset a list of environments, or the one vector that it holds."""
    return Vector(envs[0], seeds, summed) if is_vector(envs[0]) else EnvList(envs, seeds, summed)


class Collector:
    """Steps environments behind one call of a policy. Episodes go on from one batch to the next.

    ``rng`` draws the actions, and is saved with the environments. None takes the most likely ones.
    """

    def __init__(self, envs: Envs, policy: Actor, rng: Any) -> None:
        self.envs = envs
        self._policy = policy
        self._rng = rng
        self._begin_scoring()

    def _begin_scoring(self) -> None:
        self._scorekeeper = Scorekeeper(self.envs.recorded_members())
        # These episodes have had an observation that is not finite.
        self._spoiled: set[int] = set()

    def masks(self) -> Array | None:
        """Return the masks of the next actions, if the policy takes them."""
        envs, space = self.envs, self._policy.actions
        if not self._policy.takes_masks:
            return None
        given = envs.given_masks()
        for env in envs.resetting:  # Their actions are ignored.
            given[env] = np.ones(sum(space.sizes), bool)
        return checked_masks(space, given, envs.place)

    def step(self, draw: Draw, count: int, abort: Sequence[int] = ()) -> Row:
        """Take a step in the first ``count`` environments, and ``abort`` these episodes."""
        envs = self.envs
        observations, masks = envs.observations, self.masks()
        actions, non_finite = draw(observations, masks)
        if non_finite:
            non_finite = [env for env in non_finite if env < count and env not in envs.resetting]
            self._spoiled.update(non_finite)
            abort = [*abort, *non_finite]
        outcome = envs.step(self._policy.actions, actions, count, abort)
        ended = outcome.ended
        for env in self._spoiled & ended.keys() if self._spoiled else ():
            ended[env] = ended[env]._replace(total=math.nan)
            self._spoiled.remove(env)
        episodes = self._scorekeeper.whole(ended, envs.resetting)
        return Row(observations, masks, actions, outcome, episodes)

    def collect(self, steps: int, noise: Any = None) -> Rollout:
        """Take so many steps. ``noise`` stands in for the generator that draws the actions.

        Where a list's environments do not divide the steps, the first ones take one more each.
        In a vector a step that only resets counts, unless all do.
        """
        envs = self.envs
        draw = self._policy.sampler(noise or self._rng)
        gathered = _Gathered(envs.lengths)
        seed_globals(envs.seed_material())
        while steps > 0:
            row = self.step(draw, min(steps, envs.count))
            gathered.add(row)
            steps -= envs.count if len(row.outcome.idle) < envs.count else 0
        rollout = gathered.rollout()
        envs.remember(rollout.actions, rollout.valid)
        return rollout

    def state_dict(self) -> dict[str, Array]:
        own = self.envs.state_dict(self._policy.actions)
        return versioned_state("Sampler", {"generator": generator_state(self._rng), **own})

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        state = migrated_state("Sampler", state)
        # The generator itself stays, since the environments' seeds come from it too.
        self._rng.bit_generator.state = restored_generator(state["generator"]).bit_generator.state
        self.envs.load_state_dict(self._policy.actions, state)
        self._begin_scoring()


class _Gathered:
    """The rows of a rollout, by column. A container for each row would cost a tenth of the time,
    in Python's garbage collector.
    """

    def __init__(self, first_steps: Array) -> None:
        self._first_steps = first_steps
        self._observations: list[Any] = []
        self._masks: list[Any] = []
        self._actions: list[Array] = []
        self._rewards: list[Sequence[float]] = []
        self._following: list[Any] = []
        self._ended: dict[int, dict[int, Episode]] = {}  # These two are keyed by the row.
        self._idle: dict[int, Sequence[int]] = {}
        self._episodes: list[Episode] = []

    def add(self, row: Row) -> None:
        following, rewards, ended, idle = row.outcome
        if ended:
            self._ended[len(self._rewards)] = ended
        if idle:
            self._idle[len(self._rewards)] = idle
        if row.episodes:
            self._episodes += [each for each in row.episodes.values() if math.isfinite(each.total)]
        self._observations.append(row.observations)
        self._masks.append(row.masks)
        self._actions.append(row.actions)
        self._rewards.append(rewards)
        self._following.append(following)

    def rollout(self) -> Rollout:
        rewards = np.array(self._rewards, np.float64)
        terminated, truncated, is_idle = np.zeros((3, *rewards.shape), bool)
        for time, ended in self._ended.items():
            for env, episode in ended.items():
                (terminated if episode.terminated else truncated)[time, env] = True
        for time, idle in self._idle.items():
            is_idle[time, idle] = True
        return Rollout(
            observations=map_nested(_by_env, *self._observations),
            actions=_by_env(*self._actions),
            rewards=rewards,
            next_observations=map_nested(_by_env, *self._following),
            terminated=terminated,
            truncated=truncated,
            valid=~is_idle,
            masks=None if self._masks[0] is None else _by_env(*self._masks),
            first_steps=self._first_steps,
            episodes=self._episodes,
        )


def _by_env(*rows: Array) -> Array:
    """Stack rows so that each environment's steps adjoin in memory, as the critics read them."""
    first = rows[0]
    joined = np.concatenate(rows, axis=1) if first.ndim > 1 else np.column_stack(rows)
    return joined.reshape(len(first), len(rows), *first.shape[1:]).swapaxes(0, 1)
