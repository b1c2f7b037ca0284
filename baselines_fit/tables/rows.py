"""Finds the rows below a table's header, and checks that each has a cell for every column."""

import csv
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from .header import Header
from .text import may_be_comment, split_row, trimmed

_NUMBER_STARTS = frozenset("-0123456789")


def rows_below(
    file: Path, lines: list[str], header: Header, *, is_log: bool, keep_empty: bool
) -> Iterator[tuple[int, str, int]]:
    """Yield each row's line number, text and number of cells, which is 0 if it is cut off.

    Comments, blank lines and repetitions of the header are passed over.
    """
    delimiter = header.delimiter
    width = len(header.names)
    header_text = lines[header.line - 1].strip("\ufeff \r")
    last_filled = next(n for n in range(len(lines), 0, -1) if lines[n - 1].strip())
    unended_line = len(lines)
    numbered = enumerate(lines[header.line :], start=header.line + 1)
    for number, line in numbered:
        text = line.removesuffix("\r")
        if text.strip("\ufeff ") == header_text:
            continue
        count = text.count(delimiter) + 1
        needs_splitting = count != width or '"' in text or delimiter == " "
        # Nearly every row of a long log is like this, and needs none of the slower checks below.
        if not needs_splitting and text[:1] in _NUMBER_STARTS and number != unended_line:
            yield number, text, count
            continue
        if _is_comment(text, delimiter, width):
            continue
        if needs_splitting:
            following = (later for _, later in numbered)
            try:
                cells = trimmed(split_row(chain([line], following), delimiter, strict=True), width)
            except csv.Error as error:
                if is_log and "end of data" in str(error):
                    # Every line from here on is inside the quotation.
                    yield from ((lost, "", 0) for lost in range(number, last_filled + 1))
                    return
                raise ValueError(
                    f"{file}, line {number}: a quotation is not closed properly ({error})"
                ) from None
            text = delimiter.join('"' + cell.replace('"', '""') + '"' for cell in cells)
            count = len(cells)
            is_empty = not "".join(cells).strip()
        else:
            is_empty = not text.strip(delimiter + " \t\xa0")
        if is_empty:
            # In a table of one column, a blank line above other rows is an empty cell.
            has_cells = count > 1 or (width == 1 and number <= last_filled)
            if keep_empty and has_cells:
                yield number, delimiter.join(['""'] * width), width
        elif is_log and number == unended_line and _looks_cut_off(lines, delimiter):
            yield number, text, 0
        else:
            yield number, text, count


def _is_comment(line: str, delimiter: str, width: int) -> bool:
    """A line that starts with # is a row after all if it has a cell for each column."""
    if not may_be_comment(line):
        return False
    cells = split_row([line.replace("\r", " ")], delimiter)
    return len(trimmed(cells, width)) != width


def _looks_cut_off(lines: list[str], delimiter: str) -> bool:
    """Say whether a last line with no line feed ends in a much shorter cell than those above."""
    lengths = [len(line.rstrip().rpartition(delimiter)[2]) for line in lines[-20:] if line]
    last = lengths[-1]
    shortest = min(lengths[1:-1], default=0)  # The first of these lines may be the header.
    return last < shortest - 2 or last == 0 < shortest
