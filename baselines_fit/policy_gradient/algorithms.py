"""The algorithms by name, and the settings whose defaults depend on the algorithm."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .. import checks
from .learner import PolicyLearner
from .ppo import PPO
from .trpo import TRPO
from .vpg import VPG

ALGORITHMS: dict[str, type[PolicyLearner]] = {"ppo": PPO, "trpo": TRPO, "vpg": VPG}

_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "steps": checks.integer,
    "envs": checks.integer,
    "gae_lambda": checks.fraction,
    "hidden_sizes": checks.integers,
    "init_std": lambda name, std: std if std == "auto" else checks.number(name, std),
    "entropy": partial(checks.number, closed="["),
    "learning_rate": checks.number,
    "step_size": checks.number,
}


def algorithm_settings(
    algo: str, given: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """Check the given settings. One that is None is the saved one, or else the default.

    A setting that the algorithm lacks stays None, and must not be given.
    """
    defaults = ALGORITHMS[checks.choice("algo", algo, ALGORITHMS)].defaults
    settings: dict[str, Any] = {}
    for name, value in given.items():
        if name in defaults:
            candidates = (value, saved.get(name), defaults[name])
            settings[name] = _CHECKS[name](name, next(c for c in candidates if c is not None))
        elif value is None:
            settings[name] = None
        else:
            owners = [other for other, kind in ALGORITHMS.items() if name in kind.defaults]
            raise ValueError(f"{name} is a setting of {' and '.join(owners)}, and not of {algo}")
    return settings
