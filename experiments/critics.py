"""Other baselines for our PPO, which the benchmark takes by name.

    python experiments/benchmark.py ". discount=0.99" ". baseline=critics:tuned" --suites ppo

Each function takes the run's length in steps, and returns the argument ``baseline`` of `train`.
With such a function the discount is 0.99, so give the other side the same.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import peers
import torch

import baselines_fit as bf
from baselines_fit.algorithms.ppo import PPOSettings

DISCOUNT = 0.99


class TorchCritic:
    """The usual critic of PPO: 64×64 tanh, trained for 10 epochs of 64 rows on λ-returns.

    As under VecNormalize, its inputs are standardised by running statistics, and its targets are
    divided by the running std of the discounted sum of rewards. With ``fits``, its rate falls to 0
    over that many fits.
    """

    def __init__(self, env: Any, *, seed: int, rate: float, fits: float = math.inf, **_: Any):
        width = env.observation_space.shape[0]
        torch.manual_seed(seed)
        self.network = peers.torch_mlp((width, 64, 64, 1), "tanh")
        for layer, gain in zip(self.network[::2], (2**0.5, 2**0.5, 1.0), strict=True):
            torch.nn.init.orthogonal_(layer.weight, gain)
            torch.nn.init.zeros_(layer.bias)
        self.adam = peers.torch_adam(self.network, rate)
        self.rate_fall = rate / fits
        self.inputs = bf.RunningMeanStd(shape=(width,))
        self.sums = bf.RunningMeanStd(shape=())
        self.unfinished_sums: list[float] = []

    def standardised(self, observations: np.ndarray) -> np.ndarray:
        scaled = (observations - self.inputs.mean) / np.sqrt(self.inputs.var + 1e-8)
        return scaled.clip(-10, 10).astype(np.float32)

    def predict(self, path: dict[str, Any]) -> np.ndarray:
        outputs = peers.torch_predict(self.network, self.standardised(path["observations"]))
        return outputs[:, 0] * np.sqrt(self.sums.var + 1e-8)

    def fit(self, paths: list[dict[str, Any]]) -> None:
        observations = np.concatenate([path["observations"] for path in paths])
        targets = np.concatenate([path["values"] + path["advantages"] for path in paths])
        self.inputs.update(observations)
        self.sums.update(self.discounted_sums(paths))
        scaled = (targets / np.sqrt(self.sums.var + 1e-8)).astype(np.float32)
        x = self.standardised(observations)
        peers.torch_epochs(self.network, self.adam, x, scaled[:, None], 10, 64)
        self.adam.param_groups[0]["lr"] -= self.rate_fall

    def discounted_sums(self, paths: list[dict[str, Any]]) -> np.ndarray:
        """Episodes go on in the order in which they were cut, which is that of the environments."""
        earlier = iter(self.unfinished_sums)
        self.unfinished_sums = []
        sums = []
        for path in paths:
            total = next(earlier) if path["steps"][0] > 0 else 0.0
            for reward in path["rewards"].tolist():
                total = DISCOUNT * total + reward
                sums.append(total)
            if path["cut"]:
                self.unfinished_sums.append(total)
        return np.array(sums)


def stock(total_steps: int) -> Callable[..., Any]:
    return partial(TorchCritic, rate=3e-4)


def tuned(total_steps: int) -> Callable[..., Any]:
    return partial(TorchCritic, rate=1e-3, fits=math.ceil(total_steps / PPOSettings().steps))
