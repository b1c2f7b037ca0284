"""From the arguments of `train` to the plan of its run, and the settings that the run records."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from inspect import Parameter, getdoc, signature
from pathlib import Path
from typing import Any, TypeVar

from .. import checks
from ..algorithms import ALGORITHMS
from ..algorithms.base import Plan
from ..algorithms.learner import settings_class
from ..algorithms.settings import RunSettings
from ..critics import BASELINES
from ..envs import wrapping
from ..envs.making import Source
from ..fitting.model import core_of
from ..fitting.options import PROCESS_ARGUMENTS
from ..parallel.group import ALONE, Group, gather_json
from ..randomness import resolved_seed
from ..runs.resuming import recorded_name
from ..runs.settings import Setting, declared, filled
from .demonstrations import KEPT_FILE, name_of_demonstrations
from .episode_log import sum_key
from .warm_start import inherited_settings, name_of_start, trained_policy

Function = TypeVar("Function", bound=Callable[..., Any])
_NAMED_FILES = {"start_from": name_of_start, "demonstrations": name_of_demonstrations}
_OWN_KEY = re.compile(
    r"(Average|Std|Min|Max|Eval)Return|(Sample|Iteration)Time|(policy|vf|qf)_[A-Z].*"
    "|Iteration|TotalSteps|AverageLength|NumTrajs|SuccessRate|ExplainedVariance"
)


def _keywords() -> dict[str, Setting]:
    """Return all that users can give. An algorithm's setting has each default in its help."""
    own = {algo: declared(settings_class(algo)) for algo in ALGORITHMS}
    keywords = declared(RunSettings)
    for name, first in (pair for settings in own.values() for pair in settings.items()):
        if first.help and name not in keywords:
            algos: dict[str, list[str]] = {}
            for algo in (algo for algo in own if name in own[algo]):
                algos.setdefault(str(own[algo][name].default), []).append(algo)
            defaults = "; ".join(f"{text} in {', '.join(each)}" for text, each in algos.items())
            keywords[name] = replace(first, help=f"{first.help}; default: {defaults}", default=None)
    return keywords


KEYWORDS = _keywords()
MAY_CHANGE = [name for name, each in KEYWORDS.items() if each.may_change]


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


def planned(
    env: Any,
    given: Mapping[str, Any],
    saved: Mapping[str, Any],
    group: Group | None = None,
    has_begun: bool = False,
    out: Path | None = None,
) -> Plan[Any]:
    """Check the arguments. One that was left out is the saved setting, or else the default.

    A run that ``has_begun`` no longer needs the policy that it started from, or the file of its
    demonstrations, which may be gone. It has any copy of those in ``out``.
    """
    _refuse_unknown(given)
    given = {name: value for name, value in given.items() if value is not None}
    start = given.get("start_from", saved.get("start_from"))
    trained = None if has_begun else trained_policy(start, group or ALONE)
    earlier = saved or inherited_settings(trained)
    wrappers = wrapping.listed(given.get("wrappers"))
    by_name = {
        "wrappers": _wrapper_names(wrappers, saved.get("wrappers")),
        "baseline": _baseline_name(given.get("baseline"), saved.get("baseline")),
    }
    for name, name_of in _NAMED_FILES.items():
        by_name[name] = recorded_name(name_of(given.get(name)), given.get(name), saved.get(name))
    run = filled(RunSettings, by_name, given, earlier)
    settings = filled(settings_class(run.algo), given, earlier)
    _refuse_other_algorithms(run.algo, given.keys() - vars(run).keys() - vars(settings).keys())
    _refuse_reserved(run)

    if group is not None and given.get("workers", 1) != 1:
        raise ValueError("give either workers or a group, not both")
    if "iterations" in given and "total_steps" in given:
        raise ValueError("give either iterations or total_steps, not both")
    run = replace(
        run,
        workers=run.workers if group is None else group.size,
        total_steps=None if "iterations" in given else run.total_steps,
        seed=gather_json(group or ALONE, resolved_seed(run.seed))[0],
    )
    steps_per_worker = checks.integer("steps", settings.steps, run.workers) // run.workers
    if settings.envs > steps_per_worker and "envs" in given:
        raise ValueError(
            f"envs is {settings.envs}, but each worker takes only {steps_per_worker} steps in an "
            "iteration; raise steps"
        )
    settings = replace(settings, envs=min(settings.envs, steps_per_worker))
    if trained is not None and isinstance(env, str):
        wrapping.warn_of_missing(core_of(trained).settings["wrappers"], wrappers)
    baseline = given.get("baseline")
    shown = given.get("demonstrations", run.demonstrations)
    if has_begun and shown is not None:
        shown = _kept_demonstrations(shown, run.algo, out)
    return Plan(
        run,
        settings,
        Source(env, run.env_kwargs, wrappers),
        make_baseline=baseline if callable(baseline) else BASELINES[run.baseline],
        given=frozenset(given),
        saved=frozenset(name for name, value in saved.items() if value is not None),
        trained=trained,
        demonstrations=list(shown) if isinstance(shown, Iterator) else shown,
    )


def recorded(plan: Plan[Any]) -> dict[str, Any]:
    """Return the settings as variant.json has them. Those of other algorithms are None."""
    own = vars(plan.run) | vars(plan.settings)
    settings = {name: own.get(name) for name in KEYWORDS}
    return {"command": "train", "env": _name(plan.source.env), **settings}


def _kept_demonstrations(given: Any, algo: str, out: Path | None) -> Any:
    if out is None or not ALGORITHMS[algo].replays_demonstrations:
        return None
    return out / KEPT_FILE if (out / KEPT_FILE).exists() else given


def _wrapper_names(given: Sequence[wrapping.Wrapper], saved: Any) -> list[str]:
    own = list(map(wrapping.name_of, given))
    before = KEYWORDS["wrappers"].chosen(saved)
    if wrapping.essence(own) == wrapping.essence(before):
        return before
    if before:
        raise ValueError(
            f"the run has wrappers = {before}, so it cannot resume with {own}; "
            + wrapping.advice(before)
        )
    return own


def _baseline_name(given: Any, saved: Any) -> str | None:
    if given is None and saved is not None and str(saved) not in BASELINES:
        raise ValueError(f"the run has baseline = {saved!r}, which was a function; pass it again")
    if callable(given):
        return _name(given)
    return None if given is None else checks.choice("baseline", given, BASELINES)


def _refuse_other_algorithms(algo: str, foreign: Collection[str]) -> None:
    for name in sorted(foreign):
        having = [other for other in ALGORITHMS if name in declared(settings_class(other))]
        raise ValueError(f"{name} is not a setting of {algo}, only of {', '.join(having)}")


def _refuse_reserved(run: RunSettings) -> None:
    """Refuse what would overrule the run itself, or let its record choose where to write."""
    arguments = run.baseline_args
    inner = arguments.get("regressor_args")
    for name in ("env_spec", "seed", *PROCESS_ARGUMENTS):
        if name in arguments or (isinstance(inner, dict) and name in inner):
            raise ValueError(f"baseline_args cannot have {name!r}, which the run sets")
    for key in run.log_info:
        if _OWN_KEY.fullmatch(key) or key in map(sum_key, run.log_info):
            raise ValueError(f"log_info cannot have {key!r}, which is one of the log's own keys")


def _refuse_unknown(given: Mapping[str, Any]) -> None:
    for name in given:
        if name not in KEYWORDS:
            similar = get_close_matches(name, KEYWORDS, cutoff=0.75)
            hint = f"; did you mean {similar[0]!r}?" if similar else ""
            raise TypeError(f"train() got an unexpected keyword argument {name!r}{hint}")


def _name(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)
