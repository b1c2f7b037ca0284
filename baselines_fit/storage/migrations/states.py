"""Brings the states of earlier releases up to date.

A model's state carries its own version, so that one migration serves saved files, pickles,
checkpoints, failure records and the state dicts that users keep themselves.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ... import checks
from ...checks import Array
from ..files import NewerFormatError
from ..state_dicts import prefixed, under, without

VERSION_KEY = "version"  # A state of the first version has no such entry.
ANEW = "anew."  # An entry of this and a prefix says that those with the prefix are a new model's.


def _with_any_step_allowed(state: Mapping[str, Any]) -> dict[str, Any]:
    """The steps that it saw are unknown, so it predicts as it did until its next fit."""
    return {**state, "step_range": np.array([-(2.0**53), 2.0**53])}


def _as_first_environment(state: Mapping[str, Any]) -> dict[str, Any]:
    """A sampler had one environment, whose entries had no number."""
    return {name if name == "generator" else f"0.{name}": array for name, array in state.items()}


def _with_no_rewards_seen(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, "rewards.records": np.zeros((4, 1)), "rewards.fits": np.zeros(())}


def _with_ranges_of_rewards(state: Mapping[str, Any]) -> dict[str, Any]:
    """A critic knew only the rewards' magnitudes, and its values were never centred.

    One that has been fitted counts as having seen a termination, so that it keeps its values.
    """
    records = np.atleast_2d(_entry(state, "record_rewards"))
    is_fitted = np.any(state.get("x_count", 0))
    heads = records.shape[1]
    return without(state, "record_rewards", "recent_rewards") | {
        "y_mean": np.zeros((1, heads)),
        "rewards.records": np.concatenate([-records[::-1], records]),
        "rewards.fits": np.array(float(is_fitted)),
        "rewards.rare": np.zeros(heads),
        "rewards.centred": np.zeros(heads, bool),
        "rewards.terminate": np.array(is_fitted),
    }


def _entry(state: Mapping[str, Any], name: str) -> Array:
    if name not in state:
        raise ValueError(f"state is from another kind of object: it lacks {name!r}")
    return checks.numeric(f"state[{name!r}]", state[name])


def _with_input_clip(state: Mapping[str, Any]) -> dict[str, Any]:
    """All models clipped their inputs at 10, and had guards on their statistics."""
    limits = {"x_clip": np.array(10.0), "x_one_hot_std": np.zeros(())}
    return without(state, "x_weight", "x_surges", "x_narrow") | limits


def _with_histogram(state: Mapping[str, Any]) -> dict[str, Any]:
    """A model had the two least and the two greatest of its fits' extreme rewards.

    The inner two had recurred. Each stands for one step, of an episode before all new ones.
    """
    records = _entry(state, "rewards.records")
    if records.ndim != 2 or len(records) != 4:
        raise ValueError(f"state['rewards.records'] must have 4 rows, got shape {records.shape}")
    counts = np.zeros((records.shape[1], 42))
    least, greatest = np.full((2, *counts.shape), np.inf), np.full((2, *counts.shape), -np.inf)
    occurrences = [(0, -1e9), (1, -2e9), (1, -3e9), (2, -2e9), (2, -3e9), (3, -4e9)]
    for row, time in occurrences if _entry(state, "rewards.fits").any() else []:
        for head, reward in enumerate(records[row]):
            cell = head, np.searchsorted(10.0 ** np.arange(-20, 21), abs(reward))
            counts[cell] += 1
            least[:, *cell] = np.minimum(least[:, *cell], [reward, time])
            greatest[:, *cell] = np.maximum(greatest[:, *cell], [reward, time])
    return without(state, "rewards.") | {
        "rewards.counts": counts,
        "rewards.least": np.where(counts > 0, least, 0),
        "rewards.greatest": np.where(counts > 0, greatest, 0),
    }


def _last_row(ended: Array, reached: Array) -> dict[str, Array]:
    """Of each environment's last row, only an episode's end is kept."""
    flags = dict.fromkeys(("ended", "terminated", "moved"), ended)
    last_row = {**flags, "next_observations": reached, "any_moved": np.array(True)}
    return prefixed("own.carry.", last_row)


def _critic_with_declared_resets(state: Mapping[str, Any]) -> dict[str, Any]:
    """It also loses its anchors, which were no steps."""
    started = np.logical_or(_entry(state, "rewards.centred"), _entry(state, "rewards.terminate"))
    entries = without(state, "own.anchors", "own.ends.")
    entries |= {"y_started": started, "rare_reward": _entry(state, "rewards.rare")}
    if "own.ends.envs" in state:
        ended, reached = _entry(state, "own.ends.envs") != 0, _entry(state, "own.ends.observations")
        following = np.zeros((len(ended), *reached.shape[1:]), reached.dtype)
        following[ended] = reached
        entries |= _last_row(ended, following)
    entries = without(entries, "own.gathered.") | prefixed(
        "own.pending.", under("own.gathered.", state)
    )
    if fitted := under("own.fitted.", state):
        back = np.ones(np.size(fitted.get("ends", ())), np.int64)
        entries = without(entries, "own.fitted.") | prefixed("own.steps.", fitted | {"back": back})
    return _with_histogram(_with_input_clip(entries))


def _q_critic_with_declared_resets(state: Mapping[str, Any]) -> dict[str, Any]:
    """It kept its latest rows. A last one that was truncated still waited to join the memory."""
    prefix = "own.notes.earlier."
    entries = without(state, prefix) | {"y_started": _entry(state, "rewards.settled").reshape(1)}
    if under(prefix, state):
        names = ("observations", "actions", "rewards", "next_observations", "terminated", "ends")
        last = {name: _entry(state, prefix + name)[:, -1] for name in (*names, "valid", "waits")}
        entries |= _last_row(last["ends"] & last["valid"], last["next_observations"])

        (envs,) = np.nonzero(last["waits"] & last["valid"])
        numbers = _entry(state, "own.count") + np.arange(len(envs))
        latest = _entry(state, "own.latest").copy()
        waiting = {name: last[name][envs] for name in names} | {"back": numbers - latest[envs]}
        latest[envs] = numbers
        for name, rows in prefixed("own.steps.", waiting).items():
            stored = _entry(state, name)
            entries[name] = np.concatenate([stored, rows]) if len(stored) else rows
        entries |= {name: _entry(state, name) + len(envs) for name in ("own.count", "own.unseen")}
        entries["own.latest"] = latest
    if (following := entries.pop("own.steps.next_observations", None)) is not None:
        entries["own.steps.other_observations"] = following
        entries["own.steps.leads_elsewhere"] = np.ones(len(following), bool)
    entries = without(entries, "own.notes.") | prefixed("own.", under("own.notes.", entries))
    return _with_rate_multiplier(_with_histogram(_with_input_clip(entries)))


def _with_soap(state: Mapping[str, Any]) -> dict[str, Any]:
    """It had Adam, whose moments mean nothing to SOAP."""
    return without(state, "optimizer.") | {ANEW + "optimizer.": np.zeros(0)}


def _with_rate_multiplier(state: Mapping[str, Any]) -> dict[str, Any]:
    return {"rate_multiplier" if name == "throttle" else name: a for name, a in state.items()}


def _policy_with_input_clip(state: Mapping[str, Any]) -> dict[str, Any]:
    """One that learns from advantages, as all but SAC's do, had met no rare ones."""
    of_advantages = {"tail_std": np.zeros(()), "has_no_outlier": np.array(True)}
    added = {"remaining": np.ones(()), **({} if "log_alpha" in state else of_advantages)}
    return added | _with_rate_multiplier(_with_input_clip(state))


# For each class, the functions that take its state from version 1 to 2, from 2 to 3, and so on.
STATE_MIGRATIONS: dict[str, list[Callable[[Mapping[str, Any]], dict[str, Any]]]] = {
    "Critic": [_with_ranges_of_rewards, _critic_with_declared_resets],
    "LinearFeatureBaseline": [_with_any_step_allowed],
    "Policy": [lambda state: {**state, "x_rounding": np.zeros(())}, _policy_with_input_clip],
    "QCritic": [_q_critic_with_declared_resets, _with_soap],
    "Sampler": [_as_first_environment],
    "ValueBaseline": [_with_any_step_allowed, _with_no_rewards_seen, _with_histogram],
}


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


def is_begun_anew(migrated: Mapping[str, Any], name: str) -> bool:
    """Whether a migration has left this entry to the model, which alone knows its shape."""
    return name.startswith(tuple(under(ANEW, migrated)))


def former_shapes(shapes: Sequence[Sequence[int]]) -> list[list[Sequence[int]]]:
    """Return the other ways in which stored networks read an observation with these parts.

    Stacked frames were once read as plain numbers, and before that all images were.
    """
    flat_frames = [[math.prod(shape)] if len(shape) == 4 else shape for shape in shapes]
    return [flat_frames, [[sum(map(math.prod, shapes))]]]
