"""Curves of runs, drawn without a display."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array, printable
from ..storage.atomic import atomic_write
from .comparison import RunGroup, aligned
from .diagnosis import ending_in

FORMATS = ("png", "svg", "pdf")
_MAX_POINTS = 2000  # A longer curve is averaged down to this many.
_STYLES = ("-", "--", ":", "-.")


def draw(groups: Sequence[RunGroup], keys: Sequence[str], smooth: int, file: Path) -> None:
    """A panel per key. A group is its runs' mean, in a band from the least to the greatest."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    with matplotlib.rc_context(
        {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    ):
        columns = len(keys) if len(keys) < 4 else 2 + (len(keys) > 4)
        rows = math.ceil(len(keys) / columns)
        figure = Figure(
            (max(6.5, 4.6 * columns), 3.2 * rows + 0.3 + 0.22 * len(groups)), layout="constrained"
        )
        legend, rollbacks = [], False
        for number, group in enumerate(groups):
            count = f" ({len(group.runs)} runs)" * (len(group.runs) > 1)
            label = textwrap.fill(printable(group.label) + count, 70)
            legend.append(
                (Line2D([], [], color=f"C{number % 10}", ls=_STYLES[number // 10 % 4]), label)
            )
        for place, key in enumerate(keys, start=1):
            axes = figure.add_subplot(
                rows, columns, place, title=printable(key), xlabel="Iteration"
            )
            for group, (style, _) in zip(groups, legend, strict=True):
                rollbacks |= _curve(axes, group, key, smooth, style)
            axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
            axes.grid(alpha=0.3)
            if "explained" in key.lower() and axes.get_ylim()[0] < -1 < 0 < axes.get_ylim()[1]:
                axes.set_ylim(-1, 1.05)  # One very bad row would flatten the rest.
        if rollbacks:
            legend.append((Line2D([], [], color="black", marker="x", ls=""), "rolled back"))
        short = max(len(label) for _, label in legend) < 28
        figure.legend(
            *zip(*legend, strict=True),
            loc="outside lower center",
            frameon=False,
            ncols=2 * columns if short else 1,
        )
        figure.savefig(picture := io.BytesIO(), format=file.suffix[1:].lower(), dpi=110)
    with atomic_write(file) as stream:
        stream.write(picture.getvalue())


def _curve(axes: Any, group: RunGroup, key: str, smooth: int, style: Any) -> bool:
    """Whether it marked a rollback."""
    import pandas as pd

    iterations, values = aligned(group.runs, key)
    frame = pd.DataFrame(np.where(np.isfinite(values), values, np.nan).T, iterations)
    stride = max(1, math.ceil(len(frame) / _MAX_POINTS))
    smoothed = frame.rolling(max(smooth, stride), min_periods=1, center=True).mean()
    frame = smoothed.where(frame.notna()).dropna(how="all").iloc[::stride]
    if frame.empty:
        return False
    mean, colour = frame.mean(axis=1), style.get_color()
    axes.plot(
        frame.index, mean, color=colour, ls=style.get_linestyle(), marker="o" * (len(frame) == 1)
    )
    if len(group.runs) > 1:
        axes.fill_between(
            frame.index, frame.min(axis=1), frame.max(axis=1), color=colour, alpha=0.2, lw=0
        )
    marks: list[Array] = [
        run.iterations[n > 0] for run in group.runs for _, n in ending_in(run, "RolledBack")
    ]
    at = np.unique(np.concatenate([[], *marks]))
    axes.plot(
        at, np.interp(at, frame.index, mean), "x", color=colour, markersize=8, markeredgewidth=2
    )
    return len(at) > 0
