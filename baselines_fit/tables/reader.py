"""Reads a table, or says which line it cannot read and why."""

import csv
import io
import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array
from ..errors import warn
from . import numbers
from .text import Header, find_header, records

_EXACT_CHARACTERS = 2**24


def name_key(name: str) -> str:
    """What two spellings of a column's name have in common."""
    return re.sub(r"[\s_\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def match_name(wanted: str, names: Sequence[str]) -> str | None:
    """The name itself, or else the only one that differs from it in case and spaces alone."""
    alike = [wanted] if wanted in names else [n for n in names if name_key(n) == name_key(wanted)]
    if len(alike) > 1:
        raise ValueError(f"{wanted!r} could be any of the columns {alike}")
    return alike[0] if alike else None


def listed_numbers(values: Sequence[Any] | Array, most: int = 8) -> str:
    """Such as "3, 7-9 and 12 more"."""
    runs = np.split(np.asarray(values), np.flatnonzero(np.diff(values) != 1) + 1)
    shown = [f"{r[0]:.10g}-{r[-1]:.10g}" if len(r) > 1 else f"{r[0]:.10g}" for r in runs[:most]]
    rest = sum(map(len, runs[most:]))
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


@dataclass(frozen=True)
class Table:
    """A column is an array of numbers or, if it has any text, of objects."""

    file: Path
    columns: dict[str, Array]
    lines: Array  # Each row's line in the file.

    def find(self, name: str) -> str:
        if (found := match_name(name, list(self.columns))) is None:
            raise ValueError(
                f"{self.file} has no column {name!r}; it has {list(self.columns)[:50]}"
            )
        return found

    def matrix(self, names: Sequence[str], advice: str = "") -> Array:
        columns = [self.columns[self.find(name)] for name in names]
        for name, column in zip(names, columns, strict=True):
            for line, cell in (
                zip(self.lines, column, strict=True) if column.dtype == object else ()
            ):
                if isinstance(cell, str):
                    raise ValueError(
                        f"{self.file}, line {line}: "
                        f"{cell[:80]!r} in column {name!r} is not a number{advice}"
                    )
        return np.array(columns, np.float64).T.copy()


def parse_table(file: Path, text: str, *, is_log: bool = False, exact: bool = True) -> Table:
    """A log may hold rows of the wrong length, which are left out with a warning; a table may not.

    Without ``exact``, a large file is read faster, and its numbers may be off in the last bit.
    """
    lines = text.split("\n")
    header = find_header(file, lines)
    names = [cell.strip().lstrip("\ufeff") for cell in header.cells]
    while not names[-1]:
        names.pop()
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise ValueError(f"{file}, line {header.line}: the column {repeated[0]!r} stands twice")
    kept, left_out = {}, []
    for line, record, width in _body(file, lines, header, len(names), is_log):
        if width == len(names):
            kept[line] = record
        elif is_log:
            left_out.append(line)
        else:
            raise ValueError(
                f"{file}, line {line}: {width} cells, "
                f"but the header on line {header.line} has {len(names)}"
            )
    if left_out:
        warn(
            f"{file}: left out line{'s' * (len(left_out) > 1)} {listed_numbers(left_out, 30)}, "
            "where the cells "
            f"do not match the header's {len(names)} columns, or the line is cut off"
        )
    body, rows = list(kept.values()), np.array(list(kept), np.int64)
    columns = _columns(
        file, body, header.delimiter, rows, len(names), exact or len(text) < _EXACT_CHARACTERS
    )
    return Table(file, _named(file, names, columns), rows)


def _body(
    file: Path, lines: list[str], header: Header, width: int, is_log: bool
) -> Iterator[tuple[int, str, int]]:
    """Each record's line, text and number of cells, without blank rows, comments or headers."""
    delimiter, again = header.delimiter, lines[header.line - 1].strip("\ufeff \r")
    numbered = enumerate(lines[header.line :], start=header.line + 1)
    for line, record in numbered:
        record, cells = record.removesuffix("\r"), None
        count = record.count(delimiter) + 1
        if record.strip("\ufeff ") == again or (record.startswith("#") and count != width):
            continue
        if '"' in record or count != width or delimiter == " ":
            following = (text for _, text in numbered)
            try:
                cells = next(records(chain([lines[line - 1]], following), delimiter, strict=True))
            except csv.Error as error:
                if not (is_log and "end of data" in str(error)):
                    raise ValueError(
                        f"{file}, line {line}: a quotation is not closed properly ({error})"
                    ) from None
                yield line, record, 0
                return
            while len(cells) > width and not cells[-1].strip():
                cells.pop()
            record, count = (
                delimiter.join('"' + c.replace('"', '""') + '"' for c in cells),
                len(cells),
            )
        if "".join(cells).strip() if cells is not None else record.strip(delimiter + " \t\xa0"):
            torn = is_log and line == len(lines) and _looks_cut_off(lines, delimiter)
            yield line, record, 0 if torn else count


def _looks_cut_off(lines: list[str], delimiter: str) -> bool:
    """A last line with no line feed is whole if its last cell is as long as those above are."""
    *above, last = (len(line.rstrip().rpartition(delimiter)[2]) for line in lines[-20:] if line)
    return last < min(above[1:], default=0) - 2 or (last == 0 < min(above[1:], default=0))


class _Blocks(io.TextIOBase):
    """Records as a stream. Joining them all would take as long as parsing them."""

    def __init__(self, records: list[str]) -> None:
        self._records = iter(records)

    def read(self, size: int | None = -1) -> str:
        return "".join(record + "\n" for record in islice(self._records, 256))


def _columns(
    file: Path, body: list[str], delimiter: str, lines: Array, width: int, exact: bool
) -> list[Array]:
    import pandas as pd

    if not len(lines):
        return [np.zeros(0)] * width

    def read(**options: Any) -> list[Array]:
        frame = pd.read_csv(
            _Blocks(body),
            sep=delimiter,
            header=None,
            keep_default_na=False,
            skip_blank_lines=False,
            lineterminator="\n",
            **options,
        )
        return [frame[column].to_numpy() for column in frame]

    # From 3.1 on, pandas reads floats exactly by default.
    inexact = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
    precision = {"float_precision": "round_trip"} if exact and inexact else {}
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        columns = read(na_values=list(numbers.MISSING), **precision)
    if all(column.dtype != object for column in columns):
        return [column.astype(np.int64) if column.dtype == bool else column for column in columns]
    # One decimal comma puts every "1.234" in doubt; otherwise only columns with text need a look.
    commas = any(
        isinstance(c, str) and "," in c and numbers.looks_numeric(c)
        for column in columns
        if column.dtype == object
        for c in set(column)
    )
    chosen = [i for i, column in enumerate(columns) if commas or column.dtype == object]
    cells = read(dtype=object, na_filter=False, usecols=chosen)
    marks = numbers.decimal_marks(chain(*cells)) if commas else {"."}
    for i, column in zip(chosen, cells, strict=True):
        columns[i] = _parsed(file, column, lines, marks)
    return columns


def _parsed(file: Path, cells: Array, lines: Array, marks: set[str]) -> Array:
    known: dict[str, Any] = {}
    for line, cell in zip(lines, cells, strict=True):
        if cell not in known:
            try:
                value = numbers.parse(cell, marks)
            except numbers.AmbiguousNumberError as error:
                raise ValueError(f"{file}, line {line}: {error}") from None
            known[cell] = cell if value is None else value
    if any(isinstance(value, str) for value in known.values()):
        return np.array([known[cell] for cell in cells], object)
    values = np.array([known[cell] for cell in cells], np.float64)
    whole = all(re.fullmatch(r"\s*[+-]?\d{1,15}\s*", cell) for cell in known)
    return values.astype(np.int64) if whole else values


def _named(file: Path, names: list[str], columns: list[Array]) -> dict[str, Array]:
    """A column without a name may be empty, or number the rows as pandas and R do."""
    for place, (name, column) in enumerate(zip(names, columns, strict=True), start=1):
        empty = all(
            isinstance(cell, float) and math.isnan(cell) for cell in ([] if name else column)
        )
        if not (
            name
            or empty
            or (place == 1 and column.dtype.kind == "i" and len(set(column)) == len(column))
        ):
            raise ValueError(f"{file}: column {place} has values, but no name in the header")
    return {name: column for name, column in zip(names, columns, strict=True) if name}
