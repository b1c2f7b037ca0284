"""Failure records: a JSON line for each failed batch, and beside it an .npz that repeats it."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from ..checks import Array
from ..parallel.group import Group, gather_bytes, gather_json
from ..storage.atomic import append_whole
from ..storage.files import pack, unpack, write_npz
from .fit import Incident
from .report import Failure

# The first failures are kept, since the later ones tend to follow from them.
MAX_RECORDS = 100
MAX_RECORD_BYTES = 256 * 2**20  # Over all the .npz files beside one error file.
MAX_LINES_BYTES = 16 * 2**20
_LISTED_ROWS = 1000

ModelArrays = Callable[[Incident], Mapping[str, Array]]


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
        self.file, self.group, self.model_arrays, self.name = file, group, model_arrays, name
        self.log_row = log_row
        self.outcomes: list[str] = []  # What became of each batch and its record.

    def __call__(self, incident: Incident) -> Failure:
        rows, group = incident.portion.rows, self.group
        numbers, record, note = rows.numbers(), None, ""
        if group.rank == 0:
            record, note = self._choose_record(incident)
        parts = []
        if group.broadcast(np.array([record is not None], np.uint8))[0]:
            parts = gather_bytes(group, _packed(incident, numbers))
        if group.rank == 0 and self.file is not None:
            record, note = self._write(self.file, incident, record, parts, note)
        where, note = gather_json(group, [record and str(record), note])[0]
        self.outcomes.append(f"{incident.action}: {incident.reason}. {note}")
        return Failure(numbers, incident.reason, where and Path(where))

    def _choose_record(self, incident: Incident) -> tuple[Path | None, str]:
        if self.file is None:
            return None, "No record was written; give the model an error_file to keep one"
        rows, pattern = incident.portion.rows, re.escape(self.file.stem) + r"-(\d+)\.npz"
        row_bytes = 24 + sum(array.shape[1] * array.itemsize for array in (rows.xs, rows.ys))
        needed = row_bytes * incident.portion.counts.sum() + sum(
            a.nbytes for a in incident.state.values()
        )
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            matches = (re.fullmatch(pattern, file.name) for file in self.file.parent.iterdir())
            sizes = {int(m[1]): self.file.with_name(m[0]).stat().st_size for m in matches if m}
            if len(sizes) >= MAX_RECORDS or sum(sizes.values()) + needed > MAX_RECORD_BYTES:
                return None, (
                    f"It is listed in {self.file} without its rows, as records there are capped "
                    f"at {MAX_RECORDS} files and {MAX_RECORD_BYTES >> 20} MiB"
                )
        except OSError as error:
            return None, f"The record could not be written: {error}"
        record = self.file.with_name(f"{self.file.stem}-{max(sizes, default=0) + 1:04d}.npz")
        return record, f"The record is {record}, listed in {self.file}"

    def _write(
        self, file: Path, incident: Incident, record: Path | None, parts: list[bytes], note: str
    ) -> tuple[Path | None, str]:
        portion = incident.portion
        summary = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "model": self.name,
            "log_row": self.log_row,
            "action": incident.action,
            "cause": incident.cause,
            "reason": incident.reason,
            "row_counts": portion.counts.tolist(),
            "progress": portion.progress,
        }
        try:
            if record is not None:
                failure = {"failure": np.array(json.dumps(summary)), **_joined(parts)}
                write_npz(record, {**self.model_arrays(incident), **failure})
        except OSError as error:
            record, note = None, f"The record could not be written: {error}"
        listed = portion.rows.select(slice(_LISTED_ROWS)).numbers().tolist()
        line = {**summary, "file": record and record.name, "rows": listed}
        try:
            if file.exists() and file.stat().st_size > MAX_LINES_BYTES:
                raise OSError(f"{file} is at its cap of {MAX_LINES_BYTES >> 20} MiB")
            append_whole(file, json.dumps(line).encode() + b"\n")
        except OSError as error:
            saved = f"The record is {record}, but it" if record else "The record"
            note = f"{saved} could not be listed: {error}"
        return record, note

    def message(self) -> str:
        subject = "Rows were" if self.outcomes[0].startswith("dropped") else "A batch was"
        more = f" {len(self.outcomes) - 1} more failed in this fit." * (len(self.outcomes) > 1)
        return f"{self.name}: {subject} {self.outcomes[0]}.{more}"


def _packed(incident: Incident, numbers: Array) -> bytes:
    xs, ys, weights = incident.portion.rows.read()
    own = {"xs": xs, "ys": ys, "weights": np.ones(len(xs)) if weights is None else weights}
    return pack({**own, "rows": numbers, "generators": incident.generator[None]})


def _joined(parts: list[bytes]) -> dict[str, Array]:
    """The ranks' arrays end to end, with each row's rank."""
    loaded = [unpack(part) for part in parts]
    ranks = np.repeat(np.arange(len(loaded)), [len(part["rows"]) for part in loaded])
    joined = {name: [part[name] for part in loaded if len(part[name])] for name in loaded[0]}
    return {"ranks": ranks, **{name: np.concatenate(arrays) for name, arrays in joined.items()}}
