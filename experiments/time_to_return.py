"""Return against steps and against seconds: our PPO beside Stable-Baselines3's, on one core.

The peer runs under VecNormalize, at its defaults and at RL Zoo's settings for each task.
"""

import common

common.use_one_core()

from functools import partial
from typing import Any

STEPS = 500_000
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


def peer(task: str, zoo: bool, seed: int) -> dict[str, list[float]]:
    """Return the steps, the seconds and the return at the end of each episode."""
    import numpy as np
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


def main() -> None:
    parser = common.parser(__doc__)
    options = parser.parse_args()
    for seed in range(2):
        for task in TASKS:
            for zoo in (False, True):
                name = "zoo" if zoo else "defaults"
                job = partial(peer, task, zoo, seed)
                common.remembered(options.out, f"time-{task}-{name}-{seed}", job)


if __name__ == "__main__":
    main()
