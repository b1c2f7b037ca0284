"""Fit a baseline to recorded rollouts, or with --target a regressor to a table."""

import argparse
import zlib
from pathlib import Path
from typing import Any

from ..parallel.group import ALONE, together
from ..training.run import RunOptions, on_workers
from . import fit_rollouts, fit_table, runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="an .npz of rollouts, or a table")
    runs.add_writing_flags(parser, fit_rollouts.DEFAULTS["baseline"])
    runs.add_limit(parser)
    table_flags = parser.add_argument_group("for a table")
    add = table_flags.add_argument
    add("--target", action="append", metavar="COLUMN", help="a column to predict; may be repeated")
    add(
        "--ignore",
        action="append",
        metavar="COLUMN",
        help="a column that is no input; may be repeated",
    )
    fit_table.add_decimal_flag(table_flags)
    add("--epochs", type=int, metavar="N", help="default: 100")
    add("--learning-rate", type=float, metavar="X", help="default: 0.003")
    add(
        "--validation",
        type=float,
        metavar="SHARE",
        help="rows to hold out; default: 0, or 0.2 with --patience",
    )
    add(
        "--patience",
        type=int,
        metavar="N",
        help="stop after N epochs with no better validation loss",
    )
    add(
        "--anneal",
        type=float,
        metavar="FACTOR",
        help="multiplies the learning rate after each epoch",
    )


def run(options: argparse.Namespace) -> None:
    group = runs.join_group(options)
    kind: Any = fit_table if runs.resolved(options, {"target": None})["target"] else fit_rollouts
    for name in {**fit_table.DEFAULTS, **fit_rollouts.DEFAULTS}.keys() - kind.DEFAULTS.keys():
        if getattr(options, name) is not None:
            what = "rollouts, not a table" if kind is fit_table else "a table, and needs --target"
            raise ValueError(f"--{name.replace('_', '-')} is for {what}")
    settings = runs.resolved(options, kind.DEFAULTS)
    data = together(group or ALONE, lambda: kind.read(options.file, options.max_bytes, settings))
    described = {
        "command": "fit",
        "file": str(options.file),
        "checksum": _checksum(options.file),
        **settings,
    }
    described |= {"workers": group.size} if group else {}
    run_options = RunOptions(
        options.out, described, options.resume, options.tensorboard, progress=True
    )
    runs.print_summary(
        options, on_workers(kind.fit, settings["workers"], group, run_options, data), kind.SHOWN
    )


def _checksum(file: Path) -> str:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
