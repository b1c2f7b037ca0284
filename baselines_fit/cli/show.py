"""Summarise a run or compare several, and say what went wrong."""

import argparse
import json
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..analysis.comparison import RunGroup, grouped, headline_keys, strays
from ..analysis.diagnosis import diagnose
from ..analysis.reader import RunLog
from ..checks import Array, printable
from . import runs
from .terminal import number, print_table

_FIGURES = ("first", "last", "min", "max")
_SPARK_WIDTH = 16
_LISTED_FILES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_reading_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")


def run(options: argparse.Namespace) -> None:
    logs = runs.runs_of(options)
    headline = headline_keys(logs)
    summaries = [_summary(log) for log in logs]
    groups = [_comparison(group, headline) for group in grouped(logs, options.group_by)]
    if options.json:
        print(json.dumps(_strict({"runs": summaries, "groups": groups}), indent=2))
        return
    if len(logs) == 1:
        _print_run(logs[0], summaries[0])
    else:
        _print_groups(groups, headline)
    for summary in summaries:
        for finding in summary["findings"]:
            where = f"{summary['name']}: " * (len(logs) > 1)
            print(printable(f"Warning: {where}{finding['message']}"))
            for file in finding["files"][:_LISTED_FILES]:
                print(f"  Record: {printable(file)}")
            if len(finding["files"]) > _LISTED_FILES:
                print(
                    f"  {len(finding['files']) - _LISTED_FILES} more are listed in failures.jsonl."
                )
            print(f"  {finding['advice']}")
    if not any(summary["findings"] for summary in summaries) and not any(
        g["astray"] for g in groups
    ):
        print("Nothing looks amiss.")


def _figures(log: RunLog, key: str) -> dict[str, Any]:
    """Of the rows that have a value."""
    values = log.frame[key].dropna()
    if not len(values):
        return dict.fromkeys(_FIGURES)
    first, last = values.iloc[[0, -1]].tolist()
    series = log.series.get(key, np.array([np.nan]))
    return {
        "first": first,
        "last": last,
        "min": float(np.fmin.reduce(series)),
        "max": float(np.fmax.reduce(series)),
    }


def _summary(log: RunLog) -> dict[str, Any]:
    return {
        "name": log.name,
        "file": str(log.file),
        "rows": len(log.frame),
        "settings": log.settings,
        "keys": {key: _figures(log, key) for key in log.frame},
        "findings": [finding._asdict() for finding in diagnose(log)],
    }


def _comparison(group: RunGroup, keys: list[str]) -> dict[str, Any]:
    last = {}
    for key in keys:
        ends = (_figures(log, own)["last"] for log in group.runs if (own := log.key(key)))
        if values := [value for value in ends if isinstance(value, int | float)]:
            last[key] = {"mean": sum(values) / len(values), "min": min(values), "max": max(values)}
    astray = [
        {"run": log.name, "seed": log.settings.get("seed"), "key": key, "iteration": iteration}
        for log, key, iteration in strays(group)
    ]
    names = [log.name for log in group.runs]
    return {
        "label": group.label,
        "settings": group.settings,
        "runs": names,
        "last": last,
        "astray": astray,
    }


def _print_run(log: RunLog, summary: Mapping[str, Any]) -> None:
    print(printable(f"{log.name}: {summary['rows']} rows in {log.file}"))
    if log.settings:
        print(printable(", ".join(f"{name}={value}" for name, value in log.settings.items())))
    rows = []
    for key, figures in summary["keys"].items():
        numeric = key in log.series
        shown = [
            figures[name] if numeric or name in ("first", "last") else None for name in _FIGURES
        ]
        rows.append([key, *shown, _sparkline(log.series[key]) if numeric else ""])
    print_table(["Key", "First", "Last", "Least", "Greatest", "Course"], rows, text_columns=1)


def _print_groups(groups: list[dict[str, Any]], keys: list[str]) -> None:
    def cell(last: Mapping[str, Any] | None, runs: int) -> str:
        if last is None:
            return ""
        return number(last["mean"]) + f" ({number(last['min'])} to {number(last['max'])})" * (
            runs > 1
        )

    rows = [
        [g["label"], len(g["runs"]), *(cell(g["last"].get(k), len(g["runs"])) for k in keys)]
        for g in groups
    ]
    print_table(["Group", "Runs", *(f"Last {key}" for key in keys)], rows, text_columns=1)
    for stray in (stray for group in groups for stray in group["astray"]):
        seed = "" if stray["seed"] is None else f" (seed {stray['seed']})"
        print(
            printable(
                f"Warning: {stray['run']}{seed} went astray: its {stray['key']} leaves the other "
                f"runs' from iteration {number(stray['iteration'])}."
            )
        )


def _sparkline(values: Array) -> str:
    levels = "▁▂▃▄▅▆▇█" if "utf" in (sys.stdout.encoding or "").lower() else "_.,-~=*#"
    parts = np.array_split(values, max(1, min(_SPARK_WIDTH, len(values))))
    finite = (part[np.isfinite(part)] for part in parts)
    means = np.array([(part / len(part)).sum() / 2 if len(part) else np.nan for part in finite])
    low, high = np.fmin.reduce(means), np.fmax.reduce(means)
    heights = (means - low) / (high - low) if high - low > 1e-12 * abs(high) else means * 0
    return "".join(" " if math.isnan(h) else levels[round(h * (len(levels) - 1))] for h in heights)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    if isinstance(value, float):
        return (
            None
            if not math.isfinite(value)
            else int(value)
            if value % 1 == 0 and abs(value) < 2**53
            else value
        )
    return value
