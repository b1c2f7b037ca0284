"""The flags that the commands which write a run, or read runs, have in common."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import checks
from ..analysis.monitors import with_monitors_joined
from ..analysis.reader import read_runs
from ..analysis.run_log import RunLog
from ..errors import NotDoneError, warn
from ..parallel.group import Group
from ..parallel.mpi import MPIGroup
from ..runs.settings import Setting
from . import flags
from .terminal import print_table

_SUMMARY_ROWS = 8


def add_writing_flags(parser: argparse.ArgumentParser, settings: Mapping[str, Setting]) -> None:
    """Add a flag for each of these settings, and those that any run has."""
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="where the log and the model go")
    add("--resume", action="store_true", help="go on with the run in DIR, with its settings")
    add("--tensorboard", action="store_true", help="also write scalars to DIR/tensorboard")
    for name, setting in settings.items():
        if name != "workers":
            flags.add_setting(parser, setting)
    processes = parser.add_mutually_exclusive_group()
    flags.add_setting(processes, settings["workers"])
    processes.add_argument("--mpi", action="store_true", help="be one rank under mpiexec")


def join_group(options: argparse.Namespace) -> Group | None:
    """Return the MPI group if --mpi was given, and keep it in ``options`` for reporting errors."""
    if options.mpi:
        options.group = MPIGroup()
    return options.group


def require_a_fit(rows: Sequence[Mapping[str, Any]]) -> None:
    """Raise if a model had failures in these rows, and not one fit that it kept."""
    for key in dict.fromkeys(key for row in rows for key in row if key.endswith("RolledBack")):
        losses = [row.get(key.replace("RolledBack", "LossAfter"), np.nan) for row in rows]
        if any(row.get(key) for row in rows) and not np.isfinite(losses).any():
            raise NotDoneError(f"every fit was rolled back ({key}); show names the first cause")


def print_summary(
    options: argparse.Namespace,
    rows: Sequence[Mapping[str, Any]],
    keys: Sequence[str],
    last_words: str = "",
) -> None:
    """On rank 0, print a few evenly spaced rows of the log, and say where the run is."""
    if options.group is not None and options.group.rank != 0:
        return
    where = f"The log and the model are in {checks.printable(options.out)}"
    if not rows:
        print(f"Nothing was left to do. {where}")
        return
    keys = [key for key in ("Iteration", *keys) if key in rows[-1]]
    shown = np.unique(np.linspace(0, len(rows) - 1, _SUMMARY_ROWS).round().astype(int))
    print_table(keys, [[rows[index].get(key) for key in keys] for index in shown])
    if last_words:
        print(last_words)
    print(where)


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="a log, a run's directory or a folder of runs",
    )
    add(
        "--group-by",
        action="append",
        default=[],
        metavar="SETTING",
        help="default: all that differ",
    )
    flags.add_limit(parser)


def runs_of(options: argparse.Namespace) -> list[RunLog]:
    """Read each run that the command line names once, and give them names that differ."""
    by_place = {}
    for path in options.runs:
        for run in read_runs(path, options.max_bytes, exact=False):
            by_place[run.file.resolve(), run.part] = run.as_continued()
    runs = with_monitors_joined(list(by_place.values()))
    if len(counting := {run.trainer: run.kind.events_count for run in runs}) > 1:
        for name in (name for name in counting if counting[name] == "vector step"):
            warn(f"{name} logs one step for all its parallel environments, and not their number")

    if len({run.name for run in runs}) == len(runs):
        return runs
    if len({run.file.parent for run in runs}) == len(runs):
        return [replace(run, name=str(run.file.parent)) for run in runs]
    return [replace(run, name=str(run.file / run.part)) for run in runs]
