"""Turns a trainer's steps, taken in one environment or in many at once, into paths."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import warn
from .autoreset import final_observation, mode_of
from .nested import map_nested
from .path import Path, entry, listed

_OWN_KEYS = {
    "observations",
    "actions",
    "rewards",
    "steps",
    "terminated",
    "final_observation",
    "cut",
    "grid",
}


class _Piece(NamedTuple):
    """One environment's rows ``start`` to ``stop`` of the current take."""

    env: int
    start: int
    stop: int
    first_step: int
    terminated: bool
    cut: bool
    final_observation: Any


class PathRecorder:
    """Records a Gymnasium environment, single or vector, or a Stable-Baselines3 VecEnv.

    Where the environment does not reset itself, pass what ``envs.reset`` gives to `reset`.
    ``autoreset_mode`` is "NextStep", "SameStep" or "Disabled", for one that does not declare it.
    """

    _warned_of_finals = False

    def __init__(self, envs: Any, *, autoreset_mode: Any = None) -> None:
        self._mode = mode_of(envs, autoreset_mode)
        self._single = not hasattr(envs, "num_envs")
        self._count = 1 if self._single else int(envs.num_envs)
        space = getattr(envs, "observation_space", ())
        self._space_is_no_tuple = not isinstance(getattr(space, "spaces", space), tuple)
        self._current: Any = None
        self._rows: list[dict[str, Any]] = []
        self._pieces: list[_Piece] = []
        self._starts, self._first_steps = [0] * self._count, [0] * self._count
        self._ended: set[int] = set()  # These await their reset.

    def reset(self, observations: Any, mask: Any = None) -> None:
        """Start new episodes in the environments of ``mask``.

        Without it, all restart; but if some episodes have just ended, an environment whose
        observation is unchanged goes on, as it does after Gymnasium's ``reset_mask``.
        """
        if (
            isinstance(observations, tuple)
            and self._space_is_no_tuple
            and isinstance(observations[-1], dict)
        ):
            observations = observations[0]  # All that `envs.reset()` returned.
        new = self._copied("observations", observations)
        if mask is not None and np.shape(mask) != (self._count,):
            raise ValueError(f"mask must have shape ({self._count},), got {np.shape(mask)}")
        for env in range(self._count):
            if self._current is None or env in self._ended:
                restarts = mask is None or mask[env]
            elif mask is None:
                restarts = not (self._ended and _equal(_of(new, env), _of(self._current, env)))
            else:
                restarts = mask[env]
            if restarts and self._current is not None:
                self._close(env, False, True, _of(self._current, env))
                self._first_steps[env] = 0
        self._ended = set() if mask is None else {env for env in self._ended if not mask[env]}
        self._current = new

    def add(self, actions: Any, *step: Any, **extras: Any) -> None:
        """``recorder.add(actions, *envs.step(actions), **extras)``. Everything is copied."""
        if self._current is None or (self._ended and self._mode == "Disabled"):
            raise ValueError(
                "an episode has not begun: pass what envs.reset gives to recorder.reset"
            )
        observations, rewards, terminated, ends, info = self._unpacked(step)
        if extras.keys() & _OWN_KEYS or (
            self._rows and extras.keys() != self._rows[0].keys() - _OWN_KEYS
        ):
            raise ValueError(
                f"extras must be the same at each step, and none of {sorted(_OWN_KEYS)}, "
                f"got {list(extras)}"
            )
        given = {"actions": actions, "rewards": rewards, **extras}
        row = {key: self._copied(key, value) for key, value in given.items()}
        following = self._copied("observations", observations)
        finals = {env: self._final(env, following, info) for env in ends if env not in self._ended}
        self._rows.append({"observations": self._current, **row})
        for env in self._ended:  # This step only reset it, and ignored its action.
            self._starts[env] = len(self._rows)
        for env, final in finals.items():
            self._close(env, bool(terminated[env]), False, final)
            self._first_steps[env] = 0
        self._ended = set(finals) if self._mode in ("NextStep", "Disabled") else set()
        self._current = following

    def take(self) -> list[Path]:
        """The paths since the last take. Unfinished episodes are cut, and go on in the next."""
        for env in range(self._count if self._rows else 0):
            self._close(env, False, True, _of(self._current, env))
        rows, pieces = self._rows, sorted(self._pieces, key=lambda piece: piece[:2])
        self._rows, self._pieces, self._starts = [], [], [0] * self._count
        grid = map_nested(lambda *steps: np.array(steps), *rows) if rows else {}
        return [_path(grid, piece, (len(rows), self._count)) for piece in pieces]

    def _close(self, env: int, terminated: bool, cut: bool, final: Any) -> None:
        start, stop, first_step = self._starts[env], len(self._rows), self._first_steps[env]
        if stop > start:
            self._pieces.append(_Piece(env, start, stop, first_step, terminated, cut, final))
        self._starts[env], self._first_steps[env] = stop, first_step + stop - start

    def _unpacked(self, step: tuple[Any, ...]) -> tuple[Any, Any, Any, list[int], Any]:
        expected = 4 if self._mode == "StableBaselines" else 5
        if len(step) != expected:
            raise TypeError(
                f"add takes the actions and the {expected} results of step, got {len(step)}"
            )
        if self._mode == "StableBaselines":
            observations, rewards, dones, info = step
            terminated = [not own.get("TimeLimit.truncated", False) for own in info]
            return observations, rewards, terminated, np.flatnonzero(dones).tolist(), info
        observations, rewards, terminated, truncated, info = step
        if self._single:
            return observations, rewards, [terminated], [0] if terminated or truncated else [], info
        terminated = self._copied("terminated", terminated)
        ends = np.flatnonzero(np.logical_or(terminated, self._copied("truncated", truncated)))
        return observations, rewards, terminated, ends.tolist(), info

    def _final(self, env: int, following: Any, info: Any) -> Any:
        """The observation that ended an episode."""
        if self._mode in ("NextStep", "Disabled"):
            return _of(following, env)
        last = _of(self._current, env)
        final = final_observation(info, None if self._single else env, last)
        if final is not None:
            return final
        if not self._warned_of_finals:
            self._warned_of_finals = True
            warn(
                "an episode ended, but the step's info has no final observation (final_obs), so "
                "the last observation stands in for it, here and from now on"
            )
        return last

    def _copied(self, name: str, value: Any) -> Any:
        """A copy with the environments first."""

        def copy(leaf: Any) -> Array:
            array = checks.numeric(name, leaf).copy()
            if self._single:
                return array[None]
            if array.shape[:1] != (self._count,):
                raise ValueError(
                    f"{name} must have {self._count} environments first, got {array.shape}"
                )
            return array

        return copy(value) if type(value) is np.ndarray else map_nested(copy, value)


def _of(batch: Any, env: int) -> Any:
    return map_nested(lambda array: array[env].copy(), batch)


def _equal(first: Any, second: Any) -> bool:
    same: list[bool] = []
    map_nested(lambda a, b: same.append(np.array_equal(a, b, equal_nan=True)), first, second)
    return all(same)


def _path(grid: Mapping[str, Any], piece: _Piece, shape: tuple[int, int]) -> Path:
    return {
        **map_nested(lambda array: array[piece.start : piece.stop, piece.env].copy(), grid),
        "steps": piece.first_step + np.arange(piece.stop - piece.start),
        "terminated": piece.terminated,
        "cut": piece.cut,
        "final_observation": piece.final_observation,
        "grid": np.array([piece.start, piece.env, *shape]),
    }


def to_grid(paths: Any, key: str) -> tuple[Any, Array]:
    """One take's entry in the trainer's (steps, envs) order, and where that is valid.

    Reset steps hold 0. They are not valid, nor are steps that `add_advantages` marked.
    """
    paths = listed(paths)
    places = [
        entry(path, "grid", f"paths[{i}], which must come from a PathRecorder,")
        for i, path in enumerate(paths)
    ]
    if len({tuple(place[2:]) for place in places}) != 1:
        raise ValueError(f"paths must be those of one take, got {len(paths)} that are not")
    cells = [
        (slice(start, start + len(p["rewards"])), env)
        for p, (start, env, *_) in zip(paths, places, strict=True)
    ]
    valid, filled = np.zeros((2, *places[0][2:]), bool)
    for path, cell in zip(paths, cells, strict=True):
        if filled[cell].any():
            raise ValueError("paths must be those of one take, but two of them overlap")
        valid[cell], filled[cell] = path.get("valid", True), True

    def arranged(*parts: Any) -> Array:
        arrays = [checks.numeric(key, part) for part in parts]
        if any(a.shape[:1] != p["rewards"].shape[:1] for a, p in zip(arrays, paths, strict=True)):
            raise ValueError(f"key must name an entry with a value for each step, got {key!r}")
        grid = np.zeros(
            valid.shape + arrays[0].shape[1:], np.result_type(*{a.dtype for a in arrays})
        )
        for array, cell in zip(arrays, cells, strict=True):
            grid[cell] = array
        return grid

    return map_nested(arranged, *(entry(p, key, f"paths[{i}]") for i, p in enumerate(paths))), valid
