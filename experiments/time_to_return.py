"""Return against steps and against seconds: our PPO beside Stable-Baselines3's, on one core.

The peer runs under VecNormalize, at its defaults and at RL Zoo's settings for each task.
"""

import common

common.use_one_core()

from functools import partial
from statistics import fmean
from typing import Any

import curves
import numpy as np
from matplotlib.figure import Figure

STEPS = 500_000
WINDOW = 20_000  # A curve is averaged over this many steps before it is compared or drawn.
TASKS = ("HalfCheetah-v5", "Hopper-v5")

# These are the values of RL Zoo's hyperparams/ppo.yml, which were tuned for each task.
ZOO: dict[str, dict[str, Any]] = {
    "HalfCheetah-v5": {
        "batch_size": 64,
        "n_steps": 512,
        "gamma": 0.98,
        "learning_rate": 2.0633e-05,
        "ent_coef": 0.000401762,
        "clip_range": 0.1,
        "n_epochs": 20,
        "gae_lambda": 0.92,
        "max_grad_norm": 0.8,
        "vf_coef": 0.58096,
    },
    "Hopper-v5": {
        "batch_size": 32,
        "n_steps": 512,
        "gamma": 0.999,
        "learning_rate": 9.80828e-05,
        "ent_coef": 0.00229519,
        "clip_range": 0.2,
        "n_epochs": 5,
        "gae_lambda": 0.99,
        "max_grad_norm": 0.7,
        "vf_coef": 0.835671,
    },
}


def peer(task: str, zoo: bool, seed: int) -> curves.Curve:
    """Return the steps, the seconds and the return at the end of each episode."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    settings: dict[str, Any] = {}
    if zoo:
        network = {
            "log_std_init": -2,
            "ortho_init": False,
            "activation_fn": torch.nn.ReLU,
            "net_arch": {"pi": [256, 256], "vf": [256, 256]},
        }
        settings = {**ZOO[task], "policy_kwargs": network}
    envs = make_vec_env(task, 1, seed)
    normalized = VecNormalize(envs, gamma=settings.get("gamma", 0.99))
    PPO("MlpPolicy", normalized, seed=seed, **settings).learn(STEPS)
    monitor = envs.envs[0]
    return {
        "steps": np.cumsum(monitor.get_episode_lengths()).tolist(),
        "seconds": monitor.get_episode_times(),
        "returns": monitor.get_episode_rewards(),
    }


def smoothed(runs: list[curves.Curve]) -> curves.Curve:
    """Return the mean of the runs, each of whose points averages the window that ends there."""
    ends = np.arange(WINDOW // 2, STEPS + 1, WINDOW // 10).tolist()
    return {
        "steps": ends,
        "seconds": [fmean(np.interp(end, c["steps"], c["seconds"]) for c in runs) for end in ends],
        "returns": [fmean(curves.mean_return(c, end - WINDOW, end) for c in runs) for end in ends],
    }


def first_reaching(curve: curves.Curve, goal: float) -> str:
    for steps, seconds, value in zip(*curve.values(), strict=True):
        if value >= goal:
            return f"{seconds:.0f} s, {steps:,} steps"
    return "never"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=2)
    options = parser.parse_args()
    curves.ppo_curve("Pendulum-v1", 2000, 0)  # This compiles, if the machine has not done so yet.

    figure = Figure((10, 6.4), layout="constrained")
    rows = []
    for task, panels in zip(TASKS, figure.subplots(2, len(TASKS)).T, strict=True):
        contestants = {
            "baselines-fit": (STEPS, partial(curves.ppo_curve, task, STEPS), options.seeds),
            "Stable-Baselines3, defaults": (
                "defaults",
                partial(peer, task, False),
                options.peer_seeds,
            ),
            "Stable-Baselines3, RL Zoo": ("zoo", partial(peer, task, True), options.peer_seeds),
        }
        results = {
            name: [
                common.remembered(options.out, f"ppo-{task}-{key}-{seed}", partial(run, seed))
                for seed in range(seeds)
            ]
            for name, (key, run, seeds) in contestants.items()
        }
        means = {name: smoothed(runs) for name, runs in results.items()}
        goal = max(mean["returns"][-1] for mean in list(means.values())[1:])
        for name, runs in results.items():
            mean = means[name]
            ends = [curves.mean_return(run, STEPS - WINDOW) for run in runs]
            seconds = f"{mean['seconds'][-1]:.0f}"
            rows.append((task, name, common.with_error(ends), seconds, first_reaching(mean, goal)))
            panels[0].plot(mean["seconds"], mean["returns"], label=name)
            panels[1].plot(mean["steps"], mean["returns"], label=name)
        panels[0].set(title=task, xlabel="Seconds on one core", ylabel="Return")
        panels[1].set(xlabel="Steps", ylabel="Return")
        for panel in panels:
            panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)

    print(f"{common.cpu_name()}; ± the standard error\n")
    header = ("Task", "PPO", "Final return", "Seconds", "To the better peer's final return")
    common.print_table(header, rows)
    common.save_figure(figure, options.out, "time_to_return")


if __name__ == "__main__":
    main()
