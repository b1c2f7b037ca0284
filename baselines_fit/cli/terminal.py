"""Tables and messages on a terminal. Nothing that users wrote is read as markup."""

import math
import os
import re
import shutil
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..checks import Array, printable
from ..errors import NonFiniteWarning

_SPARKLINE_WIDTH = 16
_MOST_CELL_WIDTH = 200


def number(value: Any) -> str:
    """Return the text of a cell: a whole number in full, and any other to four digits."""
    if value is None:
        return ""
    if not isinstance(value, float):
        return printable(value)
    if value.is_integer() and abs(value) < 1e9:
        return str(int(value))
    return f"{value:.4g}"


def shortened(value: Any, width: int) -> str:
    text = printable(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def _width() -> int:
    """In a pipe or a file no line is folded, unless COLUMNS asks for it."""
    if sys.stdout.isatty() or "COLUMNS" in os.environ:
        return shutil.get_terminal_size().columns
    return 10_000


def print_wrapped(text: str) -> None:
    print(textwrap.fill(printable(text), _width(), break_on_hyphens=False))


def sparkline(values: Array) -> str:
    """Draw a series in one short line of characters, with a gap where it has no finite value."""
    levels = "▁▂▃▄▅▆▇█" if "utf" in (sys.stdout.encoding or "").lower() else "_.,-~=*#"
    parts = np.array_split(values, max(1, min(_SPARKLINE_WIDTH, len(values))))
    # The means are halved, so that the distance between two of them cannot overflow.
    means = np.array([_finite_mean(part) / 2 for part in parts])
    low = np.fmin.reduce(means)
    high = np.fmax.reduce(means)
    if high - low > 1e-12 * abs(high):
        heights = (means - low) / (high - low)
    else:
        heights = np.where(np.isnan(means), np.nan, 0.0)
    top = len(levels) - 1
    return "".join(" " if math.isnan(height) else levels[round(height * top)] for height in heights)


def _finite_mean(values: Array) -> float:
    finite = values[np.isfinite(values)]
    if len(finite) == 0:
        return math.nan
    return float((finite / len(finite)).sum())  # Dividing first keeps the sum from overflowing.


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 0
) -> None:
    """Print rows under a header. The first ``text_columns`` align left, and the rest right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, name in enumerate(header):
        justify: Any = "left" if column < text_columns else "right"
        table.add_column(Text(printable(name)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(shortened(number(value), _MOST_CELL_WIDTH)) for value in row))
    Console(width=_width()).print(table)


_COLOURED = re.compile(r"\x1b\[[\d;]*m(?:WARN: |ERROR: )?")


def say(kind: str, message: object) -> None:
    with suppress(OSError):  # A run must not end because nobody reads its warnings.
        print(f"baselines-fit: {kind}: {printable(message)}", file=sys.stderr)


def is_gymnasiums(warning: object) -> bool:
    return _COLOURED.match(str(warning)) is not None


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Say each warning once, though every environment may give it. Each failure is said."""
    said: set[str] = set()

    def show(message: object, category: type[Warning], *_: object, **__: object) -> None:
        text = _COLOURED.sub("", str(message)) if is_gymnasiums(message) else str(message)
        if issubclass(category, NonFiniteWarning):
            say("warning", text)
        elif text not in said:
            said.add(text)
            say("warning", text)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("always", NonFiniteWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield
