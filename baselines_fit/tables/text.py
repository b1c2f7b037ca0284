"""From a file to its text, and from lines to cells."""

import codecs
import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..storage.files import require_within

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\x1f\x8b": "compressed",
    b"\xd0\xcf\x11": "a workbook",
}


def read_text(file: Path, max_bytes: int) -> str:
    """Return the file's text, in which every line but perhaps the last ends in a line feed."""
    return decoded(file, read_bytes(file, max_bytes))


def read_bytes(file: Path, max_bytes: int) -> bytes:
    """Return the file's bytes, unless there are too many or they are of a known other format."""
    require_within(file, file.stat().st_size, max_bytes)
    data = file.read_bytes()
    for start, what in _NOT_TEXT.items():
        if data.startswith(start):
            raise ValueError(f"{file} is {what}, not a text table; save it as CSV")
    return data


def decoded(file: Path, data: bytes) -> str:
    """Return the text of the bytes that were read from ``file``."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        # Excel saves a plain "CSV" in this encoding, which has no mark to know it by.
        text = data.removeprefix(codecs.BOM_UTF8).decode("windows-1252", errors="replace")
    text = text.rstrip("\0\x1a")  # A crash leaves NULs at the end, and DOS leaves Ctrl-Z.
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{file} is not a text table: line {line} holds binary data, "
            "or UTF-16 that is cut off or has no byte-order mark; save it as CSV in UTF-8"
        )
    return text if "\n" in text else text.replace("\r", "\n")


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
