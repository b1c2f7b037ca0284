"""Progress and tables. Nothing that users wrote is read as markup."""

import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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


class _CompileNotice(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        self.setLevel(logging.CRITICAL)  # Once is enough.
        print(record.getMessage(), file=sys.stderr)


@contextmanager
def progress(label: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a notice when compiling. Gives a function of the work done."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    log, notice = logging.getLogger("baselines_fit.jit"), _CompileNotice()
    level, visible = log.level, shown and sys.stderr.isatty()
    log.setLevel(logging.INFO if shown else level)
    log.addHandler(notice)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(
            *columns, console=Console(stderr=True), transient=True, disable=not visible
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda done: bar.update(task, completed=done)
    finally:
        log.removeHandler(notice)
        log.setLevel(level)
