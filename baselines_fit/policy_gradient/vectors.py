"""Gymnasium's vector environments, which step and reset themselves and cannot be replayed."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..paths.autoreset import declared_mode, has_final_observation, reset_rows
from ..paths.path import Path
from ..paths.recorder import PathRecorder
from ..paths.wrappers import find_wrapper, is_a
from ..randomness import generator_state, restored_generator
from .masks import INFO_KEY, METHOD, checked_masks, mask_in, mask_method
from .policy import Policy
from .scoring import Ended, kept
from .seeding import seed_globals


class VectorEpisodes:
    """Steps a vector environment in any autoreset mode, and follows its episodes and masks."""

    def __init__(self, envs: Any, seed: int, recorder: PathRecorder | None = None) -> None:
        self._envs = envs
        self._recorder = recorder
        self._mode = declared_mode(envs)
        self._mask_method = mask_method(envs) or _method_of_each(envs)
        self._totals = np.zeros(envs.num_envs)
        self._lengths = np.zeros(envs.num_envs, np.int64)
        self.resetting = np.zeros(envs.num_envs, bool)  # The next step only resets these.
        # Gymnasium's recorder of a vector forgets all episodes when any is reset by hand.
        has_outer_recorder = find_wrapper(envs, "RecordEpisodeStatistics") is not None
        self._trusts_records = not (has_outer_recorder and self._mode == "Disabled")
        self._is_recorded = False  # Whether a wrapper has been seen to record the episodes.
        self.observations, self._info = envs.reset(seed=seed)
        self._reset: tuple[Array, Any] | None = None  # Those just reset by hand, and their info.
        if recorder is not None:
            recorder.reset(self.observations)

    @property
    def has_masks(self) -> bool:
        infos = self._info if isinstance(self._info, list | tuple) else [self._info]
        return self._mask_method is not None or any(mask_in(each) is not None for each in infos)

    def masks(self, policy: Policy) -> Array | None:
        """Return the masks of the next actions, if the policy takes them."""
        if not policy.takes_masks:
            return None
        count = self._envs.num_envs
        if self._mask_method is not None:
            given = list(self._mask_method())
        else:
            given = _masks_in(self._info, count)
            if self._reset is not None:
                done, new = self._reset[0], _masks_in(self._reset[1], count)
                given = [new[env] if done[env] else old for env, old in enumerate(given)]
        for env in np.flatnonzero(self.resetting):  # Their actions are ignored.
            given[env] = np.ones(policy.actions.width, bool)

        def place(env: int) -> str:
            return f"at step {self._lengths[env]} of an episode in environment {env}"

        return checked_masks(policy.actions, given, place)

    def step(self, policy: Policy, actions: Array, masks: Array | None) -> dict[int, Ended]:
        """Take actions as the policy keeps them. Return the episodes that end, by environment."""
        self.observations, *columns, info = self._envs.step(policy.actions.for_environment(actions))
        rewards, terminated, truncated = (
            checks.numeric(name, column).reshape(len(actions))
            for name, column in zip(("rewards", "terminated", "truncated"), columns, strict=True)
        )
        if self._recorder is not None:
            step = self.observations, rewards, terminated, truncated, info
            self._recorder.add(actions, *step, **({} if masks is None else {"masks": masks}))
        is_step = ~self.resetting
        self._totals[is_step] += rewards[is_step]
        self._lengths += is_step
        done = np.logical_or(terminated, truncated) & is_step
        ended = {env: self._ended(env, info) for env in np.flatnonzero(done).tolist()}
        self._totals[done] = self._lengths[done] = 0

        if self._mode is None and has_final_observation(info):
            self._mode = "SameStep"
        self.resetting = reset_rows(self._mode, after_end=done)  # These are the next rows.
        self._info, self._reset = info, None
        if self._mode == "Disabled" and ended:
            self.observations, info = self._envs.reset(options={"reset_mask": done.copy()})
            self._reset = done, info
            if self._recorder is not None:
                self._recorder.reset(self.observations, done)
        return {env: episode for env, episode in ended.items() if episode is not None}

    def _ended(self, env: int, infos: Any) -> Ended | None:
        """As for one environment, a recorder's episodes count, and None is a part of one."""
        info = _entry(infos, env)
        if isinstance(final := info.get("final_info"), Mapping):
            # The outer entries are the reset's, but for those of a wrapper around the vector.
            info = {**final, "episode": final.get("episode", info.get("episode"))}
        record = info.get("episode")
        if self._trusts_records and isinstance(record, Mapping) and {"r", "l"} <= record.keys():
            self._is_recorded = True
            return Ended(float(record["r"]), int(record["l"]), kept(info))
        if self._is_recorded:
            return None
        return Ended(float(self._totals[env]), int(self._lengths[env]), kept(info))


class VectorSampler:
    """A `Sampler` for a vector environment. A resumed run begins new episodes."""

    policy: Policy

    def __init__(self, envs: Any, rng: np.random.Generator) -> None:
        self._envs = envs
        self._rng = rng
        self._begin()

    def _begin(self) -> None:
        self._recorder = PathRecorder(self._envs)
        self._episodes = VectorEpisodes(self._envs, self._new_seed(), self._recorder)

    def _new_seed(self) -> int:
        return int(self._rng.integers(2**31 - self._envs.num_envs))

    @property
    def has_masks(self) -> bool:
        return self._episodes.has_masks

    def masks(self) -> Array | None:
        return self._episodes.masks(self.policy)

    def collect(self, steps: int, noise: Any = None) -> tuple[list[Path], list[Ended]]:
        """The environments must divide the steps. One that only resets counts, unless all do."""
        draw = self.policy.drawing(noise or self._rng)
        finished: list[Ended] = []
        seed_globals([self._new_seed()])
        while steps > 0:
            steps -= 0 if self._episodes.resetting.all() else self._envs.num_envs
            masks = self.masks()
            actions, _ = draw(self._episodes.observations, masks)
            finished += self._episodes.step(self.policy, actions, masks).values()
        return self._recorder.take(), [each for each in finished if math.isfinite(each.total)]

    def state_dict(self) -> dict[str, Array]:
        return {"generator": generator_state(self._rng)}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._rng = restored_generator(state["generator"])
        self._begin()


def _method_of_each(envs: Any) -> Any:
    """Return a function that asks each environment of the vector for its mask, if they have one."""
    inner = getattr(envs, "unwrapped", envs)
    if is_a(inner, "SyncVectorEnv", "AsyncVectorEnv") and all(
        inner.call("has_wrapper_attr", METHOD)
    ):
        return partial(inner.call, METHOD)
    return None


def _masks_in(infos: Any, count: int) -> list[Any]:
    if isinstance(infos, list | tuple):
        return list(map(mask_in, infos))
    if mask_in(infos) is None:
        return [None] * count
    masks, present = infos[INFO_KEY], infos.get(f"_{INFO_KEY}", [True] * count)
    if isinstance(masks, tuple) and np.ndim(masks[0]) == 2:  # It has a batch for each part.
        masks = list(zip(*masks, strict=True))
    if len(masks) != count or isinstance(masks, Mapping):
        raise ValueError(f"info[{INFO_KEY!r}] must have a mask for each of {count} environments")
    return [mask if has else None for mask, has in zip(masks, present, strict=True)]


def _entry(infos: Any, env: int) -> dict[str, Any]:
    """Return one environment's info. Beside each key, ``_key`` may say which ones have it."""
    if isinstance(infos, list | tuple):
        return dict(infos[env])
    own: dict[str, Any] = {}
    for key, values in infos.items():
        if f"_{key}" in infos and not infos[f"_{key}"][env]:
            continue
        if isinstance(values, Mapping):
            own[key] = _entry(values, env)
        elif getattr(values, "ndim", 0) or isinstance(values, list):
            own[key] = values[env] if env < len(values) else None
    return own
