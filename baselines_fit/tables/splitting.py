"""From lines to cells."""

import csv
from collections.abc import Iterable
from typing import Any

_LONGEST_CELL = 2**31 - 1  # This is the most that csv allows on Windows.


def csv_reader(lines: Iterable[str], **dialect: Any) -> Any:
    """Return a `csv.reader` that takes cells of any length."""
    csv.field_size_limit(_LONGEST_CELL)
    return csv.reader(lines, **dialect)


def split_row(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> list[str]:
    """Return the cells of the first row. It takes further lines only while a quote is open."""
    whole_lines = (line + "\n" for line in lines)
    return next(csv_reader(whole_lines, delimiter=delimiter, skipinitialspace=True, strict=strict))


def trimmed(cells: list[str], width: int = 0) -> list[str]:
    """Return the cells without the empty ones at the end, but keep the first ``width``."""
    end = len(cells)
    while end > width and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def may_be_comment(line: str) -> bool:
    """Say whether a line starts with a # that is not part of a number such as #1002."""
    return line.startswith("#") and not line[1:2].isdigit()
