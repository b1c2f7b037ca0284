"""Our own list of environments, stepped in a plain loop. It can be resumed to the bit.

It is no Gymnasium vector, because every episode needs a seed of its own. The seed and the actions
so far are then an environment's state, whatever that is made of, and loading replays them.

The state also has a recent whole episode for each way to end, by which a later run can tell whether
its task is still the same.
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

_MAX_REPLAYED_STEPS = 100_000
_EXAMPLE = "example."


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


class EnvList(Envs):
    def __init__(
        self, envs: list[Any], seeds: Callable[[], int | None], summed: Sequence[str]
    ) -> None:
        super().__init__(envs[0], len(envs), Members(envs), summed)
        self._seeds = seeds
        self._running = [_Running(env, seeds()) for env in envs]
        self.observations = self._stacked(self._running)
        self._examples: dict[str, Array] = {}
        # The first environment's first episode to end in a batch waits here for its last actions.
        self._next_example: tuple[Episode, dict[str, Array]] | None = None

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
                info, is_aborted = copied_info(running.info), not (terminated or truncated)
                ended[env] = Episode(
                    running.total, running.length, bool(terminated), info, is_aborted, running.sums
                )

        following = self.observations = self._stacked(self._running)
        if ended:
            if 0 in ended and self._next_example is None:
                self._next_example = ended[0], self._entries(space, self._running[0])
            for env in ended:
                self._running[env] = _Running(self._running[env].env, self._seeds())
            self.observations = self._stacked(self._running)
        return Outcome(following, rewards, ended, range(count, self.count))

    def _stacked(self, running: list[_Running]) -> Any:
        """This copies them, since an environment may write its next observation into the last."""
        observations = [each.observation for each in running]
        if "box" in self.space:
            return np.array(observations)
        return spaces.as_arrays(self.space, observations, "observations")

    def remember(self, actions: Array, valid: Array) -> None:
        for env, running in enumerate(self._running):
            if 0 < running.length <= _MAX_REPLAYED_STEPS:
                running.actions.append(actions[valid[:, env], env][-running.length :])
        if self._next_example is not None:
            self._keep_example(*self._next_example, actions[valid[:, 0], 0])
            self._next_example = None

    def _keep_example(self, episode: Episode, entries: dict[str, Array], later: Array) -> None:
        if not episode.is_aborted and episode.length <= _MAX_REPLAYED_STEPS:
            actions = np.concatenate([entries["actions"], later])[: episode.length]
            prefix = f"{_EXAMPLE}{_ending(episode.terminated)}."
            self._examples |= prefixed(prefix, entries | {"actions": actions})

    def repeats(self, space: Actions, state: Mapping[str, Array]) -> bool:
        examples = {
            ending: saved
            for ending in map(_ending, (True, False))
            if (saved := under(f"{_EXAMPLE}{ending}.", state))
        }
        if not examples:
            return False
        is_same = all(self._replayed(self.env, space, examples[each], each) for each in examples)
        self._running[0] = _Running(self.env, self._running[0].seed)
        self.observations = self._stacked(self._running)
        return is_same

    def state_dict(self, space: Actions) -> dict[str, Array]:
        state = dict(self._examples)
        for env, running in enumerate(self._running):
            state |= prefixed(f"{env}.", self._entries(space, running))
        return state

    def load_state_dict(self, space: Actions, state: Mapping[str, Array]) -> None:
        self._examples = prefixed(_EXAMPLE, under(_EXAMPLE, state))
        repeated = True
        for env, old in enumerate(self._running):
            running = self._replayed(old.env, space, under(f"{env}.", state))
            repeated = repeated and running is not None
            self._running[env] = running or _Running(old.env, self._seeds())
        self.observations = self._stacked(self._running)
        if not repeated:
            warn("the environment did not repeat its unfinished episode, so a new one begins")

    def _entries(self, space: Actions, running: _Running) -> dict[str, Array]:
        return {
            "seed": np.array(running.seed),
            "actions": np.concatenate([np.zeros((0, space.width)), *running.actions]),
            "fingerprint": self._fingerprint(running),
        }

    def _fingerprint(self, running: _Running) -> Array:
        """Give numbers that show whether a replay has reached the same state."""
        parts: list[Any] = [running.total, running.length]
        map_nested(parts.append, self._stacked([running]))
        return np.concatenate(parts, axis=None, dtype=np.float64)

    def _replayed(
        self, env: Any, space: Actions, saved: Mapping[str, Array], ending: str = ""
    ) -> _Running | None:
        """Return the saved episode, or None if it does not come to the same state and ending."""
        running = _Running(env, int(saved["seed"]))
        actions = saved["actions"].reshape(-1, space.width)
        running.actions.append(actions)
        own_ending = ""
        for command in space.separated(space.for_environment(actions)):
            _, terminated, truncated = running.step(command, self.summed)
            if terminated or truncated:
                own_ending = _ending(terminated)
                break
        is_same = np.array_equal(self._fingerprint(running), saved["fingerprint"], equal_nan=True)
        return running if is_same and own_ending == ending else None


def _ending(terminated: bool) -> str:
    return "terminated" if terminated else "truncated"
