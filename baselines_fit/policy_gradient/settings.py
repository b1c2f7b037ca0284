"""From the arguments of `train` to the settings that its run records."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import checks
from ..baselines.names import BASELINES
from ..parallel.group import Group, gather_json, together
from ..randomness import resolved_seed
from ..storage.files import PathLike, as_path
from ..training.run import saved_settings
from .algorithms import algorithm_settings
from .policy import POLICY_SETTINGS

DEFAULT_ITERATIONS = 100


class _Default(str):
    """An argument's default, which can be told from the same text when a caller gives it."""


DEFAULT_ALGO = _Default("trpo")
DEFAULT_BASELINE = _Default("critic")


def resumed_settings(out: PathLike | None, group: Group) -> dict[str, Any]:
    """Return the settings of the run in ``out``, if any. Only rank 0 is sure to see it."""

    def read() -> dict[str, Any]:
        if out is None or group.rank != 0 or not (as_path("out", out) / "variant.json").exists():
            return {}
        return saved_settings(as_path("out", out))

    return gather_json(group, together(group, read))[0]


def run_settings(
    given: Mapping[str, Any], saved: Mapping[str, Any], workers: int, group: Group
) -> dict[str, Any]:
    """Check the arguments. One that was left out is the saved setting, or else the default."""

    def given_or_saved(name: str) -> Any:
        return saved.get(name) if given[name] is None else given[name]

    algo = given["algo"]
    if algo is DEFAULT_ALGO:
        algo = saved.get("algo", algo)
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
        "algo": str(algo),
        "baseline": _baseline_name(given["baseline"], saved),
        **_length(given, saved, algo, own["steps"]),
        "discount": checks.fraction("discount", given["discount"]),
        **own,
        "tags": _tags(given_or_saved("tags")),
        "seed": int(gather_json(group, resolved_seed(given_or_saved("seed")))[0]),
        "workers": workers,
    }


def _length(
    given: Mapping[str, Any], saved: Mapping[str, Any], algo: str, steps: int
) -> dict[str, Any]:
    iterations = given["iterations"]
    total_steps = given["total_steps"]
    if iterations is not None and total_steps is not None:
        raise ValueError("give either iterations or total_steps, not both")
    if iterations is None and total_steps is None:
        total_steps = saved.get("total_steps")
        # PPO's rate falls over the run's length. The others have always gone on to the default.
        iterations = saved.get("iterations") if algo == "ppo" else None
    if total_steps is not None:
        total_steps = checks.integer("total_steps", total_steps)
        iterations = math.ceil(total_steps / steps)
    iterations = DEFAULT_ITERATIONS if iterations is None else iterations
    return {"iterations": checks.integer("iterations", iterations), "total_steps": total_steps}


def _name(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def _baseline_name(baseline: Any, saved: Mapping[str, Any]) -> str:
    # A run whose baseline was a function is refused later, when its settings are compared.
    if baseline is DEFAULT_BASELINE and str(saved.get("baseline")) in BASELINES:
        return saved["baseline"]
    if callable(baseline):
        return _name(baseline)
    return str(checks.choice("baseline", baseline, BASELINES))


def _tags(tags: Any) -> dict[str, Any]:
    if isinstance(tags, list | tuple):
        tags = dict.fromkeys(tags, True)
    return plain_mapping("tags", tags)


def plain_mapping(name: str, given: Any) -> dict[str, Any]:
    """Return a dict that variant.json can hold, so that the run can be repeated from there."""
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise TypeError(f"{name} must be a dict whose keys are text, got {given!r}")
    plain = {key: _without_numpy(value) for key, value in given.items()}
    try:
        json.dumps(plain)
    except TypeError as error:
        raise TypeError(
            f"{name} may hold only numbers, text, lists and dicts, since it is recorded: {error}"
        ) from None
    return plain


def _without_numpy(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
