"""When an environment resets itself, and where it then leaves an episode's final observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import warn
from .nested import map_nested
from .wrappers import find_wrapper, is_vector

_MODES = ("NextStep", "SameStep", "Disabled")
# These are the keys of Gymnasium, of its releases before 1.0, and of Stable-Baselines3.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


def reset_rows(mode: str | None, after_end: Array) -> Array:
    """Say which rows only reset an environment, from which rows come after an episode's end.

    Without a mode, such a row could as well be an episode's first step.
    """
    if mode is None and after_end.any():
        raise ValueError(
            "a row begins where an episode has just ended, and the autoreset mode is not declared. "
            'Pass autoreset_mode="NextStep" if that row only resets the environment, as in '
            'Gymnasium\'s vectors; autoreset_mode="SameStep" if the step that ends an episode also '
            'resets; or autoreset_mode="Disabled" if you reset, or nothing does. A vector '
            "environment may declare it in its metadata['autoreset_mode']"
        )
    return after_end & (mode == "NextStep")


def mode_of(envs: Any, given: Any) -> str | None:
    """Return one of Gymnasium's modes, or "StableBaselines" for a VecEnv, whose steps differ.

    It is None for a simulator that declares no mode.
    """
    if not (is_vector(envs) or hasattr(envs, "step")):
        raise TypeError(f"envs must be a Gymnasium environment or a VecEnv, got {envs!r}")
    mode = checked_mode(given)
    if _is_vec_env(envs):
        if mode not in (None, "SameStep"):
            raise ValueError(f"autoreset_mode must be 'SameStep' for a VecEnv, got {given!r}")
        return "StableBaselines"
    return mode or declared_mode(envs) or (None if is_vector(envs) else "Disabled")


def checked_mode(mode: Any) -> str | None:
    if mode is None:
        return None
    return checks.choice("autoreset_mode", getattr(mode, "value", mode), _MODES)


def declared_mode(envs: Any) -> str | None:
    """Return the mode that a vector environment or an Autoreset wrapper has. Others have none."""
    if _is_vec_env(envs):
        return "SameStep"
    if not is_vector(envs):
        return "NextStep" if find_wrapper(envs, "Autoreset") else None
    # The attribute comes first, since vector environments of one class can share their metadata.
    mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
    return checked_mode(mode or (getattr(envs, "metadata", None) or {}).get("autoreset_mode"))


def _is_vec_env(envs: Any) -> bool:
    return hasattr(envs, "step_wait") and not hasattr(envs, "single_observation_space")


class FinalObservations:
    """Finds the final observations under same-step autoreset, and warns once if there are none."""

    _has_warned = False

    def of(self, info: Any, env: int | None, last: Any) -> Any:
        """Return a copy of the one in a step's info, or else the ``last`` observation before it.

        ``env`` is None for a single environment.
        """
        if isinstance(info, list | tuple) and env is not None:
            return self.of(info[env], None, last)
        final = _final_entry(info)
        if final is not None and env is not None:
            final = _one_of_batch(final, env, last)
        if final is not None:
            return map_nested(lambda _, a: np.array(checks.numeric("final_obs", a)), last, final)
        if not self._has_warned:
            self._has_warned = True
            warn(
                "an episode ended, but the step's info has no final observation (final_obs), so "
                "the last observation stands in for it, here and from now on"
            )
        return last


def has_final_observation(info: Any) -> bool:
    infos = info if isinstance(info, list | tuple) else [info]
    return any(_final_entry(each) is not None for each in infos)


def _final_entry(info: Any) -> Any:
    if isinstance(info, Mapping):
        for key in _FINAL_KEYS:
            if info.get(key) is not None:
                return info[key]
    return None


def _one_of_batch(batch: Any, env: int, like: Any) -> Any:
    """Return one environment's observation, from a list of them or from a batch of each part."""
    if isinstance(batch, Mapping) or (isinstance(batch, tuple) and isinstance(like, tuple)):
        return map_nested(lambda _, part: part[env], like, batch)
    return batch[env]
