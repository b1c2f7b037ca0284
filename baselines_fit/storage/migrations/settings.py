"""Brings the settings of earlier releases up to date: those of runs, and those of policies."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...checks import Array

# For each command, what a run that does not record a setting ran with. These never follow a
# default. A setting that only a newer algorithm has needs no entry.
FORMER_SETTINGS: dict[str, dict[str, Any]] = {
    "train": {
        "env_kwargs": {},
        "wrappers": [],
        "masks": False,
        "algo": "trpo",
        "baseline": "value",
        "baseline_args": {},
        "discount": 0.99,
        "steps": 4000,
        "envs": 1,
        "gae_lambda": 0.95,
        "hidden_sizes": [64, 64],
        "init_std": 1.0,
        "entropy": 0.0,
        "learning_rate": 0.01,
        "clip": 0.2,
        "epochs": 10,
        "minibatch": "auto",
        "target_kl": 0.03,
        "step_size": 0.05,
        "trace_lambda": 0.6,
        "hindsight": False,
        "privileged": [],
        "log_info": [],
        "tags": {},
        "workers": 1,
    },
    "fit": {
        "baseline": "value",
        "discount": 0.99,
        "time_limit": 10**12,
        "learning_rate": 3e-3,
        "calibrate": False,
        "ignore": [],
        "workers": 1,
    },
}
_OF_THE_POLICY = ("convolutions", "wide_actions", "critic_sizes")  # Its own file now says these.
_WIDE = 1e6  # The first policies took an action with such a bound in its own units.


def migrated_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings as this release would have recorded them."""
    settings = FORMER_SETTINGS.get(str(recorded.get("command")), {}) | dict(recorded)
    if recorded.get("command") != "train":
        return settings
    # Before there were baseline_args, the critic did not follow the policy's widths.
    had_critic = settings["baseline"] in ("critic", "Critic")
    if had_critic and "baseline_args" not in recorded and settings["hidden_sizes"] != [64, 64]:
        settings["baseline_args"] = {"hidden_sizes": [64, 64]}
    # An AsyncVectorEnv was itself described, in place of its members.
    described = json.dumps(settings.get("environment"))
    if '"AsyncVectorEnv"' in described or '"vectorization_mode": "async"' in described:
        del settings["environment"]
    return {name: value for name, value in settings.items() if name not in _OF_THE_POLICY}


def migrated_arguments(kind: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored model's arguments as its constructor now takes them.

    A policy had every algorithm's settings, and two flags in place of its ``action_units``. Its
    first std is of no more use.
    """
    if kind != "Policy" or "action_units" in arguments:
        return dict(arguments)
    dropped = ("convolutions", "open_unit", "init_std")
    kept = {k: v for k, v in arguments.items() if v is not None and k not in dropped}
    return kept | {"action_units": _units(arguments["action_space"], arguments.get("open_unit"))}


def _units(space: Mapping[str, Any], open_unit: float | None) -> list[list[float]] | None:
    if "choices" in space:
        return None
    low, high = np.ravel(space["low"]), np.ravel(space["high"])
    if open_unit is None:
        is_open, start, open_unit = np.maximum(-low, high) >= _WIDE, np.zeros(len(low)), 1.0
    else:
        is_open = (np.minimum(-low, high) >= 1e9) | (np.maximum(-low, high) >= 1e30)
        start = np.clip(0, low + open_unit, high - open_unit)
    low, high = np.where(is_open, [start - open_unit, start + open_unit], [low, high])
    return [((high + low) / 2).tolist(), ((high - low) / 2).tolist()]


def first_policy_header(env_spec: Any, action_space: Any, algo: str) -> dict[str, Array]:
    """Return what a checkpoint of the first release lacks of a policy's file: all but its state."""
    arguments = {"env_spec": env_spec, "action_space": action_space, "algo": algo, "seed": 0}
    header = {"format_version": 1, "model": "Policy", "settings": json.dumps(arguments)}
    return {name: np.array(value) for name, value in header.items()}
