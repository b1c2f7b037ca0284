"""Runs a policy in one environment, in a way that can be resumed to the bit."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..checks import Array
from ..errors import warn
from ..paths.nested import map_nested
from ..paths.path import Path
from ..paths.recorder import PathRecorder
from ..randomness import generator_state, restored_generator
from .policy import Policy

_MAX_REPLAYED_STEPS = 100_000


class Sampler:
    """Episodes go on from one call to the next.

    Each begins with a seed of its own. So the seed and the actions so far are the environment's
    state, whatever it is made of, and loading replays them.
    """

    def __init__(self, env: Any, policy: Policy, rng: np.random.Generator) -> None:
        self._env = env
        self._policy = policy
        self._rng = rng
        self._recorder = PathRecorder(env)
        self._begin(self._new_seed())

    def collect(self, steps: int) -> tuple[list[Path], list[tuple[float, int]]]:
        """Give the paths, and the return and length of each episode that ended and was finite."""
        episodes = []
        for _ in range(steps):
            action, finite = self._policy.draw(self._observation, self._rng)
            if self._step(action, finite):
                if math.isfinite(self._return):
                    episodes.append((self._reported_return(), self._length))
                self._begin(self._new_seed())
        return self._recorder.take(), episodes

    def _reported_return(self) -> float:
        """The return of the episode that has just ended, in the environment's own units.

        Gymnasium's RecordEpisodeStatistics sees the rewards before an outer wrapper rescales them.
        """
        statistics = self._info.get("episode")
        if isinstance(statistics, Mapping) and np.size(statistics.get("r", ())) == 1:
            return float(np.sum(statistics["r"]))
        return self._return

    def _new_seed(self) -> int:
        return int(self._rng.integers(2**31))

    def _begin(self, seed: int) -> None:
        self._seed = seed
        self._return = 0.0
        self._length = 0
        self._actions: list[Array] = []
        self._info: Mapping[str, Any] = {}
        self._observation = self._env.reset(seed=seed)[0]
        self._recorder.reset(self._observation, [True])

    def _step(self, action: Array, finite: bool) -> bool:
        """Act, and say whether the episode is over. A simulation that gave a NaN is ended."""
        observation, reward, terminated, truncated, info = self._env.step(
            self._policy.for_environment(action)
        )
        self._info = info if isinstance(info, Mapping) else {}
        reward = float(reward)
        truncated = truncated or not (finite and math.isfinite(reward))
        self._recorder.add(action, observation, reward, terminated, truncated, info)
        self._observation = observation
        self._return += reward
        self._length += 1
        if self._length <= _MAX_REPLAYED_STEPS:
            self._actions.append(action)
        return bool(terminated or truncated)

    def _fingerprint(self) -> Array:
        """Give numbers that show whether a replay has reached the same state."""
        parts: list[Any] = [self._return, self._length]
        map_nested(parts.append, self._observation)
        return np.concatenate(parts, axis=None, dtype=np.float64)

    def state_dict(self) -> dict[str, Array]:
        return {
            "generator": generator_state(self._rng),
            "seed": np.array(self._seed),
            "actions": np.array(self._actions),
            "fingerprint": self._fingerprint(),
        }

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._rng = restored_generator(state["generator"])
        self._begin(int(state["seed"]))
        ended = any(self._step(action, True) for action in state["actions"])
        if ended or not np.array_equal(self._fingerprint(), state["fingerprint"], equal_nan=True):
            warn("the environment did not repeat its unfinished episode, so a new one begins")
            self._begin(self._new_seed())
        self._recorder.take()
