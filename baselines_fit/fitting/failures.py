"""Failure records: a JSON line for each failed batch, and beside it an .npz that repeats it."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from ..parallel.group import Group, gather_bytes, gather_json
from ..storage.atomic import append_whole
from ..storage.files import pack, unpack, write_npz
from .fit import Incident
from .report import Failure

# The first failures are kept, since the later ones tend to follow from them.
MAX_RECORDS = 100
MAX_RECORD_BYTES = 256 * 2**20  # This is for all the .npz files beside one error file.
MAX_LINES_BYTES = 16 * 2**20
_LISTED_ROWS = 1000

ModelArrays = Callable[[Incident], Mapping[str, Array]]


class _Record(NamedTuple):
    """The .npz file of a failure, if it gets one, and a sentence for the user about it."""

    file: Path | None
    note: str


class Recorder:
    """Records one fit's failures. Every rank calls it, and rank 0 writes."""

    def __init__(
        self,
        file: Path | None,
        group: Group,
        model_arrays: ModelArrays,
        name: str,
        log_row: int | None = None,
    ) -> None:
        self.file = file
        self.group = group
        self.model_arrays = model_arrays
        self.name = name
        self.log_row = log_row
        self.outcomes: list[str] = []  # Each says what became of a batch and of its record.

    def __call__(self, incident: Incident) -> Failure:
        with ExitStack() as reservation:
            return self._record(incident, reservation)

    def _record(self, incident: Incident, reservation: ExitStack) -> Failure:
        group = self.group
        numbers = incident.portion.rows.numbers()
        record = (
            self._choose_record(incident, reservation) if group.rank == 0 else _Record(None, "")
        )
        # The ranks send their rows only if rank 0 has room for them.
        (wanted,) = group.broadcast(np.array([record.file is not None], np.uint8))
        parts = gather_bytes(group, _packed(incident, numbers)) if wanted else []
        if group.rank == 0 and self.file is not None:
            summary = self._summary(incident)
            record = self._write_rows(record, incident, summary, parts)
            record = self._write_line(self.file, record, incident, summary)

        own = [None if record.file is None else str(record.file), record.note]
        where, note = gather_json(group, own)[0]
        self.outcomes.append(f"{incident.action}: {incident.reason}. {note}")
        return Failure(numbers, incident.reason, None if where is None else Path(where))

    def message(self) -> str:
        """The fit's one warning, which tells of its first failure."""
        first = self.outcomes[0]
        subject = "Rows were" if first.startswith("dropped") else "A batch was"
        message = f"{self.name}: {subject} {first}."
        if len(self.outcomes) > 1:
            message += f" {len(self.outcomes) - 1} more failed in this fit."
        return message

    def _choose_record(self, incident: Incident, reservation: ExitStack) -> _Record:
        if self.file is None:
            return _Record(None, "No record was written; give the model an error_file to keep one")
        try:
            file = _reserved_record(self.file, _bytes(incident), reservation)
        except OSError as error:
            return _Record(None, f"The record could not be written: {error}")
        if file is None:
            return _Record(
                None,
                f"It is listed in {self.file} without its rows, as records there are capped "
                f"at {MAX_RECORDS} files and {MAX_RECORD_BYTES >> 20} MiB",
            )
        return _Record(file, f"The record is {file}, listed in {self.file}")

    def _summary(self, incident: Incident) -> dict[str, Any]:
        return {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "model": self.name,
            "log_row": self.log_row,
            "action": incident.action,
            "cause": incident.cause,
            "reason": incident.reason,
            "row_counts": incident.portion.counts.tolist(),
            "progress": incident.portion.progress,
        }

    def _write_rows(
        self, record: _Record, incident: Incident, summary: Mapping[str, Any], parts: list[bytes]
    ) -> _Record:
        if record.file is None:
            return record
        failure = {"failure": np.array(json.dumps(summary)), **_joined(parts)}
        try:
            write_npz(record.file, {**self.model_arrays(incident), **failure})
        except OSError as error:
            return _Record(None, f"The record could not be written: {error}")
        return record

    def _write_line(
        self, file: Path, record: _Record, incident: Incident, summary: Mapping[str, Any]
    ) -> _Record:
        line = {
            **summary,
            "file": None if record.file is None else record.file.name,
            "rows": incident.portion.rows.select(slice(_LISTED_ROWS)).numbers().tolist(),
        }
        try:
            if file.exists() and file.stat().st_size > MAX_LINES_BYTES:
                raise OSError(f"{file} is at its cap of {MAX_LINES_BYTES >> 20} MiB")
            append_whole(file, json.dumps(line).encode() + b"\n")
        except OSError as error:
            subject = f"The record is {record.file}, but it" if record.file else "The record"
            return record._replace(note=f"{subject} could not be listed: {error}")
        return record


def _reserved_record(error_file: Path, size: int, reservation: ExitStack) -> Path | None:
    """Return the next record's file, or None if a record of this size would pass the caps.

    A hidden file keeps its number from other writers until ``reservation`` ends.
    """
    sizes = _sizes_of_records(error_file)
    if len(sizes) >= MAX_RECORDS or sum(sizes.values()) + size > MAX_RECORD_BYTES:
        return None
    number = max(sizes, default=0)
    while True:
        number += 1
        file = error_file.with_name(f"{error_file.stem}-{number:04d}.npz")
        marker = file.with_name(f".{file.name}")
        with suppress(FileExistsError):
            marker.touch(exist_ok=False)
            reservation.callback(marker.unlink, missing_ok=True)
            # Another writer may have finished with this number since the folder was listed.
            if not file.exists():
                return file


def _sizes_of_records(error_file: Path) -> dict[int, int]:
    """The bytes of each record beside an error file, by its number."""
    error_file.parent.mkdir(parents=True, exist_ok=True)
    sizes = {}
    for file in error_file.parent.iterdir():
        if match := re.fullmatch(re.escape(error_file.stem) + r"-(\d+)\.npz", file.name):
            sizes[int(match[1])] = file.stat().st_size
    return sizes


def _bytes(incident: Incident) -> int:
    """About how large an incident's record will be."""
    rows = incident.portion.rows
    # Each row also has a weight, a number and a rank, of eight bytes each.
    row_bytes = 24 + sum(array.shape[1] * array.itemsize for array in (rows.xs, rows.ys))
    state_bytes = sum(array.nbytes for array in incident.state.values())
    return row_bytes * int(incident.portion.counts.sum()) + state_bytes


def _packed(incident: Incident, numbers: Array) -> bytes:
    """This rank's part of a record."""
    xs, ys, weights = incident.portion.rows.read()
    if weights is None:
        weights = np.ones(len(xs))
    generators = incident.generator[None]
    return pack({"xs": xs, "ys": ys, "weights": weights, "rows": numbers, "generators": generators})


def _joined(parts: list[bytes]) -> dict[str, Array]:
    """The ranks' arrays end to end, with each row's rank."""
    loaded = [unpack(part) for part in parts]
    joined = {"ranks": np.repeat(np.arange(len(loaded)), [len(part["rows"]) for part in loaded])}
    for name in loaded[0]:
        # A rank without rows is left out, since its empty arrays may have another dtype.
        joined[name] = np.concatenate([part[name] for part in loaded if len(part[name])])
    return joined
