"""Our own list of environments, stepped in a plain loop. It can be resumed to the bit.

It is no Gymnasium vector, because every episode needs a seed of its own. The seed and the actions
so far are then an environment's state, whatever that is made of, and loading replays them.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..checks import Array
from ..errors import warn
from ..storage.state_dicts import prefixed, under
from . import spaces
from .actions import Actions
from .base import Envs, Outcome
from .masks import mask_in
from .nested import map_nested
from .scoring import Episode, copied_info, reward_of, with_sums
from .seeding import seed_spaces
from .wrappers import Members

MAX_REPLAYED_STEPS = 100_000


class _Running:
    """An environment in its current episode."""

    __slots__ = ("actions", "env", "info", "length", "observation", "seed", "sums", "total")

    def __init__(self, env: Any, seed: int | None) -> None:
        self.env = env
        self.seed = seed
        self.total = 0.0
        self.length = 0
        self.sums: dict[str, float] = {}
        self.actions: list[Array] = []  # It has an array for each batch.
        if seed is not None:
            seed_spaces(env, seed)
        self.observation, self.info = env.reset(seed=seed)

    def step(self, command: Any, keys: Sequence[str]) -> tuple[float, bool, bool]:
        self.observation, reward, terminated, truncated, self.info = self.env.step(command)
        reward = reward_of(reward)
        self.total += reward
        self.length += 1
        if keys:
            self.sums = with_sums(self.sums, self.info, keys)
        return reward, terminated, truncated

    def episode(self, terminated: bool, truncated: bool) -> Episode:
        info, is_aborted = copied_info(self.info), not (terminated or truncated)
        return Episode(
            self.total, self.length, bool(terminated), info, is_aborted, self.sums, self.seed
        )

    def fingerprint(self) -> Array:
        """Give numbers that show whether a replay has reached the same state."""
        parts: list[Any] = [self.total, self.length]
        observed = spaces.as_arrays(spaces.describe(self.env), [self.observation], "observations")
        map_nested(parts.append, observed)
        return np.concatenate(parts, axis=None, dtype=np.float64)


class EnvList(Envs):
    def __init__(
        self, envs: list[Any], seeds: Callable[[], int | None], summed: Sequence[str]
    ) -> None:
        super().__init__(envs[0], len(envs), Members(envs), summed)
        self._seeds = seeds
        self._running = [_Running(env, seeds()) for env in envs]
        self.observations = self._stacked()

    @property
    def lengths(self) -> Array:
        return np.array([each.length for each in self._running])

    def info_masks(self) -> list[Any]:
        return [mask_in(each.info) for each in self._running]

    def place(self, env: int) -> str:
        running = self._running[env]
        seed = "" if running.seed is None else f" with the seed {running.seed}"
        return f"at step {running.length} of the episode{seed}"

    def seed_material(self) -> list[int]:
        return [number for each in self._running for number in (each.seed or 0, each.length)]

    def step(self, space: Actions, actions: Array, count: int, abort: Collection[int]) -> Outcome:
        rewards, ended, summed = [0.0] * self.count, {}, self.summed
        commands = space.separated(space.for_environment(actions))
        for env in range(count):
            running = self._running[env]
            reward, terminated, truncated = running.step(commands[env], summed)
            rewards[env] = reward
            # A simulation that gave a NaN would go on giving them, so its episode is ended.
            if terminated or truncated or env in abort or not math.isfinite(reward):
                ended[env] = running.episode(terminated, truncated)

        following = self.observations = self._stacked()
        if ended:
            for env in ended:
                self._running[env] = _Running(self._running[env].env, self._seeds())
            self.observations = self._stacked()
        return Outcome(following, rewards, ended, range(count, self.count))

    def _stacked(self) -> Any:
        """This copies them, since an environment may write its next observation into the last."""
        observations = [each.observation for each in self._running]
        if "box" in self.space:
            return np.array(observations)
        return spaces.as_arrays(self.space, observations, "observations")

    def remember(self, actions: Array, valid: Array) -> None:
        for env, running in enumerate(self._running):
            if 0 < running.length <= MAX_REPLAYED_STEPS:
                running.actions.append(actions[valid[:, env], env][-running.length :])

    def state_dict(self, space: Actions) -> dict[str, Array]:
        state: dict[str, Array] = {}
        for env, running in enumerate(self._running):
            own = {
                "seed": np.array(running.seed),
                "actions": np.concatenate([np.zeros((0, space.width)), *running.actions]),
                "fingerprint": running.fingerprint(),
            }
            state |= prefixed(f"{env}.", own)
        return state

    def load_state_dict(self, space: Actions, state: Mapping[str, Array]) -> None:
        repeated = True
        for env, old in enumerate(self._running):
            running = _replayed(old.env, space, under(f"{env}.", state), self.summed)
            repeated = repeated and running is not None
            self._running[env] = running or _Running(old.env, self._seeds())
        self.observations = self._stacked()
        if not repeated:
            warn("the environment did not repeat its unfinished episode, so a new one begins")


def _replayed(
    env: Any, space: Actions, saved: Mapping[str, Array], keys: Sequence[str]
) -> _Running | None:
    """Return the saved episode, or None if the environment does not come to the same state."""
    running = _Running(env, int(saved["seed"]))
    actions = saved["actions"].reshape(-1, space.width)
    running.actions.append(actions)
    for command in space.separated(space.for_environment(actions)):
        _, terminated, truncated = running.step(command, keys)
        if terminated or truncated:
            return None
    is_same = np.array_equal(running.fingerprint(), saved["fingerprint"], equal_nan=True)
    return running if is_same else None
