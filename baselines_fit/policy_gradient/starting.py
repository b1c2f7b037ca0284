"""`start_from`: a new run that begins with a trained policy."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..baselines.q_critic.critic import QCritic
from ..fitting import saving
from ..fitting.model import core_of
from ..parallel.group import Group, gather_bytes, together
from ..storage.files import MAX_BYTES, as_path, pack, unpack
from .actions import open_parts
from .loading import load_policy
from .policy import Policy

_AN_OBJECT = "a policy in memory"
_OF_THE_FORM = {
    "hidden_sizes": "hidden_sizes",
    "open_unit": "init_std",
    "critic_sizes": "a critic with hidden_sizes",
}
_HELD_STEPS = 4000
_MOST_HELD_SHARE = 1 / 3


class Start(NamedTuple):
    """A policy that was read once for several runs, since its own run may still be going."""

    name: str
    policy: Policy


def name_of_start(start: Any) -> str | None:
    """Return ``start_from`` as a run records it."""
    if start is None:
        return None
    if isinstance(start, Start):
        return start.name
    if isinstance(start, Policy):
        return _AN_OBJECT
    if not isinstance(start, str | PathLike):
        kind = type(start).__name__
        raise TypeError(f"start_from must be a run's directory or a policy, got a {kind}")
    return str(as_path("start_from", start).resolve())


def trained_policy(start: Any, group: Group) -> Policy | None:
    """Return a copy of the policy to start from. Only rank 0 is sure to see its file."""
    name = name_of_start(start)
    if name is None:
        return None
    start = start.policy if isinstance(start, Start) else start

    def read() -> dict[str, Any]:
        if group.rank != 0:
            return {}
        is_policy = isinstance(start, Policy)
        return saving.model_arrays(start if is_policy else load_policy(Path(name), MAX_BYTES))

    if start == _AN_OBJECT:
        raise ValueError("the run stopped before its first checkpoint; pass start_from again")
    arrays = unpack(gather_bytes(group, pack(together(group, read)))[0])
    return saving.model_from(Path("start_from"), arrays, {})


def inherited_settings(trained: Policy | None) -> dict[str, Any]:
    """Return the settings that give a new policy this one's form, unless the user gives others."""
    if trained is None:
        return {}
    own = core_of(trained).settings
    settings = {name: own[name] for name in ("algo", "hidden_sizes", "convolutions")}
    settings["wide_actions"] = own["open_unit"] is not None
    if own["critic_sizes"] not in (None, own["hidden_sizes"]):
        settings["baseline_args"] = {"hidden_sizes": own["critic_sizes"]}
    space = own["action_space"]
    if settings["wide_actions"] and open_parts(space["low"], space["high"]).any():
        settings["init_std"] = own["open_unit"]
    return settings


def start_with(trained: Policy, policy: Policy, baseline: Any, resets_std: bool) -> None:
    """Give a new policy the trained one's weights and statistics, and in SAC its critic."""
    old, new = core_of(trained), core_of(policy)
    if (old.settings["algo"] == "sac") != (new.settings["algo"] == "sac"):
        raise ValueError(
            f"start_from has a policy of {old.settings['algo']}, and {new.settings['algo']} needs "
            "another kind of network; leave algo out"
        )
    for name, words in _OF_THE_FORM.items():
        if not np.array_equal(old.settings[name], new.settings[name]):
            raise ValueError(
                f"start_from has {words} = {old.settings[name]}, and this run's would have "
                f"{new.settings[name]}; they must be the same"
            )
    state = new.learner.continuing(new.state, old.state)
    if resets_std:  # The flat vector ends in the log stds.
        outputs = policy.actions.width
        state["params"] = np.append(state["params"][:-outputs], new.state["params"][-outputs:])
    new.commit(state)
    if isinstance(baseline, QCritic):  # SAC's policy holds a copy of its critic.
        critic = core_of(baseline)
        critic.commit(critic.learner.continuing(critic.state, old.learner.critic_of(old.state)))


def is_policy_held(settings: Mapping[str, Any], steps_done: int) -> bool:
    """Whether a trained policy still waits for its critic, whose first values could wreck it."""
    total = settings["steps"] * settings["iterations"]
    before_the_last = total - settings["steps"]
    held = min(_HELD_STEPS, int(_MOST_HELD_SHARE * total), before_the_last)
    return settings["start_from"] is not None and steps_done < held
