"""Failure records: a JSON line for each failed batch, and beside it an .npz that repeats it."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ..checks import Array
from ..data.batch import Batch, joined
from ..logs.logger import TabularLogger
from ..optimizers.context import Context, State
from ..parallel.group import gather_bytes, gather_json
from ..randomness import generator_state
from ..storage.atomic import append_whole
from ..storage.files import pack, unpack, write_npz
from ..storage.migrations.states import versioned_state
from .core import Core
from .report import Failure

# The first failures are kept, since the later ones tend to follow from them.
MAX_RECORDS = 100
MAX_RECORD_BYTES = 256 * 2**20  # This is for all the .npz files beside one error file.
MAX_LINES_BYTES = 16 * 2**20
_LISTED_ROWS = 1000


class Incident(NamedTuple):
    """A failed batch, with the state from before it."""

    batch: Batch
    context: Context
    state: State
    cause: Literal["data", "constants", "step"]
    reason: str
    action: Literal["dropped", "rolled back"] = "rolled back"
    generator: Mapping[str, Any] | None = None  # Its earlier state, if the batch drew from it.


def record(core: Core[Any], incident: Incident) -> tuple[Failure, str]:
    """Return the failure, and a sentence about its record. Every rank calls, and rank 0 writes."""
    group = core.options.group
    lines = core.options.error_file
    directory = getattr(core.options.logger, "directory", None)
    if lines is None and isinstance(directory, str | Path):
        lines = Path(directory, "failures.jsonl")
    numbers = incident.batch.numbers()
    generator = generator_state(incident.generator or incident.context.rng)
    file, note = None, "No record was written; give the model an error_file to keep one"
    writes = group.rank == 0
    with ExitStack() as reservation:
        if writes and lines is not None:
            file, note = _choose_record(lines, incident, reservation)
        # The ranks send their rows only if rank 0 has room for them.
        parts = []
        if group.broadcast(np.array([file is not None], np.uint8))[0]:
            columns = incident.batch.with_columns(rows=numbers).columns
            parts = gather_bytes(group, pack({**columns, "generator": generator}))
        summary = _summary(core, incident)
        if file is not None:
            state = versioned_state(core.kind, {**incident.state, "generator": generator})
            try:
                write_npz(file, core.file_arrays(state) | _record_arrays(parts, summary))
            except OSError as error:
                file, note = None, f"The record could not be written: {error}"
        if writes and lines is not None:
            line = {**summary, "file": file and file.name, "rows": numbers[:_LISTED_ROWS].tolist()}
            note = _write_line(lines, line, file) or note
    where, note = gather_json(group, [file and str(file), note])[0]
    return Failure(numbers, incident.reason, where and Path(where)), note


def message(core: Core[Any], outcomes: list[str]) -> str:
    """Return a fit's one warning, which tells of its first failure."""
    subject = "Rows were" if outcomes[0].startswith("dropped") else "A batch was"
    more = f" {len(outcomes) - 1} more failed in this fit." if len(outcomes) > 1 else ""
    return f"{core.name}: {subject} {outcomes[0]}.{more}"


def _summary(core: Core[Any], incident: Incident) -> dict[str, Any]:
    logger = core.options.logger
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "model": core.name,
        "log_row": logger.rows_written if isinstance(logger, TabularLogger) else None,
        "action": incident.action,
        "cause": incident.cause,
        "reason": incident.reason,
        "row_counts": incident.context.counts.tolist(),
        "progress": incident.context.progress,
    }


def _record_arrays(parts: list[bytes], summary: Mapping[str, Any]) -> dict[str, Array]:
    """Return the ranks' columns end to end, with each row's rank, and what describes them."""
    batches = []
    generators = []
    for rank, columns in enumerate(map(unpack, parts)):
        generators.append(columns.pop("generator"))
        rows = len(columns["rows"])
        batches.append(Batch({"weights": np.ones(rows), **columns, "ranks": np.full(rows, rank)}))
    whole = joined(batches).columns
    names = [name for name in whole if name not in ("rows", "ranks")]
    failure = np.array(json.dumps({**summary, "columns": names}))
    return {**whole, "generators": np.array(generators), "failure": failure}


def _write_line(lines: Path, line: Mapping[str, Any], file: Path | None) -> str:
    """Return what went wrong, if anything did."""
    try:
        if lines.exists() and lines.stat().st_size > MAX_LINES_BYTES:
            raise OSError(f"{lines} is at its cap of {MAX_LINES_BYTES >> 20} MiB")
        append_whole(lines, json.dumps(line).encode() + b"\n")
    except OSError as error:
        subject = f"The record is {file}, but it" if file else "The record"
        return f"{subject} could not be listed: {error}"
    return ""


def _choose_record(
    lines: Path, incident: Incident, reservation: ExitStack
) -> tuple[Path | None, str]:
    columns = incident.batch.columns.values()
    # Each row also has a weight, a number and a rank, of eight bytes each.
    row_bytes = 24 + sum(a.itemsize * math.prod(a.shape[1:]) for a in columns)
    size = row_bytes * int(incident.context.counts.sum())
    size += sum(array.nbytes for array in incident.state.values())
    try:
        file = _reserved_record(lines, size, reservation)
    except OSError as error:
        return None, f"The record could not be written: {error}"
    if file is not None:
        return file, f"The record is {file}, listed in {lines}"
    return None, (
        f"It is listed in {lines} without its rows, as records there are capped "
        f"at {MAX_RECORDS} files and {MAX_RECORD_BYTES >> 20} MiB"
    )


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
