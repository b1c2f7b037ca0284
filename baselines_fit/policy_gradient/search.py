"""How SAC looks for a sparse reward.

White noise averages out, and seldom carries a system far. Noise that drifts does, but it spoils the
start of tasks whose rewards already show the way. So it is used only where they show nothing.
"""

import math
from collections.abc import Mapping

import numpy as np

from ..batch import Batch
from ..checks import Array
from ..parallel.group import Group
from ..randomness import generator_state, restored_generator

SEARCH_ENTROPY = 0.55  # For each part of an action. Uniform actions have 0.69.
JUDGED_STEPS = 512
_FINDS = 16  # A search ends once so many updates have had a signal among the latest steps.
_LAST_SHARE = 0.5  # This much of a run is left to exploit, in case there is nothing to find.
_CORRELATION = 0.95
_UNEXPLAINED = 1e-3  # This is a share of the rewards' std.


class Search:
    """Stands in for a generator in the sampler while it `is_on`. Each rank has its own."""

    def __init__(self, shape: tuple[int, int], rng: np.random.Generator) -> None:
        self._rng = rng
        self._noise = rng.standard_normal(shape)
        self._finds_left = 0

    @property
    def is_on(self) -> bool:
        return self._finds_left > 0

    def judge(self, latest: Batch, remaining: float, group: Group) -> None:
        """Begin if the first steps have no signal, and end once later ones have had enough."""
        found = group.allreduce(int(_has_signal(latest))) > 0
        if remaining <= _LAST_SHARE:
            self._finds_left = 0
        elif self.is_on:
            self._finds_left -= int(found)
        elif not found:
            self._finds_left = _FINDS

    def standard_normal(self, shape: tuple[int, ...]) -> Array:
        fresh = math.sqrt(1 - _CORRELATION**2) * self._rng.standard_normal(shape)
        self._noise = _CORRELATION * self._noise + fresh
        return self._noise

    def state_dict(self) -> dict[str, Array]:
        generator = generator_state(self._rng)
        return {"generator": generator, "noise": self._noise, "finds": np.array(self._finds_left)}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._rng = restored_generator(state["generator"])
        self._noise = state["noise"].reshape(self._noise.shape)
        self._finds_left = int(state["finds"])


def _has_signal(steps: Batch) -> bool:
    """Whether an episode terminated, or rewards are more than a constant and a cost of acting."""
    rewards = steps["rewards"][:, 0]
    if steps["terminated"].any():
        return True
    if len(rewards) == 0 or rewards.min() == rewards.max():
        return False
    actions = steps["actions"].astype(np.float64)
    actions /= np.abs(actions).max() or 1
    sizes = np.column_stack([np.abs(actions), np.square(actions)])
    sizes -= sizes.mean(axis=0)
    rewards = rewards - np.median(rewards)
    rewards /= np.abs(rewards).max()
    weights, *_ = np.linalg.lstsq(sizes, rewards)
    costs = sizes @ np.minimum(weights, 0)  # A reward that grows with an action's size is a signal.
    return bool(np.std(rewards - costs) > _UNEXPLAINED * np.std(rewards))
