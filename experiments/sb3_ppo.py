"""Stable-Baselines3's PPO under VecNormalize, with its own critic and with BaselineCallback()."""

import common

common.use_one_core()

import time
from functools import partial

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import baselines_fit as bf

STEPS = {
    "Pendulum-v1": 60_000,
    "HalfCheetah-v5": 200_000,
    # These two played no part in choosing the critic's recipe.
    "Reacher-v5": 100_000,
    "Pusher-v5": 100_000,
}


class TimedCallback(bf.BaselineCallback):
    """Adds up its own time, which unlike the difference of two runs is not lost in the noise."""

    seconds = 0.0

    def on_step(self) -> bool:
        start = time.perf_counter()
        goes_on = super().on_step()
        self.seconds += time.perf_counter() - start
        return goes_on

    def on_rollout_end(self) -> None:
        self.seconds += common.seconds(super().on_rollout_end)


def run(name: str, gae_lambda: float, ours: bool, seed: int) -> dict[str, float]:
    envs = make_vec_env(name, 8, seed)
    model = PPO("MlpPolicy", VecNormalize(envs), n_steps=256, gae_lambda=gae_lambda, seed=seed)
    callback = TimedCallback() if ours else None
    seconds = common.seconds(lambda: model.learn(STEPS[name], callback))
    own_seconds = callback.seconds if callback else 0.0
    # Each step counts with the return of its episode.
    by_step = [np.repeat(e.get_episode_rewards(), e.get_episode_lengths()) for e in envs.envs]
    return {
        "mean": np.concatenate(by_step).mean(),
        "last": np.concatenate([steps[-len(steps) // 5 :] for steps in by_step]).mean(),
        "seconds": seconds,
        "added": 100 * own_seconds / (seconds - own_seconds),
    }


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--gae-lambda", type=float, nargs="+", default=[0.95])
    parser.add_argument("--tasks", nargs="+", choices=STEPS, default=list(STEPS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    bf.Critic(1).force_compile()
    rows = []
    for gae_lambda in options.gae_lambda:
        for name in options.tasks:
            results: dict[str, list[dict[str, float]]] = {"stock": [], "Critic": []}
            for seed in range(options.first_seed, options.first_seed + options.seeds):
                for label, own in results.items():
                    job = partial(run, name, gae_lambda, label == "Critic", seed)
                    key = f"ppo-{name}-{gae_lambda}-{label}-{seed}"
                    own.append(common.remembered(options.out, key, job))
            for label, own in results.items():
                figures = [
                    common.with_error([result[key] for result in own], digits)
                    for key, digits in (("mean", 0), ("last", 0), ("seconds", 0), ("added", 1))
                ]
                rows.append((f"{name}, {STEPS[name]:,}", gae_lambda, label, *figures))
    print(f"{common.cpu_name()}; {options.seeds} seeds, ± the standard error\n")
    header = ("Task, steps", "λ", "Advantages", "Mean return", "Last fifth", "Seconds", "Added, %")
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
