"""Brings the states and run settings of earlier releases up to date.

A model's state carries its own version, so that one migration serves saved files, pickles,
checkpoints, failure records and the state dicts that users keep themselves.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from .declaration import plain
from .files import NewerFormatError
from .run_settings import COMMAND_SETTINGS

VERSION_KEY = "version"  # A state of the first version has no such entry.


def _with_any_step_allowed(state: Mapping[str, Any]) -> dict[str, Any]:
    """The steps that it saw are unknown, so it predicts as it did until its next fit."""
    return {**state, "step_range": np.array([-(2.0**53), 2.0**53])}


def _as_first_environment(state: Mapping[str, Any]) -> dict[str, Any]:
    """A sampler had one environment, whose entries had no number."""
    return {name if name == "generator" else f"0.{name}": array for name, array in state.items()}


def _with_guarded_inputs(state: Mapping[str, Any]) -> dict[str, Any]:
    """All inputs counted all rows, and none was held back."""
    zeros = np.zeros(np.shape(state.get("x_mean", ())))
    weight = zeros + checks.numeric("state['x_count']", state.get("x_count", 0)).sum()
    return {**state, "x_weight": weight, "x_surges": zeros, "x_narrow": np.stack([zeros] * 3)}


def _with_no_rewards_seen(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, "rewards.records": np.zeros((4, 1)), "rewards.fits": np.zeros(())}


def _with_ranges_of_rewards(state: Mapping[str, Any]) -> dict[str, Any]:
    """A critic knew only the rewards' magnitudes, and its values were never centred.

    One that has been fitted counts as having seen a termination, so that it keeps its values.
    """
    entries = dict(state)
    records, recent = (
        np.atleast_2d(checks.numeric(f"state[{name!r}]", entries.pop(name, np.zeros((2, 1)))))
        for name in ("record_rewards", "recent_rewards")
    )
    is_fitted = np.any(state.get("x_count", 0))
    heads = records.shape[1]
    return entries | {
        "y_mean": np.zeros((1, heads)),
        "rewards.records": np.concatenate([-records[::-1], records]),
        "rewards.fits": np.array(float(is_fitted)),
        "rewards.recent": np.stack([-recent, recent], axis=1),
        "rewards.rare": np.zeros(heads),
        "rewards.centred": np.zeros(heads, bool),
        "rewards.terminate": np.array(is_fitted),
    }


# For each class, the functions that take its state from version 1 to 2, from 2 to 3, and so on.
STATE_MIGRATIONS: dict[str, list[Callable[[Mapping[str, Any]], dict[str, Any]]]] = {
    "Critic": [lambda state: _with_ranges_of_rewards(_with_guarded_inputs(state))],
    "LinearFeatureBaseline": [_with_any_step_allowed],
    "Policy": [lambda state: {**_with_guarded_inputs(state), "x_rounding": np.zeros(())}],
    "Sampler": [_as_first_environment],
    "ValueBaseline": [_with_any_step_allowed, _with_no_rewards_seen],
}

# For each command, what a run that does not record a setting ran with.
IMPLIED_SETTINGS: dict[str, dict[str, Any]] = {
    command: {name: plain(name, s.former) for name, s in settings.items() if s.former is not None}
    for command, settings in COMMAND_SETTINGS.items()
}


def migrated_settings(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, with any that its release did not have."""
    settings = IMPLIED_SETTINGS.get(str(recorded.get("command")), {}) | dict(recorded)
    # Before there were baseline_args, the critic did not follow the policy's widths.
    had_critic = recorded.get("command") == "train" and settings["baseline"] in ("critic", "Critic")
    if had_critic and "baseline_args" not in recorded and settings["hidden_sizes"] != [64, 64]:
        settings["baseline_args"] = {"hidden_sizes": [64, 64]}
    return settings


def current_version(kind: str) -> int:
    """The version of the states, and of the files, that this release writes for a class."""
    return 1 + len(STATE_MIGRATIONS.get(kind, []))


def versioned_state(kind: str, state: Mapping[str, Array]) -> dict[str, Array]:
    """A state as it is handed out."""
    if current_version(kind) == 1:
        return dict(state)
    return {**state, VERSION_KEY: np.array(current_version(kind))}


def migrated_state(kind: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """A state of any earlier version as this release has it, without the version's entry."""
    entries = dict(state)
    name = f"state[{VERSION_KEY!r}]"
    given = checks.numeric(name, entries.pop(VERSION_KEY, 1))
    if given.size != 1 or not (given.item() >= 1 and given.item() % 1 == 0):
        raise ValueError(f"{name} must be one positive integer, got {given!r}")
    version = int(given.item())
    if version > current_version(kind):
        raise NewerFormatError(
            f"the state has version {version}, and this release reads a {kind}'s up to version "
            f"{current_version(kind)}; it is from another kind of model, or from a later release"
        )
    for migrate in STATE_MIGRATIONS.get(kind, [])[version - 1 :]:
        entries = migrate(entries)
    return entries


def critic_state_of_flat(
    flat: Array, weights: int, inputs: int, heads: int
) -> dict[str, Any] | None:
    """The entries in a critic's flat parameters of version 1, or None if they are not such."""
    shapes = {
        "params": (weights,),
        **dict.fromkeys(("x_mean", "x_std", "x_var"), (1, inputs)),
        "x_count": (),
        "y_std": (1, heads),
        "record_rewards": (2, heads),
        "recent_rewards": (16, heads),
    }
    stops = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
    if flat.shape != (stops[-1],):
        return None
    parts = zip(shapes.items(), np.split(flat, stops[:-1]), strict=True)
    return migrated_state("Critic", {name: part.reshape(shape) for (name, shape), part in parts})


def record_columns(kind: str, xs: Array, ys: Array) -> dict[str, Array]:
    """The columns of a failure's record that does not list them, and has all in two matrices."""
    if kind not in ("Critic", "Policy"):
        return {"xs": xs, "ys": ys}
    if xs.ndim != 2 or ys.ndim != 2 or ys.shape[1] < (5 if kind == "Critic" else 2):
        raise ValueError(f"xs and ys have the shapes {xs.shape} and {ys.shape}")
    valid = np.ones(len(xs), bool)
    if kind == "Policy":
        return {"observations": xs, "actions": ys[:, :-1], "advantages": ys[:, -1], "valid": valid}
    observations, next_observations = np.hsplit(xs, 2)
    terminated, ends, ratios, new = ys[:, -4:].T
    return {
        "observations": observations,
        "next_observations": next_observations,
        "rewards": ys[:, :-4],
        "terminated": terminated != 0,
        "ends": ends != 0,
        "valid": valid,
        "new": new != 0,
        "ratios": ratios,
    }
