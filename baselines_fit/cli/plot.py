"""Draw the curves of runs as PNG, SVG or PDF."""

import argparse
from pathlib import Path

from .. import checks
from ..analysis import plots
from ..analysis.comparison import grouped, headline_keys
from . import runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_reading_flags(parser)
    add = parser.add_argument
    add(
        "--key",
        action="append",
        default=[],
        help="a panel; default: the return and explained variance",
    )
    add("--smooth", type=int, default=1, metavar="N", help="average over N rows; default: 1")
    add("-o", "--out", type=Path, required=True, metavar="FILE", help="ends in .png, .svg or .pdf")


def run(options: argparse.Namespace) -> None:
    checks.choice("the ending of -o", options.out.suffix[1:].lower(), plots.FORMATS)
    checks.integer("--smooth", options.smooth)
    logs = runs.runs_of(options)
    known = list(dict.fromkeys(key for log in logs for key in log.series))
    has_rows = any(len(log.frame) for log in logs)
    if not has_rows or not known:
        raise ValueError(f"{logs[0].file} has no numbers to plot yet")
    for key in options.key:
        if not any(log.key(key) for log in logs):
            raise ValueError(f"--key must be one of {known}, got {key!r}")
    keys = options.key or headline_keys(logs)
    plots.draw(grouped(logs, options.group_by), keys, options.smooth, options.out)
    print(f"The plot is {checks.printable(options.out)}")
