"""When an environment resets itself, and where it then leaves an episode's final observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import checks
from ..errors import warn
from .nested import map_nested

_MODES = ("NextStep", "SameStep", "Disabled")
# These are the keys of Gymnasium, of its releases before 1.0, and of Stable-Baselines3.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


def mode_of(envs: Any, given: Any) -> str:
    """Return one of Gymnasium's modes, or "StableBaselines" for a VecEnv, whose steps differ."""
    if not (hasattr(envs, "num_envs") or hasattr(envs, "step")):
        raise TypeError(f"envs must be a Gymnasium environment or a VecEnv, got {envs!r}")
    mode = None if given is None else _checked(given)
    if hasattr(envs, "step_wait") and not hasattr(envs, "single_observation_space"):
        if mode not in (None, "SameStep"):
            raise ValueError(f"autoreset_mode must be 'SameStep' for a VecEnv, got {given!r}")
        return "StableBaselines"
    return mode or _declared_mode(envs)


def _checked(mode: Any) -> str:
    return checks.choice("autoreset_mode", getattr(mode, "value", mode), _MODES)


def _declared_mode(envs: Any) -> str:
    if not hasattr(envs, "num_envs"):
        wrapper = envs
        while wrapper is not None and type(wrapper).__name__ != "Autoreset":
            wrapper = getattr(wrapper, "env", None)
        return "Disabled" if wrapper is None else "NextStep"
    # The attribute comes first, since vector environments of one class can share their metadata.
    mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
    mode = mode or (getattr(envs, "metadata", None) or {}).get("autoreset_mode")
    if mode is None:
        warn(
            "these environments do not declare when they reset, so the recorder assumes that it "
            "is on the step after an episode's last; if step itself resets them, pass "
            'autoreset_mode="SameStep", and otherwise "NextStep" or "Disabled"'
        )
        return "NextStep"
    return _checked(mode)


def final_observation(info: Any, env: int | None, like: Any) -> Any:
    """Return a copy of an environment's final observation from a step's info, or else None.

    ``like`` is one observation, and ``env`` is None for a single environment.
    """
    if isinstance(info, list | tuple) and env is not None:
        return final_observation(info[env], None, like)
    final = _final_entry(info)
    if final is not None and env is not None:
        final = _one_of_batch(final, env, like)
    if final is None:
        return None
    return map_nested(lambda _, part: np.array(checks.numeric("final_obs", part)), like, final)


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
