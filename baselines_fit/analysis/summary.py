"""Summaries of runs and of groups of runs, in the form that ``show --json`` prints."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .comparison import Figure, RunGroup, across_environments
from .diagnosis import diagnose
from .learning import learning_of
from .outlier_seeds import outlier_seeds
from .run_log import RunLog
from .scores import Scores


def summarise(
    logs: Sequence[RunLog], groups: Sequence[RunGroup], figures: Sequence[Figure]
) -> dict[str, Any]:
    """Return all that `show` says about these runs and their groups."""
    pooled = across_environments(groups)
    scores = Scores(pooled)
    keys = [key for figure in figures for key in figure.keys]
    return {
        "runs": [_summarise_run(log) for log in logs],
        "groups": [_summarise_group(group, keys, scores) for group in groups],
        "across_environments": [
            _described(group, scores) for group in pooled if len(pooled) < len(groups)
        ],
        "comparisons": scores.comparisons(pooled),
        "not_scored": [log.name for group in groups for log in scores.left_out(group)],
    }


def _described(group: RunGroup, scores: Scores) -> dict[str, Any]:
    return {
        "label": group.label,
        "settings": group.settings,
        "runs": [log.name for log in group.runs],
        "return": scores.summary(group),
    }


def _summarise_run(log: RunLog) -> dict[str, Any]:
    """Return a run's settings, the figures of each key, and what went wrong."""
    learning = learning_of(log)
    return {
        "name": log.name,
        "file": str(log.file),
        "rows": len(log.frame),
        "settings": log.settings,
        "return_key": log.return_key,
        "learning": learning and learning._asdict(),
        "keys": {key: _figures(log, key) for key in log.frame},
        "findings": [finding._asdict() for finding in diagnose(log)],
    }


def _summarise_group(group: RunGroup, keys: Sequence[str], scores: Scores) -> dict[str, Any]:
    """Return where a group's runs ended in each of these keys, and which runs went astray."""
    last = {}
    for key in keys:
        ends = [_figures(log, own)["last"] for log in group.runs if (own := log.key(key))]
        if values := [end for end in ends if isinstance(end, int | float)]:
            last[key] = {"mean": sum(values) / len(values), "min": min(values), "max": max(values)}
    return {**_described(group, scores), "last": last, "astray": list(outlier_seeds(group.runs))}


def _figures(log: RunLog, key: str) -> dict[str, Any]:
    """Return the first, last, least and greatest value, of the rows that have one."""
    values = log.frame[key].dropna()
    if len(values) == 0:
        return {"first": None, "last": None, "min": None, "max": None}
    first, last = values.iloc[[0, -1]].tolist()
    numbers = log.series.get(key, np.array([np.nan]))
    return {
        "first": first,
        "last": last,
        "min": float(np.fmin.reduce(numbers)),
        "max": float(np.fmax.reduce(numbers)),
    }
