"""`start_from`: a new run that begins with a trained policy."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ..algorithms.policy import Policy
from ..fitting import saving
from ..fitting.model import core_of
from ..parallel.group import Group, gather_bytes, together
from ..storage.files import MAX_BYTES, as_path, pack, unpack
from .inherited_steps import Past, past_in
from .loading import load_policy

_AN_OBJECT = "a policy in memory"


class Start(NamedTuple):
    """A policy that was read once for several runs, since its own run may still be going."""

    name: str
    policy: Policy
    past: Past | None


def read_start(name: str, path: Path) -> Start:
    policy = load_policy(path, MAX_BYTES)
    return Start(name, policy, past_in(path, policy))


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


def past_of(start: Any, trained: Policy) -> Past | None:
    """Return the run behind ``start_from``, if it has remembered steps."""
    if isinstance(start, Start):
        return start.past
    if isinstance(start, Policy):
        return None
    return past_in(as_path("start_from", start).resolve(), trained)


def inherited_settings(trained: Policy | None) -> dict[str, Any]:
    """Return the settings that give a new policy this one's form, unless the user gives others."""
    if trained is None:
        return {}
    own = core_of(trained).settings
    settings = {name: own[name] for name in ("algo", "hidden_sizes", "privileged")}
    if own.get("critic_sizes", own["hidden_sizes"]) != own["hidden_sizes"]:
        settings["baseline_args"] = {"hidden_sizes": own["critic_sizes"]}
    return settings
