"""Summarise a run or compare several, and say what went wrong."""

import argparse
import json
import math
from collections.abc import Mapping
from typing import Any

from ..analysis.comparison import grouped, headline_keys
from ..analysis.reader import RunLog
from ..analysis.summary import summarise_group, summarise_run
from ..checks import printable
from . import runs
from .terminal import number, print_table, sparkline

_LISTED_FILES = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_reading_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")


def run(options: argparse.Namespace) -> None:
    logs = runs.runs_of(options)
    headline = headline_keys(logs)
    summaries = [summarise_run(log) for log in logs]
    groups = [summarise_group(group, headline) for group in grouped(logs, options.group_by)]
    if options.json:
        print(json.dumps(_strict_json({"runs": summaries, "groups": groups}), indent=2))
        return

    if len(logs) == 1:
        _print_run(logs[0], summaries[0])
    else:
        _print_groups(groups, headline)
    strays = [stray for group in groups for stray in group["astray"]]
    for stray in strays:
        _print_stray(stray)
    for summary in summaries:
        prefix = f"{summary['name']}: " if len(logs) > 1 else ""
        for finding in summary["findings"]:
            _print_finding(finding, prefix)
    if not strays and not any(summary["findings"] for summary in summaries):
        print("Nothing looks amiss.")


def _print_run(log: RunLog, summary: Mapping[str, Any]) -> None:
    print(printable(f"{log.name}: {summary['rows']} rows in {log.file}"))
    if log.settings:
        print(printable(", ".join(f"{name}={value}" for name, value in log.settings.items())))
    rows = []
    for key, figures in summary["keys"].items():
        row = [key, figures["first"], figures["last"]]
        if key in log.series:
            row += [figures["min"], figures["max"], sparkline(log.series[key])]
        else:
            row += ["", "", ""]
        rows.append(row)
    print_table(["Key", "First", "Last", "Least", "Greatest", "Course"], rows, text_columns=1)


def _print_groups(groups: list[dict[str, Any]], keys: list[str]) -> None:
    rows = []
    for group in groups:
        cells = [_last_value_cell(group, key) for key in keys]
        rows.append([group["label"], len(group["runs"]), *cells])
    print_table(["Group", "Runs", *(f"Last {key}" for key in keys)], rows, text_columns=1)


def _last_value_cell(group: Mapping[str, Any], key: str) -> str:
    last = group["last"].get(key)
    if last is None:
        return ""
    if len(group["runs"]) == 1:
        return number(last["mean"])
    return f"{number(last['mean'])} ({number(last['min'])} to {number(last['max'])})"


def _print_stray(stray: Mapping[str, Any]) -> None:
    seed = "" if stray["seed"] is None else f" (seed {stray['seed']})"
    message = (
        f"Warning: {stray['run']}{seed} went astray: its {stray['key']} leaves the other "
        f"runs' from iteration {number(stray['iteration'])}."
    )
    print(printable(message))


def _print_finding(finding: Mapping[str, Any], prefix: str) -> None:
    print(printable(f"Warning: {prefix}{finding['message']}"))
    files = finding["files"]
    for file in files[:_LISTED_FILES]:
        print(f"  Record: {printable(file)}")
    if len(files) > _LISTED_FILES:
        print(f"  {len(files) - _LISTED_FILES} more are listed in failures.jsonl.")
    print(f"  {finding['advice']}")


def _strict_json(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None, and whole floats with integers."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        if value.is_integer() and abs(value) < 2**53:
            return int(value)
    return value
