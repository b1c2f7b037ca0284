"""Reads a table, or says which line it cannot read and why."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array
from ..errors import warn
from .columns import parse_columns
from .header import Header, find_header
from .numbers import DECIMAL_MARKS, ambiguity
from .rows import rows_below
from .summaries import summary_rows
from .text import split_row

_EXACT_CHARACTERS = 2**24


def name_key(name: str) -> str:
    """Return what two spellings of a column's name have in common."""
    return re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def by_name_key(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the spellings of each `name_key`, so that many names are matched in linear time."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(name_key(name), []).append(name)
    return spellings


def match_name(wanted: str, names: Sequence[str]) -> str | None:
    """Return the name itself, or else the only one that differs in case and spaces alone."""
    if wanted in names:
        return wanted
    key = name_key(wanted)
    alike = [name for name in names if name_key(name) == key]
    if len(alike) > 1:
        raise ValueError(f"{wanted!r} could be any of the columns {alike}")
    return alike[0] if alike else None


def listed_numbers(values: Sequence[Any] | Array, most: int = 8) -> str:
    """Return a short list of rising numbers, such as "3, 7-9 and 12 more"."""
    runs = np.split(np.asarray(values), np.flatnonzero(np.diff(values) != 1) + 1)
    shown = ", ".join(
        f"{run[0]:.10g}-{run[-1]:.10g}" if len(run) > 1 else f"{run[0]:.10g}" for run in runs[:most]
    )
    rest = sum(len(run) for run in runs[most:])
    return f"{shown} and {rest} more" if rest else shown


@dataclass(frozen=True)
class Table:
    """Named columns. Each is an array of numbers or, if it has any text, of objects."""

    file: Path
    columns: dict[str, Array]
    lines: Array  # This holds each row's line in the file.
    # An empty cell is read as NaN too. For a log, this has the rows in which a column says so.
    saying_nan: Mapping[str, list[int]] = field(default_factory=dict)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        return by_name_key(self.columns)

    def match(self, name: str) -> str | None:
        """Return the table's own spelling of a name, or None if it has no such column."""
        return match_name(name, self._spellings.get(name_key(name), []))

    def find(self, name: str) -> str:
        """Return the table's own spelling of a name that it must have."""
        found = self.match(name)
        if found is None:
            names = list(self.columns)[:50]
            raise ValueError(f"{self.file} has no column {name!r}; it has {names}")
        return found

    def matrix(self, names: Sequence[str], advice: str = "") -> Array:
        """Return these columns side by side. ``advice`` ends the message if one has text."""
        columns = [self.columns[self.find(name)] for name in names]
        for name, column in zip(names, columns, strict=True):
            if column.dtype == object:
                self._require_numbers(name, column, advice)
        return np.array(columns, np.float64).T.copy()

    def _require_numbers(self, name: str, column: Array, advice: str) -> None:
        for line, cell in zip(self.lines, column, strict=True):
            if not isinstance(cell, str):
                continue
            place = f"{self.file}, line {line}"
            if doubt := ambiguity(cell):
                raise ValueError(
                    f"{place}: {doubt}; say which decimal mark the column {name!r} has, "
                    "with --decimal comma or --decimal point"
                )
            raise ValueError(f"{place}: {cell[:80]!r} in column {name!r} is not a number{advice}")


def parse_table(
    file: Path,
    text: str,
    *,
    decimal: str | None = None,
    is_log: bool = False,
    keep_empty: bool = False,
    exact: bool = True,
    sums_up: bool = True,
) -> Table:
    """Return the table in ``text``, which was read from ``file``.

    ``decimal`` is "point" or "comma", and settles numbers such as 1.250. A log may hold rows of
    the wrong length, which are left out with a warning; any other table may not. With
    ``keep_empty``, a row of empty cells is a row. Without ``exact``, a large file is read faster,
    and its numbers may be off in the last bit. With ``sums_up``, a spreadsheet's totals are left
    out, with a warning.
    """
    lines = text.split("\n")
    header = find_header(file, lines, is_log)
    names = header.names
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ValueError(f"{file}, line {header.line}: the column {name!r} stands twice")
    kept = {}
    left_out = []
    for line, row, width in rows_below(file, lines, header, is_log=is_log, keep_empty=keep_empty):
        if width == len(names):
            kept[line] = row
        elif is_log:
            left_out.append(line)
        else:
            raise ValueError(
                f"{file}, line {line}: {width} cells, "
                f"but the header on line {header.line} has {len(names)}"
            )
    if left_out:
        noun = "lines" if len(left_out) > 1 else "line"
        warn(
            f"{file}: left out {noun} {listed_numbers(left_out, 30)}, where the cells "
            f"do not match the header's {len(names)} columns, or the line is cut off"
        )

    def parsed() -> list[Array]:
        if not kept:
            return [np.zeros(0)] * len(names)
        mark = DECIMAL_MARKS[decimal] if decimal else None
        is_exact = exact or len(text) < _EXACT_CHARACTERS
        rows = list(kept.values())
        return parse_columns(rows, header.delimiter, mark, is_log=is_log, exact=is_exact)

    columns = parsed()
    if summaries := np.array(list(kept))[summary_rows(columns) if sums_up else []].tolist():
        warn(f"{file}: left out line {listed_numbers(summaries)}, which sums up other rows")
        for line in summaries:
            if keep_empty:
                kept[line] = header.delimiter.join(['""'] * len(names))
            else:
                del kept[line]
        columns = parsed()
    saying_nan = _saying_nan(kept.values() if is_log else (), header)
    return Table(file, _named(file, names, columns), np.array(list(kept), np.int64), saying_nan)


def _saying_nan(rows: Iterable[str], header: Header) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        if "nan" in (text := row.lower()):
            for name, cell in zip(header.names, split_row([text], header.delimiter), strict=False):
                if "nan" in cell and cell.strip(" +-") == "nan":
                    found.setdefault(name, []).append(number)
    return found


def _named(file: Path, names: list[str], columns: list[Array]) -> dict[str, Array]:
    """Leave out the columns with no name, which must be empty or hold the rows' labels."""
    named = {}
    for place, (name, column) in enumerate(zip(names, columns, strict=True), start=1):
        if name:
            named[name] = column
        elif place > 1 and not all(isinstance(cell, float) and math.isnan(cell) for cell in column):
            raise ValueError(f"{file}: column {place} has values, but no name in the header")
    return named
