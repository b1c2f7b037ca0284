"""Summarise a run or compare several, and say what went wrong."""

import argparse
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..analysis.comparison import Figure, grouped, headline_figures
from ..analysis.learning import VERDICTS
from ..analysis.run_log import RunLog
from ..analysis.summary import summarise
from ..analysis.trainers import ENVIRONMENT_SETTINGS, EVENT_STEP
from ..checks import printable
from ..runs.resuming import SEEDS_FILE, unbegun_runs
from . import runs
from .show_scores import print_scores
from .terminal import number, print_table, print_wrapped, shortened, sparkline

_LEADING_KEYS = 10
_LEADING_SETTINGS = ("algo", "baseline", "seed")
# Where a log has room for more than its returns and the like, these come first.
_TELLING = re.compile(r"(?i)(?<!target)entropy$|kl$|lossafter$|validation|^iterationtime$")
_LISTED_FILES = 5
_CELL_WIDTH = 24
_SETTING_WIDTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_reading_flags(parser)
    parser.add_argument("--all", action="store_true", help="print all keys and settings of one run")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")


def run(options: argparse.Namespace) -> None:
    logs = runs.runs_of(options)
    if options.all and len(logs) > 1:
        raise ValueError(f"--all is for one run, and there are {len(logs)}; --json has all keys")
    figures = headline_figures(logs)
    report = summarise(logs, grouped(logs, options.group_by), figures)
    lots = (file.parent for path in options.runs for file in path.rglob(SEEDS_FILE))
    report["not_begun"] = [name for folder in lots for name in unbegun_runs(folder)]
    if options.json:
        print(json.dumps(_strict_json(report), indent=2))
        return

    summaries = report["runs"]
    groups = report["groups"]
    _print_learning(summaries)
    if len(logs) == 1:
        _print_run(logs[0], summaries[0], options.all)
    else:
        _print_groups(groups, figures)
        print_scores(report)
    outliers = [outlier for group in groups for outlier in group["astray"]]
    for outlier in outliers:
        _print_outlier_seed(
            outlier, next(log.count.noun for log in logs if log.name == outlier["run"])
        )
    for summary in summaries:
        prefix = f"{summary['name']}: " if len(logs) > 1 else ""
        for finding in summary["findings"]:
            _print_finding(finding, prefix)
    if names := report["not_begun"]:
        more = f", nor have {len(names) - 1} more" * (len(names) > 1)
        print_wrapped(f"Warning: the study is unfinished. {names[0]} has not begun{more}.")
    elif empty := [summary["name"] for summary in summaries if not summary["rows"]]:
        print_wrapped(f"There are no rows yet in the log of {', '.join(empty)}.")
    elif not outliers and not any(summary["findings"] for summary in summaries):
        print("Nothing looks amiss.")


def _print_learning(summaries: list[dict[str, Any]]) -> None:
    judged = [summary["learning"] for summary in summaries if summary["learning"]]
    unfinished = [f for each in summaries for f in each["findings"] if f["kind"] == "unfinished"]
    if len(summaries) == 1:
        if sentences := [each["message"] for each in (*unfinished, *judged)]:
            print_wrapped(" So far: ".join(sentences))
    elif judged:
        counts = Counter(each["verdict"] for each in judged)
        listed = ", ".join(f"{counts[name]} {VERDICTS[name]}" for name in VERDICTS if counts[name])
        so_far = f" so far, with {len(unfinished)} unfinished" if unfinished else ""
        print_wrapped(f"Of {len(summaries)} runs, {listed}{so_far}.")


def _leading_keys(log: RunLog, summary: Mapping[str, Any]) -> list[str]:
    """Return the keys that say how a run went, those of its findings, and others to fill up."""
    kinds = ("returns", "successes", "lengths")
    leading = [log.key_of("steps") or log.key(EVENT_STEP), log.training_return_key]
    leading += [*map(log.key_of, kinds), log.variance_key]
    leading += [finding["key"] for finding in summary["findings"]]
    of_info = str(log.settings.get("log_info"))  # This is a list in JSON.
    for key in summary["keys"]:
        names = (json.dumps(name, ensure_ascii=False) for name in (key, key.removesuffix("_sum")))
        leading += [key for name in names if name in of_info]
    keys = list(dict.fromkeys(key for key in leading if key and key in summary["keys"]))
    others = [key for key in summary["keys"] if key not in keys]
    others.sort(key=lambda key: (not _TELLING.search(key), "loss" not in key.lower()))
    return keys + others[: max(0, _LEADING_KEYS - len(keys))]


def _print_run(log: RunLog, summary: Mapping[str, Any], whole: bool) -> None:
    files = ", ".join(map(str, log.joined_files or [log.file]))
    print(printable(f"{log.name}: {summary['rows']} rows in {files}"))
    names = log.settings if whole else (*ENVIRONMENT_SETTINGS, *_LEADING_SETTINGS)
    if given := {name: log.settings[name] for name in names if log.settings.get(name) is not None}:
        print_wrapped(", ".join(f"{k}={shortened(v, _SETTING_WIDTH)}" for k, v in given.items()))
    if not summary["rows"]:
        return
    rows = []
    for key in summary["keys"] if whole else _leading_keys(log, summary):
        figures = summary["keys"][key]
        row = [key, *(shortened(number(figures[end]), _CELL_WIDTH) for end in ("first", "last"))]
        if key in log.series:
            row += [figures["min"], figures["max"], sparkline(log.series[key])]
        else:
            row += ["", "", ""]
        rows.append(row)
    print_table(["Key", "First", "Last", "Least", "Greatest", "Course"], rows, text_columns=1)
    if rest := len(summary["keys"]) - len(rows):
        print(f"--all shows the other {rest} keys, and all settings.")


def _print_groups(groups: list[dict[str, Any]], figures: list[Figure]) -> None:
    rows = []
    for group in groups:
        cells = [_last_value_cell(group, figure) for figure in figures]
        rows.append([group["label"], len(group["runs"]), *cells])
    header = ["Group", "Runs", *(f"Last {figure.title}" for figure in figures)]
    print_table(header, rows, text_columns=1)


def _last_value_cell(group: Mapping[str, Any], figure: Figure) -> str:
    last = next((group["last"][key] for key in figure.keys if key in group["last"]), None)
    if last is None:
        return ""
    if len(group["runs"]) == 1:
        return number(last["mean"])
    return f"{number(last['mean'])} ({number(last['min'])} to {number(last['max'])})"


def _print_outlier_seed(outlier: Mapping[str, Any], noun: str) -> None:
    seed = "" if outlier["seed"] is None else f" (seed {outlier['seed']})"
    message = (
        f"Warning: {outlier['run']}{seed} went astray: its {outlier['key']} leaves the other "
        f"runs' from {noun} {number(outlier['iteration'])}."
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
