"""The flags that the commands which write a run, or read runs, have in common."""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import checks
from ..analysis.monitors import with_monitors_joined
from ..analysis.reader import read_runs
from ..analysis.run_log import RunLog
from ..baselines.names import BASELINES
from ..parallel.group import Group
from ..parallel.mpi import MPIGroup
from ..storage.files import MAX_BYTES
from ..training.run import saved_settings
from .terminal import print_table

_BYTES_IN_UNIT = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_SUMMARY_ROWS = 8


def size(text: str) -> int:
    """Return the bytes that a number with an optional K, M, G or T stands for."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?([kmgt]?)i?b?", text.lower())
    if match is None:
        raise ValueError(text)  # argparse words the message.
    amount, unit = match.groups()
    return int(float(amount) * _BYTES_IN_UNIT[unit])


def add_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-bytes",
        type=size,
        default=MAX_BYTES,
        metavar="SIZE",
        help="the most data that a file may hold; default: 8G",
    )


def add_writing_flags(parser: argparse.ArgumentParser, default_baseline: str) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="where the log and the model go")
    add("--baseline", choices=BASELINES, help=f"default: {default_baseline}")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--discount", type=float, metavar="X", help="default: 0.99")
    processes = parser.add_mutually_exclusive_group()
    processes.add_argument("--workers", type=int, metavar="N", help="processes; default: 1")
    processes.add_argument("--mpi", action="store_true", help="be one rank under mpiexec")
    add("--resume", action="store_true", help="go on with the run in DIR, with its settings")
    add("--tensorboard", action="store_true", help="also write scalars to DIR/tensorboard")


def resolved(
    options: argparse.Namespace, defaults: Mapping[str, Any], saved: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Take each setting from its flag, or else from the resumed run, or else from the defaults."""
    if saved is None:
        resuming = options.resume and (options.out / "variant.json").exists()
        saved = saved_settings(options.out) if resuming else {}
    settings = {}
    for name, default in {**defaults, "seed": 0, "workers": 1}.items():
        given = getattr(options, name)
        settings[name] = saved.get(name, default) if given is None else given
    checks.integer("--seed", settings["seed"], 0)
    checks.integer("--workers", settings["workers"])
    if "discount" in settings:
        checks.fraction("--discount", settings["discount"])
    if options.mpi:  # A saved count is that of the ranks, and mpiexec has started those.
        settings["workers"] = 1
    return settings


def join_group(options: argparse.Namespace) -> Group | None:
    """Return the MPI group if --mpi was given, and keep it in ``options`` for reporting errors."""
    if options.mpi and options.group is None:
        options.group = MPIGroup()
    return options.group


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
    add_limit(parser)


def runs_of(options: argparse.Namespace) -> list[RunLog]:
    """Read each run that the command line names once, and give them names that differ."""
    by_file = {}
    for path in options.runs:
        for run in read_runs(path, options.max_bytes, exact=False):
            by_file[run.file.resolve()] = run.as_continued()
    runs = with_monitors_joined(list(by_file.values()))
    if len({run.name for run in runs}) == len(runs):
        return runs
    if len({run.file.parent for run in runs}) == len(runs):
        return [replace(run, name=str(run.file.parent)) for run in runs]
    return [replace(run, name=str(run.file)) for run in runs]
