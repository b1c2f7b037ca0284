"""The algorithms by name, and the settings whose defaults depend on the algorithm."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from .. import checks
from ..storage.run_settings import TRAIN
from .learner import PolicyLearner
from .ppo import PPO
from .sac import SAC
from .trpo import TRPO
from .vpg import VPG

ALGORITHMS: dict[str, type[PolicyLearner]] = {"ppo": PPO, "sac": SAC, "trpo": TRPO, "vpg": VPG}

# A policy takes the settings of its network, and each that a learner has as a field. Masks are
# not the algorithm's to choose.
_FIELDS = {field.name for kind in ALGORITHMS.values() for field in fields(kind)} - {"masks"}
POLICY_SETTINGS = ("hidden_sizes", "init_std", *(name for name in TRAIN if name in _FIELDS))


def defaults_by_algorithm(name: str) -> dict[str, Any]:
    """Return a setting's default in each algorithm that lists it."""
    return {algo: kind.defaults[name] for algo, kind in ALGORITHMS.items() if name in kind.defaults}


def algorithm_settings(
    algo: str, given: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """Check the given settings. One that is None is the saved one, or else the default.

    A setting that only other algorithms have stays None, and must not be given.
    """
    checks.choice("algo", algo, ALGORITHMS)
    settings = dict.fromkeys(given)
    for name, value in given.items():
        defaults = defaults_by_algorithm(name)
        if algo in defaults or not defaults:
            settings[name] = TRAIN[name].chosen(value, saved.get(name), defaults.get(algo))
        elif value is not None:
            raise ValueError(f"{name} is not a setting of {algo}, only of {', '.join(defaults)}")
    return settings
