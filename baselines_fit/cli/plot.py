"""Draw the curves of runs as PNG, SVG or PDF."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import checks
from ..analysis import plots
from ..analysis.comparison import (
    Figure,
    RunGroup,
    across_environments,
    briefly_labelled,
    figure_of,
    grouped,
    headline_figures,
)
from ..analysis.curves import AXES, positions_of
from ..analysis.run_log import RunLog
from . import outputs, runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_reading_flags(parser)
    add = parser.add_argument
    add(
        "--key",
        action="append",
        default=[],
        help="a panel; default: the return, the success rate and explained variance",
    )
    add("--x", choices=AXES, help="default: steps if every log has them, or else iteration")
    add(
        "--band",
        choices=plots.BANDS,
        default="interval",
        help="the interquartile mean in its 95%% interval (the default), or the mean in the range",
    )
    add("--smooth", type=int, default=1, metavar="N", help="average over N points; default: 1")
    add("--title", help="a title above the panels")
    add(
        "--label", action="append", default=[], help="one for each group, or for each RUN, in order"
    )
    add("-o", "--out", type=Path, required=True, metavar="FILE", help="ends in .png, .svg or .pdf")


def run(options: argparse.Namespace) -> None:
    checks.choice("the ending of -o", options.out.suffix[1:].lower(), plots.FORMATS)
    checks.integer("--smooth", options.smooth)
    outputs.require_replaceable(options.out, outputs.PLOT)
    logs = runs.runs_of(options)
    filled = [log for log in logs if len(log.frame) and log.series]
    if not filled:
        raise ValueError(f"{logs[0].file} has no numbers to plot yet")
    figures = [_figure(logs, key) for key in options.key] or headline_figures(logs)
    groups = across_environments(grouped(logs, options.group_by))
    if options.label:
        groups = _relabelled(groups, logs, options)
    elif not options.group_by:
        groups = briefly_labelled(groups)
    look = plots.Look(_axis(filled, options.x), options.band, options.smooth, options.title)
    plots.draw(groups, figures, look, options.out)
    print(f"The plot is {checks.printable(options.out)}")


def _figure(logs: Sequence[RunLog], key: str) -> Figure:
    figure = figure_of(logs, key)
    if figure is None:
        known = list(dict.fromkeys(key for log in logs for key in log.series))
        raise ValueError(f"--key must be one of {known}, got {key!r}")
    return figure


def _axis(logs: Sequence[RunLog], chosen: str | None) -> str:
    axis = chosen or "steps"
    lacking = [log for log in logs if positions_of(log, axis) is None]
    if lacking and chosen:
        raise ValueError(f"{lacking[0].file} does not log its {axis}; use --x iteration")
    return "iteration" if lacking else axis


def _relabelled(
    groups: Sequence[RunGroup], logs: Sequence[RunLog], options: argparse.Namespace
) -> list[RunGroup]:
    labels = options.label
    by_argument = [[log for log in logs if log.file.is_relative_to(path)] for path in options.runs]
    fits_arguments = len(labels) == len(by_argument) > 1 and not options.group_by
    if len(labels) == len(groups):
        if fits_arguments and list(map(set, by_argument)) != [set(g.runs) for g in groups]:
            raise ValueError(
                "--label could name each RUN, or the groups that lie across them, "
                f"{[group.label for group in groups]}; give --group-by to name the groups"
            )
        return [group._replace(label=label) for group, label in zip(groups, labels, strict=True)]
    if fits_arguments:
        return [RunGroup(label, {}, own) for label, own in zip(labels, by_argument, strict=True)]
    raise ValueError(
        f"--label was given {len(labels)} times, and the groups are "
        f"{[group.label for group in groups]}"
    )
