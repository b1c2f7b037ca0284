"""From the arguments of `train` to the settings that its run records."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from inspect import Parameter, getdoc, signature
from typing import Any, TypeVar

from .. import checks
from ..baselines.names import BASELINES
from ..fitting.options import PROCESS_ARGUMENTS
from ..parallel.group import ALONE, Group, gather_json
from ..randomness import resolved_seed
from ..storage.declaration import Setting
from ..storage.run_settings import TRAIN
from . import wrapping
from .algorithms import algorithm_settings, defaults_by_algorithm
from .starting import name_of_start

Function = TypeVar("Function", bound=Callable[..., Any])
_OWN_KEY = re.compile(
    r"(Average|Std|Min|Max|Eval)Return|(Sample|Iteration)Time|(policy|vf|qf)_[A-Z].*"
    "|Iteration|TotalSteps|AverageLength|NumTrajs|SuccessRate|ExplainedVariance"
)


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
    given["wrappers"] = _wrapper_names(given["wrappers"], saved.get("wrappers"))
    given["start_from"] = name_of_start(given["start_from"])
    algo = TRAIN["algo"].chosen(given["algo"], saved.get("algo"))
    settings = algorithm_settings(algo, given, saved)
    settings["baseline"] = _baseline_name(settings["baseline"], given["baseline"] is not None)

    _refuse_reserved(settings)
    if settings["start_from"] is not None and "init_std" not in chosen_names(given, saved):
        settings["init_std"] = None  # The policy keeps the std that it has learned.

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


def chosen_names(given: Mapping[str, Any], saved: Mapping[str, Any]) -> frozenset[str]:
    """Return the settings that are more than defaults, which an environment may overrule."""
    names = {name for name in TRAIN if given.get(name) is not None or name in saved}
    # A run on open actions, or from a trained policy, records init_std only if it was chosen.
    was_chosen = saved.get("init_std") and (saved.get("wide_actions") or saved.get("start_from"))
    if given.get("init_std") in (None, "auto") and not was_chosen:
        names.discard("init_std")
    return frozenset(names)


def _wrapper_names(given: Any, saved: Any) -> list[str]:
    names = list(map(wrapping.name_of, wrapping.listed(given)))
    recorded = TRAIN["wrappers"].chosen(saved)
    if wrapping.essence(names) == wrapping.essence(recorded):
        return recorded
    if recorded:
        raise ValueError(
            f"the run has wrappers = {recorded}, so it cannot resume with {names}; "
            + wrapping.advice(recorded)
        )
    return names


def _refuse_reserved(settings: Mapping[str, Any]) -> None:
    """Refuse what would overrule the run itself, or let its record choose where to write."""
    arguments = settings["baseline_args"]
    inner = arguments.get("regressor_args")
    for name in ("env_spec", "seed", *PROCESS_ARGUMENTS):
        if name in arguments or (isinstance(inner, dict) and name in inner):
            raise ValueError(f"baseline_args cannot have {name!r}, which the run sets")
    for key in settings["log_info"]:
        if _OWN_KEY.fullmatch(key):
            raise ValueError(f"log_info cannot have {key!r}, which is one of the log's own keys")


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
