"""Several runs: grouped by the settings that differ, and the figures that they are compared by."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..algorithms import ALGORITHMS
from ..algorithms.learner import settings_class
from ..runs.settings import declared
from ..storage.migrations.settings import FORMER_SETTINGS
from ..tables.reader import match_name, name_key
from .run_log import RunLog
from .trainers import ENVIRONMENT_SETTINGS, EVENT_STEP, EVENT_TIME, names_of

# These settings tell one run from another, but do not make it another experiment.
_RUN_IDENTITY = re.compile(
    r"(.*[._])?seed|(exp_|run_)?name|run|out|checksum|t_start|(log|output)_dir|logger.*",
    re.IGNORECASE,
)
# Unless they were set, these follow from a run's algorithm. They are None where they do not apply.
_OF_THE_ALGORITHM = {name for algo in ALGORITHMS for name in declared(settings_class(algo))}
_OF_THE_ALGORITHM -= {"steps", "gae_lambda", "hidden_sizes"}  # These say much in any comparison.
_TELLING = ("trainer", "experiment", "tags.", "algo")  # A brief label takes these first,
_OF_LENGTH = ("iterations", "total_steps", "evaluate_every", "log_info")  # and these last.
_FEW_VALUES = 3
_AXIS_KEYS = (*names_of("iterations"), *names_of("steps"), EVENT_STEP, EVENT_TIME)


class RunGroup(NamedTuple):
    """Runs that agree in the settings by which they were grouped."""

    label: str
    settings: dict[str, Any]
    runs: list[RunLog]


class Figure(NamedTuple):
    """One quantity, and the keys under which the runs have it."""

    title: str
    keys: list[str]


def grouped(runs: Sequence[RunLog], by: Sequence[str] = ()) -> list[RunGroup]:
    """Group the runs by the settings named in ``by``, or else by all that differ among them."""
    if by:
        names = [_named_setting(runs, wanted) for wanted in by]
        return _labelled((_settings_of(run, names), [run]) for run in runs)

    # Each trainer has its own names for settings, so they are compared within a trainer.
    trainers = {run.trainer for run in runs}
    if len(trainers - {None}) > 1:
        names_by_trainer = {
            trainer: ["trainer", *_differing([run for run in runs if run.trainer == trainer])]
            for trainer in trainers
        }
    else:
        names_by_trainer = dict.fromkeys(trainers, _differing(runs))
    groups = _labelled((_settings_of(run, names_by_trainer[run.trainer]), [run]) for run in runs)
    return _labelled(part for group in groups for part in _split_where_seeds_repeat(group))


def across_environments(groups: Sequence[RunGroup]) -> list[RunGroup]:
    """Join the groups that differ only in their environment."""
    return _labelled(
        (
            {k: v for k, v in group.settings.items() if k not in ENVIRONMENT_SETTINGS},
            group.runs,
        )
        for group in groups
    )


def briefly_labelled(groups: Sequence[RunGroup]) -> list[RunGroup]:
    """Name the groups by no more of their settings than it takes to tell them apart."""

    def distinct(names: Sequence[str]) -> int:
        return len({json.dumps([group.settings.get(name) for name in names]) for group in groups})

    kept: list[str] = []
    names = dict.fromkeys(name for group in groups for name in group.settings)
    for name in sorted(names, key=lambda name: (not name.startswith(_TELLING), name in _OF_LENGTH)):
        if distinct([*kept, name]) > distinct(kept):
            kept.append(name)
    parts = (({name: group.settings.get(name) for name in kept}, group.runs) for group in groups)
    return _labelled(parts)


def environments_of(runs: Sequence[RunLog]) -> dict[RunLog, str | None]:
    """Return each run's environment. If only one is named, the runs that name none share it."""
    named = {run.environment for run in runs} - {None}
    only = named.pop() if len(named) == 1 else None
    return {run: run.environment or only for run in runs}


def samples_of(runs: Sequence[RunLog]) -> list[list[RunLog]]:
    """Join the runs that repeat each other, and so are one sample: by their seed, or as copies."""
    samples: dict[Any, list[RunLog]] = {}
    for run in runs:
        samples.setdefault(run.seed or _told_by_returns(run), []).append(run)
    return list(samples.values())


def _told_by_returns(run: RunLog) -> bytes | RunLog:
    returns = run.series.get(run.return_key or "", np.zeros(0))
    # Separate runs may all stay at a task's floor, or step once to its ceiling.
    return returns.tobytes() if len(np.unique(returns)) > _FEW_VALUES else run


def _labelled(parts: Iterable[tuple[dict[str, Any], list[RunLog]]]) -> list[RunGroup]:
    """Join the parts that have the same settings, and name each group."""
    groups: dict[str, RunGroup] = {}
    for settings, runs in parts:
        groups.setdefault(json.dumps(settings), RunGroup("", settings, [])).runs.extend(runs)
    return [group._replace(label=_label(group, len(groups))) for group in groups.values()]


def _label(group: RunGroup, groups: int) -> str:
    parts = [
        str(value) if name in ("trainer", "experiment") else f"{name}={value}"
        for name, value in group.settings.items()
        if value is not None
    ]
    if parts:
        return ", ".join(parts)
    if groups > 1:
        return "the others"
    return group.runs[0].name if len(group.runs) == 1 else "all runs"


def _settings_of(run: RunLog, names: Sequence[str]) -> dict[str, Any]:
    available = {"run": run.name, "trainer": run.trainer} | run.comparable_settings
    return {name: available.get(name) for name in names}


def _known_settings(runs: Sequence[RunLog]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.comparable_settings))


def _named_setting(runs: Sequence[RunLog], wanted: str) -> str:
    known = _known_settings(runs)
    allowed = list(dict.fromkeys([*known, "run", "trainer"]))
    if name := match_name(wanted, allowed) or match_name(f"tags.{wanted}", allowed):
        return name
    raise ValueError(
        f"--group-by must be run, trainer or one of the settings {known}, got {wanted!r}"
    )


def _differing(runs: Sequence[RunLog]) -> list[str]:
    names = [name for name in _known_settings(runs) if not _RUN_IDENTITY.fullmatch(name)]
    return [name for name in names if _differs(runs, name)]


def _differs(runs: Sequence[RunLog], name: str) -> bool:
    if name in _OF_THE_ALGORITHM and all(run.settings.get("command") == "train" for run in runs):
        having = [run for run in runs if name not in run.settings or run.settings[name] is not None]
        pairs = {(_value(run, "algo"), _value(run, name)) for run in having}
        if name == "init_std":  # With start_from, None stands for the std that was learned.
            started = [run for run in runs if run.settings.get("start_from")]
            pairs |= {(_value(run, "algo"), json.dumps(run.settings.get(name))) for run in started}
        return len(pairs) > len({algo for algo, _ in pairs})
    return len({_value(run, name) for run in runs}) > 1


def _value(run: RunLog, name: str) -> str:
    """Return a setting as JSON. One that an earlier release lacked equals the value it implies."""
    value = run.comparable_settings.get(name)
    if value is None:
        value = FORMER_SETTINGS.get(str(run.settings.get("command")), {}).get(name)
    # A run's settings hold each list as JSON already.
    return json.dumps(json.dumps(value) if isinstance(value, list) else value)


def _split_where_seeds_repeat(group: RunGroup) -> list[tuple[dict[str, Any], list[RunLog]]]:
    """Split runs with equal settings by their names or folders, unless their seeds all differ.

    Such runs are of experiments whose difference was not recorded, such as a change of code.
    """
    seeds = {run.seed for run in group.runs}
    if len(seeds) < len(group.runs):
        files = [run.file.absolute() for run in group.runs]
        common = Path(os.path.commonpath(files))
        folders = [file.relative_to(common).parts[0] for file in files]
        for names in ([str(run.settings.get("exp_name")) for run in group.runs], folders):
            parts: dict[str, list[RunLog]] = {}
            for name, run in zip(names, group.runs, strict=True):
                parts.setdefault(name, []).append(run)
            sizes = [len({run.file.parent for run in runs}) for runs in parts.values()]
            if len(parts) > 1 and min(sizes) > 1:
                return [({**group.settings, "experiment": k}, runs) for k, runs in parts.items()]
    return [(group.settings, group.runs)]


def headline_figures(runs: Sequence[RunLog]) -> list[Figure]:
    """Choose the return, successes and explained variance, or else losses, or the first keys."""
    figures = _figure("Return", [run.return_key for run in runs])
    figures += _figure("Success rate", [run.key_of("successes") for run in runs])
    figures += _figure("Explained variance", [run.variance_key for run in runs])
    if not figures:
        for name in ("LossAfter", "ValidationLoss"):
            figures += _figure(name, [run.key(name) for run in runs])
    if figures:
        return figures
    all_keys = list(dict.fromkeys(key for run in runs for key in run.series))
    measured = [key for key in all_keys if not match_name(key, _AXIS_KEYS)]
    return [Figure(key, [key]) for key in (measured or all_keys)[:4]]


def figure_of(runs: Sequence[RunLog], key: str) -> Figure | None:
    """Return the figure of a key. A return or an explained variance has each trainer's name too."""
    if match_name(key, names_of("returns")):
        own = [run.key(key) or run.return_key for run in runs]
    elif match_name(key, names_of("variances")):
        own = [run.key(key) or run.variance_key for run in runs]
    else:
        own = [run.key(key) for run in runs]
    return Figure(key, [key, *filter(None, dict.fromkeys(own))]) if any(own) else None


def _figure(title: str, own_keys: Sequence[str | None]) -> list[Figure]:
    """Return a figure if any run has a key for it. Where they all agree, that is its title."""
    # Two spellings of one name count once.
    distinct = list({name_key(key): key for key in own_keys if key}.values())
    if not distinct:
        return []
    return [Figure(distinct[0] if len(distinct) == 1 else title, distinct)]
