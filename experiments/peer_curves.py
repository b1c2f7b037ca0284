"""Learning curves of other libraries. Each is imported only when it is run."""

import multiprocessing
from typing import Any

import gymnasium as gym
import numpy as np
from curves import Curve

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


def sb3_ppo(task: str, total_steps: int, seed: int, zoo: bool = False) -> Curve:
    """It runs under VecNormalize, at its defaults or at RL Zoo's settings for the task."""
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
    PPO("MlpPolicy", normalized, seed=seed, **settings).learn(total_steps)
    return _curve_of(envs.envs[0])


def sb3_sac(task: str, total_steps: int, seed: int) -> Curve:
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(1)
    model = SAC("MlpPolicy", task, seed=seed).learn(total_steps)
    return _curve_of(model.env.envs[0])


def sbx_sac(task: str, total_steps: int, seed: int) -> Curve:
    from sbx import SAC

    model = SAC("MlpPolicy", task, seed=seed).learn(total_steps)
    return _curve_of(model.env.envs[0])


def rltools_sac(task: str, total_steps: int, seed: int) -> Curve:
    """It gets a process of its own, since it refuses to load MKL beside PyTorch."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_rltools_sac, (task, total_steps, seed))


def _rltools_sac(task: str, total_steps: int, seed: int) -> Curve:
    """Its evaluations are off, and the C++ compiler's time does not count."""
    from rltools import SAC

    recorders = []

    def make() -> gym.Env:
        env = gym.wrappers.RecordEpisodeStatistics(gym.make(task), total_steps)
        env.reset(seed=seed)
        recorders.append(env)
        return gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))

    limits = {"STEP_LIMIT": total_steps, "EPISODE_STEP_LIMIT": gym.spec(task).max_episode_steps}
    name = task.replace("-", "_")
    state = SAC(make, interface_name=name, enable_evaluation=False, **limits).State(seed)
    while not state.step():
        pass
    used = max(recorders, key=lambda recorder: recorder.episode_count)
    return {
        "steps": np.cumsum(used.length_queue).tolist(),
        "seconds": np.cumsum(used.time_queue).tolist(),
        "returns": [float(value) for value in used.return_queue],
    }


def _curve_of(monitor: Any) -> Curve:
    return {
        "steps": np.cumsum(monitor.get_episode_lengths()).tolist(),
        "seconds": monitor.get_episode_times(),
        "returns": monitor.get_episode_rewards(),
    }
