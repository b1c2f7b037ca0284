"""Curves of runs, drawn without a display."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import limits
from ..checks import Array, printable
from ..errors import warn
from ..storage.atomic import atomic_write
from ..storage.files import MARK
from . import statistics
from .comparison import Figure, RunGroup, environments_of, samples_of
from .curves import curve_of, on_one_grid, positions_of, smoothed
from .run_log import RunLog

FORMATS = ("png", "svg", "pdf")
BANDS = ("interval", "range")
_AXIS_LABELS = {"steps": "Environment steps", "time": "Seconds"}
_MAX_POINTS = 2000  # A longer curve is averaged down to this many.
_MAX_BAND_POINTS = 400  # A group has fewer, since its band would be a blur.
_MARKED_POINTS = 20  # A bare line through so few would pass for a smooth course.
_COLOURS = 10  # Matplotlib's cycle has this many. Further groups differ in their line's style.
_LINE_STYLES = ("-", "--", ":", "-.")
# Users' text is never read as mathematics or TeX, and stays text in an SVG.
_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


class Look(NamedTuple):
    """How a plot is drawn. ``axis`` is one of `AXES`, and ``band`` one of `BANDS`."""

    axis: str
    band: str
    smooth: int
    title: str | None


def draw(groups: Sequence[RunGroup], figures: Sequence[Figure], look: Look, file: Path) -> None:
    """Write a panel for each figure and environment, in the format that the file's ending names."""
    environments = environments_of([run for group in groups for run in group.runs])
    panels = len(figures) * len(set(environments.values()))
    limits.require("the panels, one for each key and environment,", panels, limits.PANELS)
    import matplotlib

    picture = io.BytesIO()
    ending = file.suffix[1:].lower()
    with matplotlib.rc_context(_PLAIN_TEXT), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        metadata = {"Software" if ending == "png" else "Creator": MARK}
        _picture(groups, figures, look).savefig(picture, format=ending, dpi=110, metadata=metadata)
    with atomic_write(file) as stream:
        stream.write(picture.getvalue())

    # Matplotlib warns of each character, each time that it is laid out.
    messages = dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning)
    others = [text for text in messages if not text.startswith(("Glyph", "Matplotlib curr"))]
    if len(others) < len(messages) and ending != "svg":
        warn(
            "the font lacks some characters of the labels; write an .svg, give --label, or set "
            "font.family in your matplotlibrc"
        )
    for message in others:
        warn(message)


def _picture(groups: Sequence[RunGroup], figures: Sequence[Figure], look: Look) -> Any:
    import matplotlib.figure

    all_runs = [run for group in groups for run in group.runs]
    environments = environments_of(all_runs)
    names = list(dict.fromkeys(environments.values()))
    panels = [(name, figure) for name in names for figure in figures]
    if len(names) > 1 and len(figures) > 1:
        columns = len(figures)
    else:
        columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    size = (max(6.5, 4.6 * columns), 3.2 * rows + 0.3 + 0.22 * len(groups))
    picture = matplotlib.figure.Figure(size, layout="constrained")
    if look.title is not None:
        picture.suptitle(printable(look.title))

    nouns = dict.fromkeys(run.count.noun for run in all_runs if len(run.frame))
    label = _AXIS_LABELS.get(look.axis) or printable(" or ".join(nouns))
    label = label[:1].upper() + label[1:]
    has_marks = False
    for place, (environment, figure) in enumerate(panels, start=1):
        axes = picture.add_subplot(rows, columns, place)
        for number, group in enumerate(groups):
            runs = [run for run in group.runs if environments[run] == environment]
            has_marks |= _draw_runs(axes, runs, figure, look, _style(number))
        title = figure.title
        if len(names) > 1:
            title = f"{environment or 'Environment not named'}\n{title}"
        _format_axes(axes, title, look.axis, label)
    if not any(axes.lines for axes in picture.axes):
        raise ValueError(f"no run has a number yet for {[figure.title for figure in figures]}")
    _add_legend(picture, groups, columns, has_marks)
    return picture


def _style(number: int) -> dict[str, Any]:
    cycle, colour = divmod(number, _COLOURS)
    return {"color": f"C{colour}", "linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)]}


def _format_axes(axes: Any, title: str, axis: str, label: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set(title="\n".join(map(printable, title.split("\n"))), xlabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=axis != "time"))
    if axis == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    bottom, top = axes.get_ylim()
    if "explained" in title.lower() and bottom < -1 and top > 0:
        axes.set_ylim(-1, 1.05)  # One very bad row would flatten the rest.


def _add_legend(picture: Any, groups: Sequence[RunGroup], columns: int, has_marks: bool) -> None:
    from matplotlib.lines import Line2D

    handles = []
    labels = []
    for number, group in enumerate(groups):
        label = textwrap.shorten(printable(group.label), 280, placeholder="…")
        if len(group.runs) > 1:
            label += f" ({len(group.runs)} runs)"
        handles.append(Line2D([], [], **_style(number)))
        labels.append(textwrap.fill(label, 70))
    if has_marks:
        handles.append(Line2D([], [], color="black", marker="x", linestyle=""))
        labels.append("rolled back")
    all_short = max(map(len, labels)) < 28
    legend_columns = 2 * columns if all_short else 1
    picture.legend(handles, labels, loc="outside lower center", frameon=False, ncols=legend_columns)


def _draw_runs(
    axes: Any, runs: Sequence[RunLog], figure: Figure, look: Look, style: dict[str, Any]
) -> bool:
    """Draw a group's curve with a cross at each rollback. Return whether there was a cross."""
    most_points = _MAX_POINTS if len(runs) == 1 else _MAX_BAND_POINTS
    curves = {}
    rollbacks: set[float] = set()
    for run in runs:
        key = run.key(*figure.keys)
        positions = positions_of(run, look.axis)
        if key is None or positions is None or not np.isfinite(run.series[key]).any():
            continue
        curves[run] = smoothed(curve_of(positions, run.series[key]), look.smooth, most_points)
        for counts in run.ending_in("RolledBack").values():
            rollbacks.update(positions[counts > 0].tolist())
    if not curves:
        return False

    grid, values = on_one_grid(list(curves.values()), most_points)
    if look.band == "interval":
        columns = dict(zip(curves, values.T, strict=True))
        samples = samples_of([run for run in runs if run in curves])
        values = np.column_stack([_mean([columns[run] for run in own]) for own in samples])
    line, low, high = _line_and_band(values, look.band)
    colour = style["color"]
    axes.plot(grid, line, marker="o" if len(grid) <= _MARKED_POINTS else "", markersize=4, **style)
    if values.shape[1] > 1:
        axes.fill_between(grid, low, high, color=colour, alpha=0.2, linewidth=0)
    if rollbacks:
        marked = sorted(rollbacks)
        heights = np.interp(marked, grid, line)
        axes.plot(marked, heights, "x", color=colour, markersize=8, markeredgewidth=2)
    return bool(rollbacks)


def _mean(columns: list[Array]) -> Array:
    """Return the mean of those columns that have a value at each point."""
    return np.ma.masked_invalid(columns).mean(axis=0).filled(np.nan)


def _line_and_band(values: Array, band: str) -> Array:
    """Return the line and the band's two edges, from a column for each run that has NaN in gaps.

    They are the interquartile mean and its interval, or the mean and the range.
    """
    ordered = np.sort(values, axis=1)  # NaN goes last.
    counts = np.isfinite(values).sum(axis=1)
    result = np.full((3, len(values)), np.nan)
    for count in np.unique(counts[counts > 0]):
        points = counts == count
        present = ordered[points, :count]
        if band == "interval" and count >= statistics.FEWEST_FOR_AN_INTERVAL:
            edges = statistics.interval([present])
            result[:, points] = (statistics.interquartile_mean(present), *edges)
        else:
            result[:, points] = (present.mean(axis=1), present[:, 0], present[:, -1])
    return result
