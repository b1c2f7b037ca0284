"""The flags that the commands which write a run, or read runs, have in common."""

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import checks
from ..analysis.reader import RunLog, read_runs
from ..baselines.names import BASELINES
from ..parallel.group import Group
from ..parallel.mpi import MPIGroup
from ..storage.files import MAX_BYTES
from ..training.run import saved_settings
from .terminal import print_table


def size(text: str) -> int:
    """Bytes, from a number with an optional K, M, G or T."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?([kmgt]?)i?b?", text.lower())
    if match is None:
        raise ValueError(text)
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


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


def resolved(options: argparse.Namespace, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Each flag as given, or else as in the run that is resumed, or else its default."""
    resuming = options.resume and (options.out / "variant.json").exists()
    saved = saved_settings(options.out) if resuming else {}
    defaults = {**defaults, "seed": 0, "workers": 1}
    given = {name: value for name in defaults if (value := getattr(options, name)) is not None}
    settings = {name: given.get(name, saved.get(name, value)) for name, value in defaults.items()}
    checks.integer("--seed", settings["seed"], 0)
    checks.integer("--workers", settings["workers"])
    if "discount" in settings:
        checks.fraction("--discount", settings["discount"])
    return settings | ({"workers": 1} if options.mpi else {})


def join_group(options: argparse.Namespace) -> Group | None:
    if options.mpi and options.group is None:
        options.group = MPIGroup()
    return options.group


def print_summary(
    options: argparse.Namespace, rows: Sequence[Mapping[str, Any]], keys: Sequence[str]
) -> None:
    if options.group is not None and options.group.rank:
        return
    if rows:
        keys = [key for key in ("Iteration", *keys) if key in rows[-1]]
        shown = np.unique(np.linspace(0, len(rows) - 1, 8).round().astype(int))
        print_table(keys, [[rows[i].get(key) for key in keys] for i in shown])
    print(
        f"{'The' if rows else 'Nothing was left to do. The'} log and the model are in "
        f"{checks.printable(options.out)}"
    )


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
    found = (
        run for path in options.runs for run in read_runs(path, options.max_bytes, exact=False)
    )
    runs = list({run.file.resolve(): run for run in found}.values())
    if len({run.name for run in runs}) == len(runs):
        return runs
    apart = len({run.file.parent for run in runs}) == len(runs)
    return [replace(run, name=str(run.file.parent if apart else run.file)) for run in runs]
