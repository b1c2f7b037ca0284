"""Fit a baseline to recorded rollouts, or with --target a regressor to a table."""

import argparse
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..parallel.group import ALONE, together
from ..paths.rollouts.minari import minari_folder
from ..training.run import RunOptions, on_workers
from . import fit_rollouts, fit_table, runs, table_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="rollouts (.npz, D4RL or Minari), or a table"
    )
    runs.add_writing_flags(parser, fit_rollouts.DEFAULTS["baseline"])
    runs.add_limit(parser)
    table_settings.add_flags(parser)


def run(options: argparse.Namespace) -> None:
    group = runs.join_group(options)
    # The target may come from the run that is resumed.
    is_table = bool(runs.resolved(options, {"target": None})["target"])
    kind: Any = fit_table if is_table else fit_rollouts
    if is_table:
        _refuse_flags(options, fit_rollouts.DEFAULTS, kind.DEFAULTS, "rollouts, not a table")
    else:
        _refuse_flags(options, fit_table.DEFAULTS, kind.DEFAULTS, "a table, and needs --target")
    settings = runs.resolved(options, kind.DEFAULTS)
    data = together(group or ALONE, lambda: kind.read(options.file, options.max_bytes, settings))
    if is_table:
        settings = table_settings.completed(settings, len(data.xs))
    else:
        resuming = options.resume and (options.out / "variant.json").exists()
        settings = fit_rollouts.completed(settings, data, resuming)
    recorded = {
        "command": "fit",
        "file": str(options.file),
        "checksum": _checksum(options.file),
        **settings,
    }
    if group is not None:
        recorded["workers"] = group.size
    run_options = RunOptions(
        options.out, recorded, options.resume, options.tensorboard, progress=True
    )
    rows, last_words = on_workers(kind.fit, settings["workers"], group, run_options, data)
    runs.print_summary(options, rows, kind.SHOWN, last_words)


def _refuse_flags(
    options: argparse.Namespace, others: Collection[str], own: Collection[str], purpose: str
) -> None:
    for name in others:
        if name not in own and getattr(options, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for {purpose}")


def _checksum(source: Path) -> str:
    folder = minari_folder(source)
    files = [source] if folder is None else sorted(filter(Path.is_file, folder.rglob("*")))
    checksum = 0
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
