"""From the arguments of `train` to the settings that its run records."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from inspect import Parameter, getdoc, signature
from typing import Any, TypeVar

from .. import checks
from ..baselines.names import BASELINES
from ..parallel.group import ALONE, Group, gather_json
from ..randomness import resolved_seed
from ..storage.declaration import Setting
from ..storage.run_settings import TRAIN
from .algorithms import algorithm_settings, defaults_by_algorithm

Function = TypeVar("Function", bound=Callable[..., Any])


def _with_algorithms_defaults(setting: Setting) -> Setting:
    """Make a setting's help give its default in each algorithm that has it."""
    algos_by_default: dict[str, list[str]] = {}
    for algo, default in defaults_by_algorithm(setting.name).items():
        algos_by_default.setdefault(str(default), []).append(algo)
    listed = "; ".join(f"{text} in {', '.join(algos)}" for text, algos in algos_by_default.items())
    return replace(setting, help=f"{setting.help}; default: {listed}") if listed else setting


# These are the settings that a user can give.
KEYWORDS = {name: _with_algorithms_defaults(each) for name, each in TRAIN.items() if each.help}


def showing_keywords(function: Function) -> Function:
    """Spell out a function's ``**settings`` in its signature and its docstring."""
    written = signature(function)
    env, out, *others, _ = written.parameters.values()
    keywords = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=setting.type | None)
        for name, setting in KEYWORDS.items()
    ]
    vars(function)["__signature__"] = written.replace(parameters=[env, out, *keywords, *others])
    lines = [f"    {name}: {setting.description}" for name, setting in KEYWORDS.items()]
    function.__doc__ = "\n".join([getdoc(function) or "", "", "Settings:", *lines])
    return function


def run_settings(
    env: Any, given: Mapping[str, Any], saved: Mapping[str, Any], group: Group | None = None
) -> dict[str, Any]:
    """Check the arguments. One that was left out is the saved setting, or else the default."""
    _refuse_unknown(given)
    given = {name: given.get(name) for name in TRAIN}
    algo = TRAIN["algo"].chosen(given["algo"], saved.get("algo"))
    settings = algorithm_settings(algo, given, saved)
    settings["baseline"] = _baseline_name(settings["baseline"], given["baseline"] is not None)

    if group is not None:
        if given["workers"] not in (None, 1):
            raise ValueError("give either workers or a group, not both")
        settings["workers"] = group.size
    workers = settings["workers"]
    steps_per_worker = checks.integer("steps", settings["steps"], workers) // workers
    if settings["envs"] > steps_per_worker and given["envs"] is not None:
        raise ValueError(
            f"envs is {settings['envs']}, but each worker takes only {steps_per_worker} steps in "
            "an iteration; raise steps"
        )
    settings["envs"] = min(settings["envs"], steps_per_worker)

    if given["iterations"] is not None:
        if given["total_steps"] is not None:
            raise ValueError("give either iterations or total_steps, not both")
        settings["total_steps"] = None
    elif settings["total_steps"] is not None:
        settings["iterations"] = math.ceil(settings["total_steps"] / settings["steps"])

    settings["seed"] = gather_json(group or ALONE, resolved_seed(settings["seed"]))[0]
    return {"command": "train", "env": _name(env), **settings}


def is_std_chosen(given: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """Whether ``init_std`` is more than a default. A run on open actions began only if it was."""
    return given.get("init_std") not in (None, "auto") or bool(saved.get("wide_actions"))


def _refuse_unknown(given: Mapping[str, Any]) -> None:
    for name in given:
        if name not in KEYWORDS:
            similar = get_close_matches(name, KEYWORDS, cutoff=0.75)
            hint = f"; did you mean {similar[0]!r}?" if similar else ""
            raise TypeError(f"train() got an unexpected keyword argument {name!r}{hint}")


def _name(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def _baseline_name(baseline: Any, is_given: bool) -> str:
    if callable(baseline):
        return _name(baseline)
    if not is_given and str(baseline) not in BASELINES:
        raise ValueError(
            f"the run has baseline = {baseline!r}, which was a function; pass it again"
        )
    return checks.choice("baseline", baseline, BASELINES)
