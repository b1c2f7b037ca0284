"""A user's vector environment, in any autoreset mode. A resumed run begins new episodes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from . import spaces
from .actions import Actions
from .autoreset import FinalObservations, declared_mode, has_final_observation, reset_rows
from .base import Envs, Outcome
from .masks import held_mask, holds_mask, masks_in
from .nested import map_nested
from .scoring import Episode, copied_info, tapped_rewards, with_sums
from .seeding import seed_member, seed_spaces
from .wrappers import Members


class Vector(Envs):
    def __init__(self, envs: Any, seeds: Callable[[], int | None], summed: Sequence[str]) -> None:
        super().__init__(envs, envs.num_envs, Members(envs), summed)
        self._seeds = seeds
        self._mode = declared_mode(envs)
        self._tap = tapped_rewards(envs)
        self._finals = FinalObservations()
        self._begin()

    def _begin(self) -> None:
        # Each member gets the next seed, and a simulator may take only 32 signed bits.
        seed = (self._seeds() or 0) % (2**31 - self.count)
        self.members.map(seed_member, None, range(seed, seed + self.members.count))
        seed_spaces(self.env, seed + self.count)
        observations, self._info = self.env.reset(seed=seed)
        self.observations = self._copied(observations)
        self._reset_by_hand: tuple[list[int], Any] = [], None  # These are its members and info.
        self._totals = np.zeros(self.count)
        self._sums: list[dict[str, float]] = [{} for _ in range(self.count)]
        self.lengths = np.zeros(self.count, np.int64)
        self.resetting = []

    def recorded_members(self) -> Members:
        """A recorder around the vector is the outermost, and so the one that counts."""
        return self.members if self._tap is None else Members([])

    def held_masks(self) -> list[Any] | None:
        return list(held_mask(self.env)) if holds_mask(self.env) else super().held_masks()

    def info_masks(self) -> list[Any]:
        masks = masks_in(self._info, self.count)
        envs, info = self._reset_by_hand
        after_reset = masks_in(info, self.count)
        for env in envs:
            masks[env] = after_reset[env]
        return masks

    def place(self, env: int) -> str:
        return f"at step {self.lengths[env]} of an episode in environment {env}"

    def seed_material(self) -> list[int]:
        return [self._seeds() or 0]

    def step(self, space: Actions, actions: Array, count: int, abort: Collection[int]) -> Outcome:
        """All the environments step, and no episode can be cut."""
        observations, *columns, info = self.env.step(space.for_environment(actions))
        rewards, terminated, truncated = (
            checks.numeric(name, column).reshape(self.count)
            for name, column in zip(("rewards", "terminated", "truncated"), columns, strict=True)
        )
        is_step = np.ones(self.count, bool)
        is_step[self.resetting] = False
        self._totals[is_step] += (rewards if self._tap is None else self._tap.rewards)[is_step]
        self.lengths = self.lengths + is_step
        done = np.logical_or(terminated, truncated) & is_step
        ended = {env: self._ended(env, terminated, info) for env in np.flatnonzero(done).tolist()}
        self._totals[done] = self.lengths[done] = 0
        if self.summed:
            self._add_sums(info, np.flatnonzero(is_step & ~done).tolist())

        before, idle = self.observations, self.resetting
        following = self.observations = self._copied(observations)
        self._info, self._reset_by_hand = info, ([], None)
        if self._mode is None and has_final_observation(info):
            self._mode = "SameStep"
        self.resetting = np.flatnonzero(reset_rows(self._mode, after_end=done)).tolist()
        envs = list(ended)
        if envs and self._mode == "SameStep":
            finals = (self._finals.of(info, env, _rows(before, env)) for env in envs)
            following = _patched(following, envs, map_nested(lambda *a: np.array(a), *finals))
        elif envs and self._mode == "NextStep":
            # The policy is asked in vain, and a final observation need not lie in the space.
            self.observations = _patched(following, envs, _rows(before, envs))
        elif envs and self._mode == "Disabled":
            # The others keep theirs, which a wrapper with noise would give differently now.
            observations, info = self.env.reset(options={"reset_mask": done})
            self.observations = _patched(following, envs, _rows(self._copied(observations), envs))
            self._reset_by_hand = envs, info
        return Outcome(following, rewards.tolist(), ended, idle)

    def _ended(self, env: int, terminated: Array, infos: Any) -> Episode:
        info = _entry(infos, env)
        if isinstance(final := info.get("final_info"), Mapping):  # The others are the reset's.
            info = dict(final)
        total, length = float(self._totals[env]), int(self.lengths[env])
        sums, self._sums[env] = with_sums(self._sums[env], info, self.summed), {}
        return Episode(total, length, bool(terminated[env]), copied_info(info), sums=sums)

    def _add_sums(self, infos: Any, envs: list[int]) -> None:
        if isinstance(infos, Mapping):  # The other keys may be many.
            wanted = {*self.summed, *(f"_{key}" for key in self.summed)}
            infos = {key: infos[key] for key in wanted & infos.keys()}
        for env in envs:
            self._sums[env] = with_sums(self._sums[env], _entry(infos, env), self.summed)

    def _copied(self, observations: Any) -> Any:
        return map_nested(np.array, spaces.as_arrays(self.space, observations, "observations"))

    def load_state_dict(self, space: Actions, state: Mapping[str, Array]) -> None:
        self._begin()


def _rows(observations: Any, envs: int | list[int]) -> Any:
    return map_nested(itemgetter(envs), observations)


def _patched(observations: Any, envs: list[int], rows: Any) -> Any:
    """Return a copy of the observations, with these rows for these environments."""

    def patched(part: Array, own: Array) -> Array:
        part = part.astype(np.result_type(part, own))
        part[envs] = own
        return part

    return map_nested(patched, observations, rows)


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
