"""Stable-Baselines3's PPO at its defaults, with its own critic and with ValueBaseline."""

import common

common.use_one_core()

import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO

import baselines_fit as bf
from baselines_fit.sb3 import BaselineCallback

STEPS = {"CartPole-v1": 20_480, "Hopper-v5": 40_960}


def run(name: str, ours: bool, seed: int) -> list[float]:
    """The seconds, the mean return over all steps, and that over the last fifth."""
    env, start = gym.make(name), time.perf_counter()
    callback = BaselineCallback(bf.ValueBaseline(env, seed=seed)) if ours else None
    monitor = PPO("MlpPolicy", env, seed=seed).learn(STEPS[name], callback).get_env().envs[0]
    by_step = np.repeat(monitor.get_episode_rewards(), monitor.get_episode_lengths())
    return [time.perf_counter() - start, by_step.mean(), by_step[-len(by_step) // 5 :].mean()]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    for name, steps in STEPS.items():
        for ours, label in enumerate(("stock", "ValueBaseline")):
            results = [
                common.remembered(
                    options.out, f"ppo-{name}-{label}-{seed}", partial(run, name, ours, seed)
                )
                for seed in range(options.seeds)
            ]
            rows.append(
                (name, f"{steps:,}", label, *map(common.with_error, zip(*results, strict=True)))
            )
    print(f"{common.cpu_name()}; {options.seeds} seeds, ± the standard error\n")
    common.print_table(
        ("Task", "Steps", "Advantages", "Seconds", "Mean return", "Last fifth"), rows
    )


if __name__ == "__main__":
    main()
