"""From the arguments of `train` to the settings that its run records."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import checks
from ..baselines.names import BASELINES
from ..parallel.group import ALONE, Group, gather_json, together
from ..randomness import resolved_seed
from ..storage.files import PathLike, as_path
from ..training.run import saved_settings
from .algorithms import algorithm_settings
from .policy import POLICY_SETTINGS

DEFAULT_ITERATIONS = 100
DEFAULTS: dict[str, Any] = {"algo": "ppo", "baseline": "critic", "discount": 0.99, "workers": 1}


def resumed_settings(out: PathLike | None, group: Group) -> dict[str, Any]:
    """Return the settings of the run in ``out``, if any. Only rank 0 is sure to see it."""

    def read() -> dict[str, Any]:
        if out is None or group.rank != 0 or not (as_path("out", out) / "variant.json").exists():
            return {}
        return saved_settings(as_path("out", out))

    return gather_json(group, together(group, read))[0]


def run_settings(
    given: Mapping[str, Any], saved: Mapping[str, Any], group: Group | None
) -> dict[str, Any]:
    """Check the arguments. One that was left out is the saved setting, or else the default."""

    def given_or_saved(name: str) -> Any:
        return saved.get(name, DEFAULTS.get(name)) if given[name] is None else given[name]

    algo = given_or_saved("algo")
    workers = checks.integer("workers", given_or_saved("workers")) if group is None else group.size
    names = ("steps", "envs", "gae_lambda", *POLICY_SETTINGS)
    own = algorithm_settings(algo, {name: given[name] for name in names}, saved)

    steps_per_worker = checks.integer("steps", own["steps"], workers) // workers
    if own["envs"] > steps_per_worker and given["envs"] is not None:
        raise ValueError(
            f"envs is {own['envs']}, but each worker takes only {steps_per_worker} steps in an "
            "iteration; raise steps"
        )
    own["envs"] = min(own["envs"], steps_per_worker)
    return {
        "command": "train",
        "env": _name(given["env"]),
        "env_kwargs": plain_mapping("env_kwargs", given_or_saved("env_kwargs")),
        "algo": algo,
        "baseline": _baseline_name(given["baseline"], saved),
        **_length(given, saved, own["steps"]),
        "discount": checks.fraction("discount", given_or_saved("discount")),
        **own,
        # These hold only where the spaces call for them. A run without them keeps its form.
        "convolutions": saved.get("convolutions", True),
        "wide_actions": saved.get("wide_actions", True),
        "tags": _tags(given_or_saved("tags")),
        "seed": int(gather_json(group or ALONE, resolved_seed(given_or_saved("seed")))[0]),
        "workers": workers,
    }


def is_std_chosen(given: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """Whether ``init_std`` is more than a default. A run on open actions began only if it was."""
    return given["init_std"] not in (None, "auto") or bool(saved.get("wide_actions"))


def _length(given: Mapping[str, Any], saved: Mapping[str, Any], steps: int) -> dict[str, Any]:
    iterations = given["iterations"]
    total_steps = given["total_steps"]
    if iterations is not None and total_steps is not None:
        raise ValueError("give either iterations or total_steps, not both")
    if iterations is None and total_steps is None:
        total_steps = saved.get("total_steps")
        iterations = saved.get("iterations")
    if total_steps is not None:
        total_steps = checks.integer("total_steps", total_steps)
        iterations = math.ceil(total_steps / steps)
    iterations = DEFAULT_ITERATIONS if iterations is None else iterations
    return {"iterations": checks.integer("iterations", iterations), "total_steps": total_steps}


def _name(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def _baseline_name(baseline: Any, saved: Mapping[str, Any]) -> str:
    if callable(baseline):
        return _name(baseline)
    if baseline is not None:
        return checks.choice("baseline", baseline, BASELINES)
    name = saved.get("baseline", DEFAULTS["baseline"])
    if str(name) not in BASELINES:
        raise ValueError(f"the run has baseline = {name!r}, which was a function; pass it again")
    return name


def _tags(tags: Any) -> dict[str, Any]:
    if isinstance(tags, list | tuple):
        tags = dict.fromkeys(tags, True)
    return plain_mapping("tags", tags)


def plain_mapping(name: str, given: Any) -> dict[str, Any]:
    """Return a dict as variant.json holds it, so that a resumed run gets the same values."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict, got {given!r}")
    return _plain(name, given)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(name, item) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError(
        f"{name} is recorded, so it may hold only numbers, text, lists, and dicts whose keys are "
        f"text, got {value!r}"
    )
