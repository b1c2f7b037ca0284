"""The benchmark's tasks, and the suites that they form."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class Task(NamedTuple):
    """A score is 0 at the return ``poor``, about a random policy's, and 1 at ``good``."""

    name: str
    algo: str
    steps: int
    poor: float
    good: float
    make: Callable[[], gym.Env] | None = None  # By default the name is a Gymnasium id.

    def score(self, value: float) -> float:
        return (value - self.poor) / (self.good - self.poor)


class ControlSuite(gym.Env):
    """A task of DeepMind Control, from states, with each action repeated twice."""

    def __init__(self, name: str) -> None:
        os.environ["MUJOCO_GL"] = "disable"
        from dm_control import suite

        self._env = suite.load(*name.split("-"))
        width = sum(int(np.prod(part.shape)) for part in self._env.observation_spec().values())
        bounds = self._env.action_spec()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (width,), np.float32)
        self.action_space = gym.spaces.Box(*np.float32([bounds.minimum, bounds.maximum]))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._env.task.random.seed(self.np_random.integers(2**32))
        return self._flat(self._env.reset()), {}

    def step(self, action: np.ndarray) -> Any:
        first = self._env.step(action)
        second = self._env.step(action)  # Episodes have an even length, and never terminate.
        return self._flat(second), first.reward + second.reward, False, second.last(), {}

    @staticmethod
    def _flat(step: Any) -> np.ndarray:
        return np.concatenate(list(step.observation.values()), axis=None, dtype=np.float32)


class Catch(gym.Env):
    """A ball falls in 11 steps, and drifts sideways. Catching it pays 1, and missing it -1."""

    SIDE = 24
    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.row = 0
        self.ball = int(self.np_random.integers(self.SIDE - 1))
        self.paddle = self.SIDE // 2 - 2
        return self._picture(), {}

    def step(self, action: int) -> Any:
        self.row += 2
        self.ball = min(max(self.ball + int(self.np_random.integers(-1, 2)), 0), self.SIDE - 2)
        self.paddle = min(max(self.paddle + 2 * (action - 1), 0), self.SIDE - 4)
        if self.row < self.SIDE - 2:
            return self._picture(), 0.0, False, False, {}
        caught = self.paddle - 2 < self.ball < self.paddle + 4
        return self._picture(), 1.0 if caught else -1.0, True, False, {}

    def _picture(self) -> np.ndarray:
        image = np.zeros((self.SIDE, self.SIDE, 1), np.uint8)
        image[self.row : self.row + 2, self.ball : self.ball + 2] = 255
        image[-1, self.paddle : self.paddle + 4] = 128
        return image


_CONTROL = (
    "cheetah-run",
    "walker-run",
    "finger-spin",
    "finger-turn_hard",
    "fish-swim",
    "hopper-stand",
    "cartpole-swingup",
    "cartpole-swingup_sparse",
    "walker-walk",
    "reacher-hard",
    "ball_in_cup-catch",
    "quadruped-walk",
    "acrobot-swingup",
    "pendulum-swingup",
)

SUITES = {
    # Papers count the simulator's steps, so these are their 100,000.
    "control": [Task(n, "sac", 50_000, 0, 1000, partial(ControlSuite, n)) for n in _CONTROL],
    "sac": [
        Task("HalfCheetah-v5", "sac", 100_000, -300, 8000),
        Task("Hopper-v5", "sac", 100_000, 0, 3500),
        Task("Walker2d-v5", "sac", 100_000, 0, 4500),
        Task("Ant-v4", "sac", 100_000, 0, 4000),  # It observes no contact forces, as in papers.
        Task("Ant-v5", "sac", 100_000, 0, 4000),
        Task("Humanoid-v5", "sac", 100_000, 100, 6000),
        Task("BipedalWalker-v3", "sac", 100_000, -100, 300),
        Task("LunarLanderContinuous-v3", "sac", 100_000, -200, 280),
        Task("MountainCarContinuous-v0", "sac", 50_000, 0, 95),
        Task("Pendulum-v1", "sac", 10_000, -1200, -140),
    ],
    "ppo": [
        Task("HalfCheetah-v5", "ppo", 160_000, -300, 8000),
        Task("Hopper-v5", "ppo", 160_000, 0, 3500),
        Task("Walker2d-v5", "ppo", 160_000, 0, 4500),
        Task("InvertedDoublePendulum-v5", "ppo", 60_000, 50, 9360),
        Task("Reacher-v5", "ppo", 60_000, -45, -4),
        Task("BipedalWalker-v3", "ppo", 160_000, -100, 300),
        Task("LunarLanderContinuous-v3", "ppo", 100_000, -200, 280),
        Task("Pendulum-v1", "ppo", 60_000, -1200, -140),
    ],
    "discrete": [
        Task("CartPole-v1", "ppo", 10_000, 20, 500),
        Task("Acrobot-v1", "ppo", 20_000, -500, -80),
        Task("MountainCar-v0", "ppo", 100_000, -200, -100),
        Task("LunarLander-v3", "ppo", 100_000, -200, 280),
        Task("FrozenLake-v1", "ppo", 50_000, 0, 0.74),
        Task("Taxi-v4", "ppo", 200_000, -200, 8),
        Task("Catch", "ppo", 30_000, -0.6, 1, Catch),
    ],
}

# Some of each suite, for a check of about ten minutes a side, on two cores.
SHORT = {
    "control": ["cheetah-run", "hopper-stand", "cartpole-swingup_sparse", "reacher-hard"],
    "sac": ["Hopper-v5", "MountainCarContinuous-v0", "Pendulum-v1"],
    "ppo": ["HalfCheetah-v5", "InvertedDoublePendulum-v5", "Pendulum-v1"],
    "discrete": ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "FrozenLake-v1"],
}
