"""A CSV file that grows by whole rows, and by columns when a new key appears."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..storage.atomic import append_whole, atomic_write, naming
from ..tables.text import csv_reader
from .cells import Cell, escape, unescape

_PLAIN_REWRITES = 32


class CsvOutput:
    """Writes rows to a file, which it continues if it exists. It holds no handle between rows.

    A file that it cannot continue without garbling or losing rows is refused, and left alone.

    A new key means writing the file again. So a log that keeps getting new keys gets as many spare
    columns as it has, and blanks at the end of its header for their names.
    """

    # These stand for what a pickle of an earlier release lacks.
    _spare = _header_bytes = _rewrites = 0

    def __init__(self, file: Path) -> None:
        self.file = file
        file.parent.mkdir(parents=True, exist_ok=True)
        self._keys: list[str] = []
        self._size = -1  # Any other size than our last write left means that the file has changed.

    def write(self, row: Mapping[str, Cell]) -> None:
        """Append a row, after adding a column for each key that is new."""
        known = set(self._keys)
        new = [key for key in row if key not in known]
        if self._size != self._current_size() or (new and not self._name_spare_columns(new)):
            header, rows = self._read()
            known = set(map(unescape, header))
            self._rewrites += 1
            spare = len(header) if self._rewrites > _PLAIN_REWRITES and new else 0
            self._store(header + [escape(key) for key in row if key not in known], rows, spare)
        cells = [escape(row.get(key)) for key in self._keys]
        append_whole(self.file, csv_lines([cells + [""] * self._spare]))
        self._size = self._current_size()

    def _name_spare_columns(self, keys: list[str]) -> bool:
        """Write the keys into the header where it stands, if it has the room."""
        spare = self._spare - len(keys)
        if spare < 1:
            return False
        ending = csv_lines([["", *map(escape, keys), *[""] * spare]]).removesuffix(b"\n")
        with naming(self.file), self.file.open("r+b", buffering=0) as stream:
            named = len(stream.read(self._header_bytes).rstrip(b" ")) - self._spare
            if named + len(ending) > self._header_bytes:
                return False
            stream.seek(named)
            stream.write(ending)
        self._keys, self._spare = self._keys + keys, spare
        return True

    def close(self) -> None:
        """Take away any spare columns."""
        if self._spare and self.file.exists():
            self._store(*self._read())

    def keep_rows(self, count: int) -> None:
        """Forget the rows after the first ``count``, which are known to have been written whole."""
        header, rows = self._read(keep_unended=True)
        real = _without_fillers(header, rows)
        if header:
            self._store(header, (real if len(real) >= count else rows)[:count])

    def require_counting(self, key: str) -> None:
        """Refuse a file whose rows are not in the order of this key, so that none can be cut."""
        header, rows = self._read()
        if not (rows := _without_fillers(header, rows)):
            return
        with suppress(ValueError):
            counts = [float(row[header.index(key)]) for row in rows]
            if counts == sorted(counts):
                return
        raise ValueError(
            f"{self.file} is not a log that can be continued: it needs one header, and below that "
            f"only rows in the order of their {key}"
        )

    def flush(self) -> None:
        """Wait until the rows are on the disk."""
        if self.file.exists():
            with naming(self.file), self.file.open("ab") as stream:
                os.fsync(stream.fileno())

    def count_rows(self) -> int:
        """Return the number of whole rows in the file."""
        return len(self._read()[1])

    def _current_size(self) -> int:
        return self.file.stat().st_size if self.file.exists() else 0

    def _contents(self) -> bytes:
        return self.file.read_bytes() if self.file.exists() else b""

    def _read(self, keep_unended: bool = False) -> tuple[list[str], list[list[str]]]:
        try:
            return _parse(self._contents(), keep_unended)
        except ValueError as error:
            raise ValueError(f"{self.file} is not a log that can be continued: {error}") from None

    def _store(self, header: list[str], rows: list[list[str]], spare: int = 0) -> None:
        """Make the file hold just these rows, in the form that we write."""
        padded = [row + [""] * (len(header) + spare - len(row)) for row in rows]
        first_line = csv_lines([header + [""] * spare]).removesuffix(b"\n")
        if spare:
            first_line = first_line.ljust(2 * len(first_line))
        data = first_line + b"\n" + csv_lines(padded)
        if data != self._contents():
            with atomic_write(self.file) as stream:
                stream.write(data)
        self._keys = [unescape(cell) for cell in header]
        self._spare, self._header_bytes = spare, len(first_line)


def _without_fillers(header: list[str], rows: list[list[str]]) -> list[list[str]]:
    """An editor may have put in empty rows, or the header again."""
    return [row for row in rows if any(row) and row != header]


def _parse(data: bytes, keep_unended: bool) -> tuple[list[str], list[list[str]]]:
    """Return the cells of a log's header and rows, without the part of a row that a kill has left.

    A last row with all its cells but no line ending may be cut off, so it needs ``keep_unended``.
    """
    if not (encoding := json.detect_encoding(data)).startswith("utf-8") and data.strip(b"\0"):
        data = data.decode(encoding).encode()
    data = data.rstrip(b"\0")  # A crash may leave NULs at the end.
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    # Only the last line may end within a character.
    text = data[:end].decode("utf-8-sig") + data[end:].decode("utf-8-sig", errors="replace")
    lines = list(io.StringIO(text, newline=""))
    reader = csv_reader(lines, strict=True, skipinitialspace=True)
    header: list[str] = []
    rows: list[list[str]] = []
    lines_read = 0
    try:
        for cells in reader:
            source = "".join(lines[lines_read : reader.line_num])
            if source.count('"') % 2:
                raise ValueError(f"line {lines_read + 1} has a stray quotation mark")
            # Text that has blanks of its own at either end begins with an apostrophe.
            cells = [cell if cell.startswith("'") else cell.strip() for cell in cells]
            is_unended = not source.endswith(("\n", "\r"))
            if not header:
                header = cells
            elif len(cells) == len(header):
                if keep_unended or not is_unended:
                    rows.append(cells)
            elif len(cells) > len(header) or (cells and not is_unended):
                raise ValueError(
                    f"line {lines_read + 1} has {len(cells)} cells between commas, but the header "
                    f"has {len(header)}; mend it, or save it with commas and decimal points"
                )
            lines_read = reader.line_num
    except csv.Error:
        if not (header and _is_torn_row(lines[lines_read:], len(header))):
            raise ValueError(
                f"line {lines_read + 1} has a stray quotation mark, or is not separated by commas"
            ) from None
    if len(header) == 1:
        for delimiter in ";\t|":
            if all(delimiter in cells[0] for cells in [header, *rows]):
                raise ValueError(f"its cells are separated by {delimiter!r}; save it with commas")
    width = len(header)
    while width > 1 and not header[width - 1] and not any(row[width - 1] for row in rows):
        width -= 1  # It is a spare column.
    if not all(header[1:width]):
        raise ValueError("its first line does not name every column; take away any title")
    return header[:width], [row[:width] for row in rows]


def _is_torn_row(lines: list[str], width: int) -> bool:
    """Say whether lines with an open quotation are the start of one row, not several rows."""
    if lines[-1].endswith(("\n", "\r")):
        return False
    return all(line.count(",") < max(width - 1, 1) for line in lines[1:])


def csv_lines(rows: Iterable[Sequence[str]]) -> bytes:
    """Return rows of cells as the lines of a CSV file in UTF-8."""
    text = "".join(",".join(map(_quoted, row)) + "\n" for row in rows)
    return text.encode(errors="backslashreplace")


def _quoted(cell: str) -> str:
    # A spreadsheet may split at semicolons and tabs too, and start a formula there.
    needs_quotes = cell and any(character in cell for character in ',;\t"\r\n')
    return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell
