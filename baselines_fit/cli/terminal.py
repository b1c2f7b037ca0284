"""Tables on a terminal. Nothing that users wrote is read as markup."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from ..checks import printable


def number(value: Any) -> str:
    if isinstance(value, float):
        whole = math.isfinite(value) and value == round(value) and abs(value) < 1e9
        return str(int(value)) if whole else f"{value:.4g}"
    return "" if value is None else printable(value)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 0
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, name in enumerate(header):
        justify: Any = "left" if column < text_columns else "right"
        table.add_column(Text(printable(name)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(number(value)) for value in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
