"""Converts between the units of a VecNormalize wrapper, which drift, and a critic's, which do not.

A critic keeps its values and its steps from one rollout to the next, so it works in the units of
the environment under that wrapper.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..checks import Array

_REWARDS = "rewards"
_OBSERVATIONS = "observations"


def normalization_of(wrapper: Any) -> dict[str, Array]:
    """Give what a VecNormalize now subtracts and divides by, for each thing that it normalises."""
    pairs = {}
    if wrapper is not None and wrapper.norm_reward:
        pairs[_REWARDS] = np.array([0, math.sqrt(wrapper.ret_rms.var + wrapper.epsilon)])
    if wrapper is not None and wrapper.norm_obs:
        is_dict = isinstance(wrapper.obs_rms, dict)
        for key, moments in (wrapper.obs_rms if is_dict else {None: wrapper.obs_rms}).items():
            pairs[_name(key)] = np.array([moments.mean, np.sqrt(moments.var + wrapper.epsilon)])
    return pairs


class Units:
    """A conversion as of one moment. ``of_critic`` is as `normalization_of` gives it, or empty."""

    def __init__(self, wrapper: Any, of_critic: Mapping[str, Array]) -> None:
        self._wrapper = wrapper
        self._of_model = normalization_of(wrapper)
        self._of_critic = of_critic if wrapper is not None else {}
        self._model_reward = self._of_model.get(_REWARDS, (0, 1))[1]
        self._critic_reward = self._of_critic.get(_REWARDS, (0, 1))[1]
        # This is one of the model's rewards in the critic's units.
        self.reward = float(self._model_reward / self._critic_reward)

    def lost_rewards(self, given: Array) -> Array | float:
        """What clipping and rounding took from the latest step's rewards, in the critic's units."""
        if _REWARDS not in self._of_model:
            return 0.0
        true = self._wrapper.get_original_reward()
        normalized = self._wrapper.normalize_reward(true)
        lost = (true - normalized.astype(np.float64) * self._model_reward) / self._critic_reward
        return np.where(given == normalized, lost, 0)  # An outer wrapper's own rewards stand.

    def for_critic(self, observations: Any) -> Any:
        return _converted(observations, self._of_model, self._of_critic)

    def for_model(self, observations: Any) -> Any:
        return _converted(observations, self._of_critic, self._of_model)


def _name(key: Any) -> str:
    return _OBSERVATIONS if key is None else f"{_OBSERVATIONS}/{key}"


def _converted(
    observations: Any, source: Mapping[str, Array], target: Mapping[str, Array], key: Any = None
) -> Any:
    if isinstance(observations, dict):
        return {key: _converted(part, source, target, key) for key, part in observations.items()}
    name = _name(key)
    if (pair := _stacked_like(observations, source.get(name))) is not None:
        observations = observations * pair[1] + pair[0]
    if (pair := _stacked_like(observations, target.get(name))) is not None:
        observations = (observations - pair[0]) / pair[1]
    return observations


def _stacked_like(observations: Array, pair: Array | None) -> Array | None:
    """Repeat the constants for each frame, where a wrapper outside the normaliser stacks them.

    None means that there are none, or that a wrapper has given the observations another form.
    """
    if pair is None or observations.ndim < pair.ndim - 1:
        return None
    own_shape = pair.shape[1:]
    shape = observations.shape[observations.ndim - len(own_shape) :]
    if shape == own_shape:
        return pair
    repeats, rest = np.divmod(shape, own_shape)
    return None if rest.any() else np.tile(pair, (1, *repeats))
