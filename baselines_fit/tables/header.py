"""Finds a table's delimiter and its header, from the first rows."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from .numbers import looks_numeric
from .text import may_be_comment, split_row, trimmed

_DELIMITERS = ",;\t| "
_SAMPLE_LINES = 1000
_SAMPLE_ROWS = 60
_YEAR = re.compile(r"\s*(19|20)\d\d\s*")


class Header(NamedTuple):
    delimiter: str
    names: list[str]  # A column with no name has "".
    line: int  # This is the line on which the header ends, counting from 1.


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    last_line: int


class _Fit(NamedTuple):
    """How well a delimiter suits a file. Earlier fields count for more."""

    splits: bool
    rows_agree: bool
    is_usual: bool  # Names and text hold bars and spaces too, so those are the last choice.
    numeric_share: float
    columns: int


def find_header(file: Path, lines: list[str], is_log: bool) -> Header:
    """Return the header under the delimiter that suits best, or under the one that is declared."""
    lines = lines[:_SAMPLE_LINES]
    delimiters = _DELIMITERS
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE):
        delimiters = declared[1]
        lines[0] = ""
    choices = []
    for delimiter in delimiters:
        if rows := list(islice(_rows(lines, delimiter), _SAMPLE_ROWS)):
            header, is_data = _header(lines, rows, delimiter, is_log)
            choices.append((_fit(header, rows), header, is_data))
    if not choices:
        raise ValueError(f"{file} is empty")
    _, header, is_data = max(choices, key=lambda choice: choice[0])
    if is_data:
        raise ValueError(
            f"{file}, line {header.line}: "
            "a header with the columns' names must come before the numbers"
        )
    return header


def _rows(lines: list[str], delimiter: str) -> Iterator[_Row]:
    """Yield the rows that are neither empty nor comments, or else the first line alone."""
    only_comments = all(may_be_comment(line) for line in lines if line.strip())
    numbered = enumerate(lines, start=1)
    for number, line in numbered:
        if may_be_comment(line) and not only_comments:
            continue
        try:
            cells = split_row(chain([line], (text for _, text in numbered)), delimiter)
        except csv.Error:
            return
        if _filled(cells):
            yield _Row(cells, number, number + "".join(cells).count("\n"))


def _header(
    lines: list[str], rows: list[_Row], delimiter: str, is_log: bool
) -> tuple[Header, bool]:
    """Return the fullest row above the data, and whether there is nothing but data."""
    # Titles are at the top, so the lower half shows what the data looks like.
    data = [row.cells for row in rows[len(rows) // 2 :]]
    width = median_high(len(cells) for cells in data)
    numeric = [place for place in range(width) if _numeric_share(_column(data, place)) > 0.5]

    def is_data(cells: list[str]) -> bool:
        found = _filled([cells[place] for place in numeric if place < len(cells)])
        if _are_years(found) and not _are_years(_filled(data[-1])[-1:]):
            return len(found) == len(cells)  # As in "country,2019,2020", years may be names.
        return bool(found) and all(map(looks_numeric, found))

    def is_above_data(row: _Row) -> bool:
        # A title such as "Seed,4" has a number too, but it does not fill the columns.
        return not is_data(row.cells) or len(_filled(row.cells)) < max(len(numeric), min(width, 3))

    above = list(takewhile(is_above_data, rows))
    candidates = [row for row in above if not is_data(row.cells)]
    if len(above) < len(rows):
        candidates += _commented_header(lines, rows[len(above)].first_line, delimiter)
    if not candidates:
        candidates = _commented_header(lines, rows[0].first_line, delimiter)
    if not candidates:
        return Header(delimiter, rows[0].cells, rows[0].last_line), True
    candidates = [row for row in candidates if len(trimmed(row.cells)) <= width] or candidates
    if width == 1 and len(above) < len(rows) and not is_log:
        # A title is as full as the header after it. In a log, the later text may be values.
        candidates.reverse()
    chosen = max(candidates, key=lambda row: _named_columns(row.cells))
    names = trimmed([cell.strip().lstrip("\ufeff") for cell in chosen.cells])
    below = [row for row in rows if row.first_line > chosen.last_line]
    if _have_row_names(lines, below, len(names), delimiter):
        names.insert(0, "")
    return Header(delimiter, names, chosen.last_line), False


def _commented_header(lines: list[str], data_line: int, delimiter: str) -> list[_Row]:
    """Return the comment just above the data, if any, since numpy.savetxt writes "# a,b"."""
    for number in range(data_line - 1, 0, -1):
        line = lines[number - 1].strip()
        if may_be_comment(line) and not line.startswith("#{"):  # That is a monitor's settings.
            cells = split_row([line.lstrip("# ").replace("\r", " ")], delimiter)
            return [_Row(cells, number, number)] if _numeric_share(cells) < 1 else []
        if line:
            break
    return []


def _have_row_names(lines: list[str], rows: list[_Row], width: int, delimiter: str) -> bool:
    """Say whether each row starts with a label that the header leaves out, as R writes them."""
    if not any(len(trimmed(row.cells)) > width for row in rows):
        return False
    if any(len(trimmed(row.cells, width + 1)) != width + 1 for row in rows):
        return False
    labels = [row.cells[0] for row in rows]
    quoted = all(lines[row.first_line - 1].startswith('"') for row in rows)
    # Under commas, the "1" of "1,5" would pass for a row's number.
    counted = delimiter != "," and labels == [str(n + 1) for n in range(len(rows))]
    are_labels = quoted or counted or not any(map(looks_numeric, labels))
    return are_labels and width > 1 and len(set(labels)) == len(labels)


def _fit(header: Header, rows: list[_Row]) -> _Fit:
    width = len(header.names)
    below = [row.cells for row in rows if row.first_line > header.line]
    agreeing = [cells for cells in below if len(trimmed(cells, width)) == width]
    rows_agree = 2 * len(agreeing) >= len(below)
    is_usual = header.delimiter not in "| "
    numeric_share = round(_numeric_share(list(chain(*below))), 2)
    splits = width > 1 and (is_usual or (rows_agree and numeric_share > 0))
    return _Fit(splits, rows_agree, is_usual, numeric_share, width)


def _named_columns(cells: list[str]) -> int:
    """Count a row's names. A header may leave its first cell empty, above the rows' labels."""
    return len(cells) if len(_filled(cells[1:])) == len(cells) - 1 else len(_filled(cells))


def _column(rows: list[list[str]], place: int) -> list[str]:
    return [cells[place] for cells in rows if place < len(cells)]


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _are_years(cells: list[str]) -> bool:
    return bool(cells) and all(map(_YEAR.fullmatch, cells))


def _numeric_share(cells: list[str]) -> float:
    filled = _filled(cells)
    return sum(map(looks_numeric, filled)) / max(len(filled), 1)
