"""The returns that are logged and evaluated: all in one unit, and over one kind of episode.

A recorder of episodes among the wrappers sees the rewards before an outer wrapper rescales them,
and its episodes are the ones that count. An outer wrapper may end one of them early, as a time
limit does, or split it, as one does that ends an episode at each life. Only the reset shows which.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from .wrappers import Members, is_a, layers_of

_VECTOR_RECORDER = "episode_start_times"  # Gymnasium's recorder of a vector has this attribute.


class Episode(NamedTuple):
    """An episode that has ended, with the ``info`` of its last step."""

    total: float
    length: int
    terminated: bool
    info: dict[str, Any]
    is_aborted: bool = False  # Whether we ended it, and not the environment.
    sums: Mapping[str, float] = {}  # These are of some keys of info, if any step had them.
    seed: int | None = None  # It is known if the episode can be replayed from it.


def copied_info(info: Any) -> dict[str, Any]:
    """Return an info whose numbers do not follow the buffers that an environment uses again."""
    items = info.items() if isinstance(info, Mapping) else ()
    return {key: value.item() if _is_one_number(value) else value for key, value in items}


def number_in(info: Any, key: str) -> float | None:
    value = info.get(key) if isinstance(info, Mapping) else None
    try:
        return None if value is None else float(checks.numeric(key, value).item())
    except (TypeError, ValueError):
        raise ValueError(f"log_info needs one number as info[{key!r}], got {value!r}") from None


def with_sums(sums: Mapping[str, float], info: Any, keys: Iterable[str]) -> dict[str, float]:
    """Return the sums, with these keys of an info added."""
    numbers = {key: number_in(info, key) for key in keys}
    return {**sums, **{k: sums.get(k, 0.0) + n for k, n in numbers.items() if n is not None}}


def _is_one_number(value: Any) -> bool:
    return hasattr(value, "item") and set(getattr(value, "shape", [0])) <= {1}


def reward_of(reward: Any) -> float:
    """Return a step's reward, which may be an array that holds one number."""
    if isinstance(reward, float):
        return float(reward)
    if np.size(reward) != 1 and not hasattr(reward, "detach"):
        raise ValueError(f"the environment's reward must be one number, got {reward!r}")
    return float(reward.item() if hasattr(reward, "item") else np.asarray(reward).item())


def _recorder_of(env: Any) -> Any:
    """Gymnasium's and Stable-Baselines3's count. Other wrappers may have the same names."""
    for layer in layers_of(env):
        own = vars(layer).keys() if is_a(layer, "Monitor", "RecordEpisodeStatistics") else set()
        if own & {"episode_start_time", _VECTOR_RECORDER} or own >= {"rewards", "episode_returns"}:
            return layer
    return None


class _ResetTap:
    """Stands in for a recorder's ``reset``, and notes the return of the episode that it ends."""

    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder
        self.total: float | None = None

    def __call__(self, **arguments: Any) -> Any:
        recorder = self._recorder
        if self.total is None:
            rewards = recorder.rewards if is_a(recorder, "Monitor") else [recorder.episode_returns]
            self.total = reward_of(sum(rewards))
        return type(recorder).reset(recorder, **arguments)


class RewardTap:
    """Stands in for the ``step`` of a vector's recorder, and notes the rewards that it sees.

    Its own sums cannot be used, since some releases lose count in some autoreset modes.
    """

    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder
        self.rewards = np.zeros(0)

    def __call__(self, actions: Any) -> Any:
        result = type(self._recorder).step(self._recorder, actions)
        self.rewards = checks.numeric("rewards", result[1]).flatten()
        return result


def tapped_rewards(envs: Any) -> RewardTap | None:
    """Return a tap on the recorder around a vector, if there is one."""
    if (recorder := _recorder_of(envs)) is None:
        return None
    recorder.step = RewardTap(recorder)
    return recorder.step


def _tap_resets(env: Any) -> bool:
    if (recorder := _recorder_of(env)) is not None:
        recorder.reset = _ResetTap(recorder)
    return recorder is not None


def _recorded_total(env: Any) -> float | None:
    """Return the return of the recorder's episode, if it has been reset since the last call."""
    tap = _recorder_of(env).reset
    total, tap.total = tap.total, None
    return total


class Scorekeeper:
    """Turns the episodes of environments, which have been reset, into those of their recorders."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._is_recorded = members.map(_tap_resets)
        self._unreset: dict[int, Episode | None] = {}  # These await their reset. None is scored.
        self._earlier: dict[int, Episode] = {}  # These join the parts of a recorder's episode.

    def whole(self, ended: Mapping[int, Episode], resetting: Collection[int]) -> dict[int, Episode]:
        """Return the whole episodes that are known by now. An aborted one has no more parts."""
        if not ((ended or self._unreset) and any(self._is_recorded)):
            return dict(ended)
        whole = {}
        for env, part in ended.items():
            record = part.info.get("episode")
            if not self._is_recorded[env]:
                whole[env] = part
            elif env in resetting and isinstance(record, Mapping) and "r" in record:
                # The recorder has ended its own, so this need not wait for the next batch.
                whole[env] = self._completed(env, part, reward_of(record["r"]))
                self._unreset[env] = None
            else:
                self._unreset[env] = part

        envs = [env for env in self._unreset if env not in resetting]
        for env, total in zip(envs, self._members.map(_recorded_total, envs), strict=True):
            if (last := self._unreset.pop(env)) is None:
                continue
            if total is None and not last.is_aborted:
                self._earlier[env] = self._completed(env, last, 0.0)
            else:
                whole[env] = self._completed(env, last, last.total if total is None else total)
        return whole

    def _completed(self, env: int, last: Episode, total: float) -> Episode:
        """An episode whose own return is not finite keeps that."""
        earlier = self._earlier.pop(env, None) or last._replace(length=0, sums={})
        return last._replace(
            total=total if math.isfinite(last.total) else last.total,
            length=earlier.length + last.length,
            sums=with_sums(earlier.sums, last.sums, last.sums),
        )
