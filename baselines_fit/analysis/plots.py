"""Curves of runs, drawn without a display."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import printable
from ..storage.atomic import atomic_write
from .comparison import RunGroup, aligned
from .diagnosis import ending_in

FORMATS = ("png", "svg", "pdf")
_MAX_POINTS = 2000  # A longer curve is averaged down to this many.
_COLOURS = 10  # Matplotlib's cycle has this many. Further groups differ in their line's style.
_LINE_STYLES = ("-", "--", ":", "-.")
# Users' text is never read as mathematics or TeX, and stays text in an SVG.
_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def draw(groups: Sequence[RunGroup], keys: Sequence[str], smooth: int, file: Path) -> None:
    """Write a picture with a panel for each key, in the format that the file's ending names.

    A group is drawn as its runs' mean, in a band from the least to the greatest.
    """
    import matplotlib

    picture = io.BytesIO()
    with matplotlib.rc_context(_PLAIN_TEXT):
        figure = _figure(groups, keys, smooth)
        figure.savefig(picture, format=file.suffix[1:].lower(), dpi=110)
    with atomic_write(file) as stream:
        stream.write(picture.getvalue())


def _figure(groups: Sequence[RunGroup], keys: Sequence[str], smooth: int) -> Any:
    from matplotlib.figure import Figure

    columns = 2 if len(keys) == 4 else min(len(keys), 3)
    rows = math.ceil(len(keys) / columns)
    width = max(6.5, 4.6 * columns)
    height = 3.2 * rows + 0.3 + 0.22 * len(groups)
    figure = Figure((width, height), layout="constrained")
    has_marks = False
    for place, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows, columns, place, title=printable(key), xlabel="Iteration")
        for number, group in enumerate(groups):
            if _draw_group(axes, group, key, smooth, _style(number)):
                has_marks = True
        _format_axes(axes, key)
    _add_legend(figure, groups, columns, has_marks)
    return figure


def _style(number: int) -> dict[str, Any]:
    cycle, colour = divmod(number, _COLOURS)
    return {"color": f"C{colour}", "linestyle": _LINE_STYLES[cycle % len(_LINE_STYLES)]}


def _format_axes(axes: Any, key: str) -> None:
    from matplotlib.ticker import MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    axes.grid(alpha=0.3)
    bottom, top = axes.get_ylim()
    if "explained" in key.lower() and bottom < -1 and top > 0:
        axes.set_ylim(-1, 1.05)  # One very bad row would flatten the rest.


def _add_legend(figure: Any, groups: Sequence[RunGroup], columns: int, has_marks: bool) -> None:
    from matplotlib.lines import Line2D

    handles = []
    labels = []
    for number, group in enumerate(groups):
        label = printable(group.label)
        if len(group.runs) > 1:
            label += f" ({len(group.runs)} runs)"
        handles.append(Line2D([], [], **_style(number)))
        labels.append(textwrap.fill(label, 70))
    if has_marks:
        handles.append(Line2D([], [], color="black", marker="x", linestyle=""))
        labels.append("rolled back")
    all_short = max(map(len, labels)) < 28
    legend_columns = 2 * columns if all_short else 1
    figure.legend(handles, labels, loc="outside lower center", frameon=False, ncols=legend_columns)


def _draw_group(axes: Any, group: RunGroup, key: str, smooth: int, style: dict[str, Any]) -> bool:
    """Draw a group's curve with a cross at each rollback. Return whether there was a cross."""
    frame = _smoothed(group, key, smooth)
    if frame.empty:
        return False
    mean = frame.mean(axis=1)
    colour = style["color"]
    marker = "o" if len(frame) == 1 else ""  # A line through one point would not show.
    axes.plot(frame.index, mean, marker=marker, **style)
    if len(group.runs) > 1:
        least = frame.min(axis=1)
        greatest = frame.max(axis=1)
        axes.fill_between(frame.index, least, greatest, color=colour, alpha=0.2, linewidth=0)
    rollbacks = _rollback_iterations(group)
    heights = np.interp(rollbacks, frame.index, mean)
    axes.plot(rollbacks, heights, "x", color=colour, markersize=8, markeredgewidth=2)
    return len(rollbacks) > 0


def _smoothed(group: RunGroup, key: str, smooth: int) -> Any:
    """Return a DataFrame of moving averages, by iteration, with a column for each run."""
    import pandas as pd

    iterations, values = aligned(group.runs, key)
    frame = pd.DataFrame(np.where(np.isfinite(values), values, np.nan).T, iterations)
    stride = max(1, math.ceil(len(frame) / _MAX_POINTS))
    averages = frame.rolling(max(smooth, stride), min_periods=1, center=True).mean()
    return averages.where(frame.notna()).dropna(how="all").iloc[::stride]


def _rollback_iterations(group: RunGroup) -> list[float]:
    iterations = set()
    for run in group.runs:
        for _, counts in ending_in(run, "RolledBack"):
            iterations.update(run.iterations[counts > 0].tolist())
    return sorted(iterations)
