"""A CSV file that grows by whole rows, and by columns when a new key appears."""

import csv
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..storage.atomic import append_whole, atomic_write
from .cells import Cell, escape, unescape


class CsvOutput:
    """It continues a file that exists, and holds no handle between rows."""

    def __init__(self, file: Path) -> None:
        self.file = file
        file.parent.mkdir(parents=True, exist_ok=True)
        self._keys: list[str] | None = None
        self._size = -1

    def write(self, row: Mapping[str, Cell]) -> None:
        if self._keys is None or self._size != self._current_size():
            self._keys = self._read_keys()
        known = set(self._keys)
        if added := [key for key in row if key not in known]:
            self._rewrite([*self._keys, *added])
        append_whole(self.file, csv_lines([[escape(row.get(key)) for key in self._keys]]))
        self._size = self._current_size()

    def keep_rows(self, count: int) -> None:
        """Forget the rows after the first ``count``."""
        if len(self._records()) - 1 > count:
            self._rewrite(self._read_keys(), count)

    def flush(self) -> None:
        if self.file.exists():
            with self.file.open("ab") as stream:
                os.fsync(stream.fileno())

    def count_rows(self) -> int:
        return max(0, len(self._records()) - 1)

    def _current_size(self) -> int:
        return self.file.stat().st_size if self.file.exists() else 0

    def _read_keys(self) -> list[str]:
        records = self._records()
        keys = [unescape(cell) for cell in records[0]] if records else []
        if records and self.file.read_bytes() != csv_lines(records):
            self._rewrite(keys)
        elif not records:
            self.file.unlink(missing_ok=True)
        return keys

    def _records(self) -> list[list[str]]:
        """The header and the whole rows; a killed process may have left part of one more."""
        data = self.file.read_bytes() if self.file.exists() else b""
        data = data[: data.rfind(b"\n") + 1]
        while data.count(b'"') % 2:
            data = data[: data.rfind(b"\n", 0, data.rfind(b'"')) + 1]
        try:
            return [
                record
                for record in csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""))
                if record
            ]
        except (UnicodeDecodeError, csv.Error) as error:
            raise ValueError(f"{self.file} is not a log that can be continued: {error}") from None

    def _rewrite(self, keys: list[str], count: int | None = None) -> None:
        rows = [row + [""] * (len(keys) - len(row)) for row in self._records()[1:][:count]]
        with atomic_write(self.file) as stream:
            stream.write(csv_lines([[escape(key) for key in keys], *rows]))
        self._keys = keys


def csv_lines(rows: Iterable[Sequence[str]]) -> bytes:
    return "".join(",".join(map(_quoted, row)) + "\n" for row in rows).encode(
        errors="backslashreplace"
    )


def _quoted(cell: str) -> str:
    # Semicolons and tabs too: a spreadsheet may split at them, and start a formula there.
    needs_quotes = any(character in cell for character in ',;\t"\r\n')
    return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell
