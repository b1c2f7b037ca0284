"""Records whole episodes while Stable-Baselines3's PPO learns, as more tasks for accuracy.py."""

import argparse
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import baselines_fit as bf

ENVIRONMENTS = 4


class Episodes(gym.Wrapper):
    """Adds each finished episode, with raw observations and rewards, to a list."""

    def __init__(self, name: str, finished: list[dict[str, Any]]) -> None:
        super().__init__(gym.make(name))
        self.finished = finished

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        self.observations, self.rewards = [observation], []
        return observation, info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, _ = result = self.env.step(action)
        self.observations.append(observation)
        self.rewards.append(reward)
        if terminated or truncated:
            seen = np.float32(self.observations)
            path = {"observations": seen[:-1], "rewards": np.float32(self.rewards)}
            self.finished.append({**path, "terminated": terminated, "final_observation": seen[-1]})
        return result


def record(name: str, iterations: int, steps: int) -> list[list[dict[str, Any]]]:
    finished: list[dict[str, Any]] = []
    envs = VecNormalize(DummyVecEnv([lambda: Episodes(name, finished)] * ENVIRONMENTS))
    ppo = PPO("MlpPolicy", envs, n_steps=steps // ENVIRONMENTS, batch_size=128, seed=0)
    recorded = []
    for _ in range(iterations):
        ppo.learn(steps, reset_num_timesteps=False)
        recorded.append(finished.copy())
        finished.clear()
    return recorded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("environments", nargs="+")
    parser.add_argument("--iterations", type=int, default=15)
    parser.add_argument("--steps", type=int, default=6144)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.environments:
        file = options.folder / f"{name.partition('-')[0].lower()}.npz"
        bf.write_rollouts(file, record(name, options.iterations, options.steps))
        print(file)


if __name__ == "__main__":
    main()
