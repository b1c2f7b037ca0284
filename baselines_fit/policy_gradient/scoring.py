"""The returns that are logged and evaluated: all in one unit, and over one kind of episode."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..paths.wrappers import is_a, layers_of


class Ended(NamedTuple):
    """An episode that has ended, with the ``info`` of its last step."""

    total: float
    length: int
    info: dict[str, Any]


def kept(info: Any) -> dict[str, Any]:
    """Return an info whose numbers do not follow the buffers that an environment uses again."""
    items = info.items() if isinstance(info, Mapping) else ()
    return {key: value.item() if _is_one_number(value) else value for key, value in items}


def _is_one_number(value: Any) -> bool:
    return hasattr(value, "item") and set(getattr(value, "shape", [0])) <= {1}


def reward_of(reward: Any) -> float:
    """Return a step's reward, which may be an array that holds one number."""
    if isinstance(reward, float):
        return float(reward)
    if np.size(reward) != 1 and not hasattr(reward, "detach"):
        raise ValueError(f"the environment's reward must be one number, got {reward!r}")
    return float(reward.item() if hasattr(reward, "item") else np.asarray(reward).item())


def _is_recorder(wrapper: Any) -> bool:
    """Gymnasium's and Stable-Baselines3's count. Other wrappers may have the same names."""
    if is_a(wrapper, "Monitor"):
        return {"rewards", "episode_returns"} <= vars(wrapper).keys()
    return is_a(wrapper, "RecordEpisodeStatistics") and "episode_start_time" in vars(wrapper)


class Scorekeeper:
    """Follows one environment's episodes. Call `end` when one ends, and `score` after the reset.

    If the environment is wrapped in a recorder of episodes, that sees the rewards before an outer
    wrapper rescales them, and its episodes are the ones that count. An outer wrapper may end one of
    them early, as a time limit does, or split it, as one that ends an episode at each life does.
    Only the reset shows which.
    """

    def __init__(self, env: Any) -> None:
        self._recorder: Any = next(filter(_is_recorder, layers_of(env)), None)
        self._return = 0.0
        self._episode: Any = None
        self.length = 0  # This counts the steps of all parts of the episode that have ended.

    @property
    def needs_reset(self) -> bool:
        """Whether `score` can answer only after a reset."""
        return self._recorder is not None

    def end(self, reward_sum: float, length: int) -> None:
        self._return, self._episode = self._recorded() if self._recorder else (reward_sum, None)
        self.length += length

    def score(self, is_last_part: bool = False) -> tuple[float, int] | None:
        """Give the return and the length, or None if the recorder's episode goes on."""
        if self._recorder and self._recorded()[1] is self._episode and not is_last_part:
            return None
        score = (self._return, self.length)
        self.length = 0
        return score

    def _recorded(self) -> tuple[float, Any]:
        """Give the recorder's return so far, and an object that its reset replaces."""
        recorder = self._recorder
        if is_a(recorder, "Monitor"):
            return float(sum(recorder.rewards)), recorder.rewards
        return reward_of(recorder.episode_returns), recorder.episode_start_time
