"""Repeat a recorded failure, and say where the first non-finite value arose."""

import argparse
from pathlib import Path

from ..checks import printable
from ..fitting.replay import replay
from ..fitting.saving import model_from
from ..storage.files import read_npz
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FAILURE.npz", help="a record beside failures.jsonl"
    )
    flags.add_limit(parser)


def run(options: argparse.Namespace) -> None:
    record = read_npz(options.file, options.max_bytes)
    model = model_from(options.file, record, {})
    for sentence in replay(options.file, model, record):
        print(printable(sentence))
