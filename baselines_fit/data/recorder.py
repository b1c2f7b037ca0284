"""From a trainer's steps, in one environment or in many at once, to paths and back."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..envs.autoreset import FinalObservations, has_final_observation, mode_of, reset_rows
from ..envs.collector import Rollout
from ..envs.nested import map_nested, named_leaves
from ..envs.wrappers import is_vector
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
# In these modes a step that ends an episode gives its final observation. None is not yet known.
_SHOWING_FINALS = ("NextStep", "Disabled", None)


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
    """Records the steps of your own training loop, and turns them into paths for a baseline.

    Call `reset` once, `add` after each step, and `take` when a batch is complete::

        recorder = PathRecorder(envs)
        recorder.reset(envs.reset()[0])
        for _ in range(128):
            actions = envs.action_space.sample()
            recorder.add(actions, *envs.step(actions))
        paths = recorder.take()

    Where the environment does not reset itself, pass what each ``envs.reset`` gives to `reset`.

    Args:
        envs: A Gymnasium environment, single or vector, a Stable-Baselines3 VecEnv, or a batched
            simulator with ``num_envs`` whose step gives Gymnasium's five results.
        autoreset_mode: "NextStep", "SameStep" or "Disabled", for environments that do not
            declare when they reset.
    """

    @cached_property
    def _finals(self) -> FinalObservations:
        return FinalObservations()

    def __init__(self, envs: Any, *, autoreset_mode: Any = None) -> None:
        self._mode = mode_of(envs, autoreset_mode)
        self._single = not is_vector(envs)
        self._count = 1 if self._single else int(envs.num_envs)
        space = getattr(envs, "observation_space", ())
        self._space_is_no_tuple = not isinstance(getattr(space, "spaces", space), tuple)
        self._current: Any = None  # These are the observations that the next step starts from.
        self._rows: list[dict[str, Any]] = []
        self._pieces: list[_Piece] = []
        # Each environment's open piece begins at this row, and at this step of its episode.
        self._starts = [0] * self._count
        self._first_steps = [0] * self._count
        self._ended: set[int] = set()  # These await their reset.

    def reset(self, observations: Any, mask: Any = None) -> None:
        """Start new episodes. One that was still going on is cut.

        Args:
            observations: The observations that ``envs.reset`` gave, for all environments.
            mask: A flag for each environment that was reset. Without it all restart, unless some
                episodes have just ended: then an environment whose observation is unchanged
                goes on, as it does after Gymnasium's ``reset_mask``.
        """
        if (
            isinstance(observations, tuple)
            and self._space_is_no_tuple
            and isinstance(observations[-1], dict)
        ):
            observations = observations[0]  # The caller passed on the reset's info too.
        new = self._copied("observations", observations)
        if mask is not None and np.shape(mask) != (self._count,):
            raise ValueError(f"mask must have shape ({self._count},), got {np.shape(mask)}")
        if self._current is not None:
            for env in range(self._count):
                if self._restarts(env, new, mask):
                    self._cut(env)
                    self._first_steps[env] = 0
        self._ended = {env for env in self._ended if mask is not None and not mask[env]}
        self._current = new

    def add(self, actions: Any, *step: Any, **extras: Any) -> None:
        """Record one step, as in ``recorder.add(actions, *envs.step(actions))``.

        Everything is copied, so the caller may reuse its arrays.

        Args:
            actions: The actions that were taken.
            *step: All that ``envs.step`` returned.
            **extras: Further values of this step, such as log-probabilities, with the
                environments first. Each becomes a key of the paths, and every step of a take
                must have the same ones.
        """
        if self._current is None or (self._ended and self._mode == "Disabled"):
            raise ValueError(
                "an episode has not begun: pass what envs.reset gives to recorder.reset"
            )
        observations, rewards, terminated, dones, info = self._unpacked(step)
        ended = np.flatnonzero(dones).tolist()
        self._check_extras(extras)
        row = {"observations": self._current}
        for key, value in {"actions": actions, "rewards": rewards, **extras}.items():
            row[key] = self._copied(key, value)
        following = self._copied("observations", observations)
        after_end = np.zeros(self._count, bool)
        after_end[list(self._ended)] = True
        resets = reset_rows(self._mode, after_end)
        # An info that holds the final observation says that the step has reset.
        mode = self._mode or ("SameStep" if ended and has_final_observation(info) else None)
        finals = {env: self._final(env, following, info, mode) for env in ended if not resets[env]}

        # Nothing is kept until here, so a step that is refused leaves no trace.
        self._rows.append(row)
        for env in np.flatnonzero(resets).tolist():  # Their actions were ignored.
            self._starts[env] = len(self._rows)
        for env, final in finals.items():
            self._close(env, final, terminated=bool(terminated[env]), cut=False)
            self._first_steps[env] = 0
        self._mode = mode
        self._ended = set(finals) if mode in _SHOWING_FINALS else set()
        self._current = following

    def take(self) -> list[Path]:
        """Return the paths since the last take, and forget their steps.

        A path has ``observations``, ``actions``, ``rewards``, ``steps`` and the extras, each with
        time first. It also has ``terminated``, ``cut``, ``final_observation``, and ``grid`` for
        `to_grid`. An unfinished episode has ``cut`` true, and goes on in the next take.
        """
        if not self._rows:
            return []
        for env in range(self._count):
            self._cut(env)
        rows = self._rows
        pieces = sorted(self._pieces, key=lambda piece: (piece.env, piece.start))
        self._rows = []
        self._pieces = []
        self._starts = [0] * self._count
        grid = map_nested(lambda *steps: np.array(steps), *rows)
        return [_path(grid, piece, (len(rows), self._count)) for piece in pieces]

    def _restarts(self, env: int, new_observations: Any, mask: Any) -> bool:
        """Return whether a reset begins a new episode in this environment."""
        if mask is not None:
            return bool(mask[env])
        if env in self._ended or not self._ended:
            return True
        old = named_leaves(self._current, "")
        return not all(
            np.array_equal(new[env], old[name][env], equal_nan=True)
            for name, new in named_leaves(new_observations, "").items()
        )

    def _check_extras(self, extras: Mapping[str, Any]) -> None:
        expected = self._rows[0].keys() - _OWN_KEYS if self._rows else extras.keys()
        if extras.keys() & _OWN_KEYS or extras.keys() != expected:
            raise ValueError(
                f"extras must be the same at each step, and none of {sorted(_OWN_KEYS)}, "
                f"got {list(extras)}"
            )

    def _cut(self, env: int) -> None:
        self._close(env, _of_env(self._current, env), terminated=False, cut=True)

    def _close(self, env: int, final: Any, *, terminated: bool, cut: bool) -> None:
        """End an environment's open piece after the latest row, and open its next."""
        start = self._starts[env]
        stop = len(self._rows)
        first_step = self._first_steps[env]
        if stop > start:
            self._pieces.append(_Piece(env, start, stop, first_step, terminated, cut, final))
        self._starts[env] = stop
        self._first_steps[env] = first_step + stop - start

    def _unpacked(self, step: tuple[Any, ...]) -> tuple[Any, Any, Any, Any, Any]:
        """Return any kind of step as its observations, rewards, terminated, dones and info.

        An environment's ``terminated`` counts only if it is done.
        """
        expected = 4 if self._mode == "StableBaselines" else 5
        if len(step) != expected:
            raise TypeError(
                f"add takes the actions and the {expected} results of step, got {len(step)}"
            )
        if self._mode == "StableBaselines":
            observations, rewards, dones, info = step
            terminated = [not own.get("TimeLimit.truncated", False) for own in info]
            return observations, rewards, terminated, dones, info
        observations, rewards, terminated, truncated, info = step
        if self._single:
            return observations, rewards, [terminated], [bool(terminated or truncated)], info
        terminated = self._copied("terminated", terminated)
        dones = np.logical_or(terminated, self._copied("truncated", truncated))
        return observations, rewards, terminated, dones, info

    def _final(self, env: int, following: Any, info: Any, mode: str | None) -> Any:
        """Return the observation that ended an environment's episode."""
        if mode in _SHOWING_FINALS:
            return _of_env(following, env)
        return self._finals.of(info, None if self._single else env, _of_env(self._current, env))

    def _copied(self, name: str, value: Any) -> Any:
        """Return a copy whose first axis is the environments, even if there is only one."""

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


def paths_of(steps: Rollout) -> list[Path]:
    """Cut a collector's steps into the paths that a recorder would give."""
    grid = {"observations": steps.observations, "actions": steps.actions, "rewards": steps.rewards}
    if steps.masks is not None:
        grid["masks"] = steps.masks
    ended = steps.terminated | steps.truncated
    pieces = []
    for env, first_step in enumerate(steps.first_steps.tolist()):
        rows = np.flatnonzero(steps.valid[:, env])
        for run in filter(len, np.split(rows, np.flatnonzero(ended[rows, env]) + 1)):
            last = run[-1], env
            final = _of_env(steps.next_observations, last)
            flags = bool(steps.terminated[last]), not ended[last]
            pieces.append(_Piece(env, int(run[0]), int(run[-1]) + 1, first_step, *flags, final))
            first_step = 0
    return [_path(grid, piece, steps.valid.shape) for piece in pieces]


def _of_env(batch: Any, env: Any) -> Any:
    return map_nested(lambda array: array[env].copy(), batch)


def _path(grid: Mapping[str, Any], piece: _Piece, shape: tuple[int, ...]) -> Path:
    return {
        **map_nested(lambda array: array[piece.start : piece.stop, piece.env].copy(), grid),
        "steps": piece.first_step + np.arange(piece.stop - piece.start),
        "terminated": piece.terminated,
        "cut": piece.cut,
        "final_observation": piece.final_observation,
        "grid": np.array([piece.start, piece.env, *shape]),
    }


def to_grid(paths: Any, key: str) -> tuple[Any, Array]:
    """Arrange one entry of recorded paths in the order in which the steps were taken.

    Args:
        paths: The paths that one call of `PathRecorder.take` gave.
        key: An entry with a value for each step, such as "advantages".

    Returns:
        ``(grid, valid)``. The grid's first axes are (steps, envs); for an entry that is a dict
        or tuple of arrays it is one too. ``valid`` has shape (steps, envs). It is false at steps
        that only reset an environment, where the grid holds 0, and at steps that
        `add_advantages` marked as not valid.
    """
    paths = listed(paths)
    shape, regions = _regions(paths)
    valid = np.zeros(shape, bool)
    filled = np.zeros(shape, bool)
    for path, region in zip(paths, regions, strict=True):
        if filled[region].any():
            raise ValueError("paths must be those of one take, but two of them overlap")
        valid[region] = path.get("valid", True)
        filled[region] = True

    def arranged(*parts: Any) -> Array:
        arrays = [checks.numeric(key, part) for part in parts]
        for array, path in zip(arrays, paths, strict=True):
            if array.shape[:1] != path["rewards"].shape[:1]:
                raise ValueError(f"key must name an entry with a value for each step, got {key!r}")
        dtype = np.result_type(*{array.dtype for array in arrays})
        grid = np.zeros(shape + arrays[0].shape[1:], dtype)
        for array, region in zip(arrays, regions, strict=True):
            grid[region] = array
        return grid

    entries = [entry(path, key, f"paths[{number}]") for number, path in enumerate(paths)]
    return map_nested(arranged, *entries), valid


def _regions(paths: list[Path]) -> tuple[tuple[int, int], list[tuple[slice, int]]]:
    """Return the shape of the paths' grid, and the index of each path's steps within it."""
    shapes = set()
    regions = []
    for number, path in enumerate(paths):
        name = f"paths[{number}], which must come from a PathRecorder,"
        start, env, steps, envs = entry(path, "grid", name)
        shapes.add((steps, envs))
        regions.append((slice(start, start + len(path["rewards"])), env))
    if len(shapes) != 1:
        raise ValueError(f"paths must be those of one take, got {len(paths)} that are not")
    return shapes.pop(), regions
