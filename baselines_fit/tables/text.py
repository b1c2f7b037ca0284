"""From a file's bytes to its text, and to where in that the table begins."""

import codecs
import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from .numbers import looks_numeric

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\x1f\x8b": "compressed",
    b"\xd0\xcf\x11": "a workbook",
}
_SAMPLE_ROWS = 60
_DELIMITERS = ",;\t| "


def read_text(file: Path, max_bytes: int) -> str:
    """With every line ending in a line feed, but perhaps the last."""
    if (size := file.stat().st_size) > max_bytes:
        raise ValueError(
            f"{file} has {size:,} bytes, over the limit of {max_bytes:,}; "
            "raise it with --max-bytes (max_bytes in Python)"
        )
    data = file.read_bytes()
    for start, what in _NOT_TEXT.items():
        if data.startswith(start):
            raise ValueError(f"{file} is {what}, not a text table; save it as CSV")
    encoding = next(
        (name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None
    )
    if encoding is None and data[:2].count(0) == 1:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        # Incrementally, since a file that is being written may end within a character.
        text = (
            codecs.getincrementaldecoder(encoding or "utf-8")().decode(data).removeprefix("\ufeff")
        )
    except UnicodeDecodeError as error:
        if encoding is not None:
            raise ValueError(f"{file} is not valid {encoding}: {error.reason}") from None
        text = data.decode("cp1252", errors="replace")
    text = text.rstrip("\0\x1a")  # Left by a crash, and by DOS.
    if "\0" in text:
        raise ValueError(
            f"{file} is not a text table: "
            f"line {text.count(chr(10), 0, text.index(chr(0))) + 1} holds binary data"
        )
    return text.replace("\r", "\n") if "\n" not in text else text


class Header(NamedTuple):
    delimiter: str
    cells: list[str]
    line: int  # Where it ends, counting from 1.


def records(lines: Iterator[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(
        (line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict
    )


def find_header(file: Path, lines: list[str]) -> Header:
    """Under the delimiter that makes the most numbers, the widest row above the data."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)
    if declared:
        lines = ["", *lines[1:]]
    candidates = [
        _candidate(lines, delimiter) for delimiter in (declared[1] if declared else _DELIMITERS)
    ]
    _, header = max(candidates, key=lambda candidate: candidate[0])
    if not header.cells:
        raise ValueError(f"{file} is empty")
    if all(looks_numeric(cell) for cell in header.cells if cell.strip()):
        raise ValueError(
            f"{file}, line {header.line}: "
            "a header with the columns' names must come before the numbers"
        )
    return header


def _candidate(lines: list[str], delimiter: str) -> tuple[tuple[bool, bool, float, int], Header]:
    reader = records(iter(lines), delimiter)
    try:
        rows = list(
            islice(
                (Header(delimiter, cells, reader.line_num) for cells in reader if _filled(cells)),
                _SAMPLE_ROWS,
            )
        )
    except csv.Error:
        rows = []
    rows = [row for row in rows if not row.cells[0].startswith("#{")]  # A monitor file's settings.
    if not rows:
        return (False, False, 0.0, 0), Header(delimiter, [], 0)
    plain = [row for row in rows if not row.cells[0].startswith("#")] or rows
    several = max(len(_filled(row.cells)) for row in plain) > 1
    data = (
        row
        for row in plain
        if _numeric_share(row.cells) > 0.5 and len(_filled(row.cells)) > several
    )
    first = next(data, None)
    above = [row for row in plain if row.line < first.line] if first else plain[:-1] or plain
    if above:
        header = max(reversed(above) if first and not several else above, key=_width)
    elif rows[0] is not plain[0]:  # As numpy.savetxt writes it: "# a,b".
        header = rows[rows.index(plain[0]) - 1]
        header = header._replace(cells=[header.cells[0].lstrip("# "), *header.cells[1:]])
        header = (
            header._replace(cells=header.cells[1:])
            if delimiter == " " and not header.cells[0]
            else header
        )
    else:
        header = plain[0]
    below = [row.cells for row in plain if row.line > header.line]
    width = len(_filled(header.cells))
    splits = len(header.cells) > 1 and (
        delimiter != " " or any(len(_filled(r)) == width for r in below)
    )
    share = _numeric_share([cell for row in below for cell in row])
    agrees = 2 * sum(len(row) == len(header.cells) for row in below) >= len(below)
    return (splits, agrees, round(share, 2), width if splits else 1), header


def _width(row: Header) -> int:
    """A header may leave its first cell empty, above row numbers."""
    filled = len(_filled(row.cells))
    return filled + (filled == len(row.cells) - 1 and not row.cells[0].strip())


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _numeric_share(cells: list[str]) -> float:
    filled = _filled(cells)
    return sum(map(looks_numeric, filled)) / max(len(filled), 1)
