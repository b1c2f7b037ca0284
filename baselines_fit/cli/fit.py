"""Fit a baseline to recorded rollouts, or with --target a regressor to a table."""

import argparse
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..data.rollouts.minari import minari_folder
from ..parallel.group import ALONE, together
from ..runs.resuming import resumed_settings
from ..runs.run import RunOptions, on_workers
from ..runs.settings import Setting
from . import fit_rollouts, fit_settings, fit_table, flags, runs
from .fit_settings import FIT_EITHER, FIT_ROLLOUTS, FIT_TABLE, STOPPING


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="rollouts (.npz, D4RL or Minari), or a table"
    )
    runs.add_writing_flags(parser, FIT_EITHER)
    flags.add_limit(parser)
    for title, settings in (
        ("for rollouts", FIT_ROLLOUTS),
        ("for a table", FIT_TABLE),
        ("for a table, or for rollouts that are a single batch", STOPPING),
    ):
        section = parser.add_argument_group(title)
        for setting in settings.values():
            flags.add_setting(section, setting)


def run(options: argparse.Namespace) -> None:
    group = runs.join_group(options)
    saved = resumed_settings(options.out, group or ALONE) if options.resume else {}
    is_table = bool(options.target or saved.get("target"))
    if is_table:
        _refuse_flags(options, FIT_ROLLOUTS, "rollouts, not a table")
    else:
        _refuse_flags(options, FIT_TABLE, "a table, and needs --target")
    declared = (FIT_TABLE if is_table else FIT_ROLLOUTS) | STOPPING | FIT_EITHER
    settings = {name: flags.chosen(s, options, saved) for name, s in declared.items()}
    if group is not None:
        settings["workers"] = group.size

    kind: Any = fit_table if is_table else fit_rollouts
    data = together(group or ALONE, lambda: kind.read(options.file, options.max_bytes, settings))
    if is_table:
        settings = fit_settings.completed(settings, len(data.xs))
    else:
        settings = fit_rollouts.completed(settings, data, resuming=bool(saved))
    source = {"file": str(options.file), "checksum": _checksum(options.file)}
    recorded = {"command": "fit", **source, **settings}
    run_options = RunOptions(
        options.out,
        recorded,
        fit_settings.MAY_CHANGE,
        options.resume,
        options.tensorboard,
        progress=True,
    )
    rows, last_words = on_workers(kind.fit, group, run_options, data)
    runs.require_a_fit(rows)
    runs.print_summary(options, rows, kind.SHOWN, last_words)


def _refuse_flags(options: argparse.Namespace, others: Mapping[str, Setting], purpose: str) -> None:
    for name, setting in others.items():
        if getattr(options, name) is not None:
            raise ValueError(f"{flags.flag_of(setting)} is for {purpose}")


def _checksum(source: Path) -> str:
    folder = minari_folder(source)
    files = [source] if folder is None else sorted(filter(Path.is_file, folder.rglob("*")))
    checksum = 0
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
