"""Finds runs, and reads their logs: our own, other trainers' tables, and event files."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array
from ..errors import warn
from ..logs.cells import unescape
from ..storage.files import MAX_BYTES, PathLike, as_path
from ..tables.numbers import ambiguity
from ..tables.reader import Table, listed_numbers, parse_table
from ..tables.text import decoded, read_bytes, read_text
from .charts import runs_in_chart
from .events import is_event_file, read_events
from .monitors import with_monitors_joined
from .run_log import RunLog, nan_rows_of, require_cells_within

_LOG_NAMES = ("progress.csv", "progress.txt", "progress.json", "*monitor.csv")
_LONGEST_HEADER = 2**16
_SETTINGS_NAMES = ("params.json", "config.json", "variant.json")


def read_log(file_or_directory: PathLike, *, max_bytes: int = MAX_BYTES) -> Any:
    """Read a log of this library or of another trainer, as a table or as TensorBoard's events.

    A row that is cut off, or does not match the header, is left out with a warning that names its
    line. Event files need the extra "tensorboard". They give a row for each step, with the columns
    ``step`` and ``wall_time`` and one for each scalar tag.

    Args:
        file_or_directory: A log, a run's directory, or a folder with runs anywhere below it.
        max_bytes: The size above which a file is refused.

    Returns:
        A ``pandas.DataFrame`` with a column for each key. For a folder of runs it also has a
        ``run`` column and one for each setting. A setting whose name is taken gets the prefix
        ``setting.``. The monitor files in one folder are one run, and a chart from Weights &
        Biases has one for each of its names.
    """
    import pandas as pd

    path = as_path("file_or_directory", file_or_directory)
    runs = with_monitors_joined(read_runs(path, max_bytes))
    if len(runs) == 1 and not runs[0].part and path in (runs[0].file, runs[0].file.parent):
        return runs[0].frame
    logged = {key for run in runs for key in run.frame}
    frames = [_with_settings(run, logged) for run in runs]
    return pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)


def _with_settings(run: RunLog, logged: set[str]) -> Any:
    """Return a run's frame with its name and settings as columns that hide no logged key."""
    import pandas as pd

    constants = {"run": run.name}
    for name, value in run.settings.items():
        constants["setting.run" if name == "run" else name] = value
    added = {}
    for name, value in constants.items():
        added[f"setting.{name}" if name in logged else name] = [value] * len(run.frame)
    return pd.concat([run.frame, pd.DataFrame(added, index=run.frame.index)], axis=1)


def read_runs(path: Path, max_bytes: int, exact: bool = True) -> list[RunLog]:
    """Return the runs in a file or below a folder. ``exact`` is as in `parse_table`."""
    logs = list(_logs_below(path)) if path.is_dir() else [[path]]
    if not logs:
        names = ", ".join(_LOG_NAMES)
        raise ValueError(f"{path} holds no log; looked for {names} and event files in it and below")
    tables = [files for files in logs if not is_event_file(files[0])]
    if 0 < len(tables) < len(logs) and find_spec("tensorboard") is None:
        warn(f"{path} holds event files too, which are left out without the extra tensorboard")
        logs = tables

    logs_in_folder = Counter(files[0].parent for files in logs)
    runs = []
    for files in logs:
        name = _run_name(files[0], logs_in_folder[files[0].parent] == 1, path)
        if is_event_file(files[0]):
            run = read_events(name, files, max_bytes)
            # Where they stand in for a table without rows, its settings are theirs.
            folders = (each for each in run.file.parents[::-1] if each.is_relative_to(path))
            empty = [table for each in folders for table in each.glob("progress.*")]
            for file in (*empty, run.file):
                run.settings.update(_settings(file, "", max_bytes))
            runs.append(run)
        else:
            runs += runs_in_chart(_read_run(name, files[0], max_bytes, exact))
    # A folder of events without scalars holds a run's pictures or settings, and is no run itself.
    return [run for run in runs if len(run.frame) or not run.from_events] or runs[:1]


def _run_name(file: Path, alone: bool, path: Path) -> str:
    """A run is named after its folder, unless it shares the folder or was asked for by name."""
    place = file.parent if alone and (path.is_dir() or file.stem == "progress") else file
    if path in place.parents:
        return place.relative_to(path).as_posix()
    return place.absolute().name


def _logs_below(folder: Path) -> Iterator[list[Path]]:
    """Yield the files of each log. A table is one file, and a folder's events are one log."""
    if (folder / "variant.json").exists() and (folder / ".lock").exists():
        yield [folder / "progress.csv"]  # In its first iteration, a run of ours has no such file.
        return
    tables = [
        sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))
        for pattern in _LOG_NAMES
    ]
    found = next((files for files in tables if any(map(_has_rows, files))), None)
    # A trainer may leave a table without rows beside the events that it wrote instead.
    if not found and (others := list(_other_logs_below(folder))):
        yield from others
    else:
        yield from ([file] for file in found or max(tables, key=bool))


def _has_rows(file: Path) -> bool:
    """Say whether there is more than a header and comments."""
    with file.open("rb") as stream:
        start = stream.read(_LONGEST_HEADER)
    lines = start.replace(b"\0", b"").splitlines()
    lines = [line for line in lines if line.strip() and not line.startswith(b"#")]
    return len(start) == _LONGEST_HEADER or len(lines) > 1 or start.startswith(b"{")


def _other_logs_below(folder: Path) -> Iterator[list[Path]]:
    children = sorted(folder.iterdir())
    events = [child for child in children if is_event_file(child) and child.is_file()]
    if events:
        yield events
    for child in children:
        looped = child.is_symlink() and folder.resolve().is_relative_to(child.resolve())
        if child.is_dir() and not child.name.startswith(".") and not looped:
            yield from _logs_below(child)


def _read_run(name: str, file: Path, max_bytes: int, exact: bool) -> RunLog:
    import pandas as pd

    ours = file.name == "progress.csv" and file.with_name(".lock").exists()
    text = _our_text(file, max_bytes) if ours else read_text(file, max_bytes)
    nan_rows = {}
    if not text or text.isspace():
        columns: Any = {}
    elif text[:1000].lstrip().startswith("{"):
        columns = json_lines(file, text)
        require_cells_within(file, columns, max_bytes)
        nan_rows = nan_rows_of(columns)
    else:
        table = parse_table(file, text, is_log=True, exact=exact, sums_up=not ours)
        _warn_of_unread_cells(table, ours)
        columns = {unescape(key): _unescaped(column) for key, column in table.columns.items()}
        nan_rows = {unescape(key): rows for key, rows in table.saying_nan.items()}
    settings = _settings(file, text, max_bytes)
    ours = ours or settings.get("command") in ("fit", "train")
    frame = pd.DataFrame(columns)
    return RunLog(name, file, frame, settings, ours, nan_rows=nan_rows)


def _our_text(file: Path, max_bytes: int) -> str:
    """Return the whole lines of a log that our logger wrote, and may still be writing."""
    if not file.exists():
        return ""
    data = read_bytes(file, max_bytes)
    if not json.detect_encoding(data).startswith("utf-8"):  # An editor has saved it since.
        return decoded(file, data)
    data = data.rstrip(b"\0")
    if data and not data.endswith((b"\n", b"\r")):
        line = data.count(b"\n") + 1
        warn(f"{file}: left out line {line}, which is cut off")
        # This comes before decoding, because the line may end within a character.
        data = data[: data.rfind(b"\n") + 1]
    # Earlier releases wrote a NUL in a value as it was.
    return decoded(file, data.replace(b"\0", rb"\x00"))


def _warn_of_unread_cells(table: Table, ours: bool) -> None:
    """Name ambiguous numbers, and text among the numbers of another tool's log."""
    for key, column in table.columns.items():
        if column.dtype != object:
            continue
        texts = {
            line: cell
            for line, cell in zip(table.lines, column, strict=True)
            if isinstance(cell, str) and not cell.startswith("'")
        }
        ambiguous = [line for line, cell in texts.items() if ambiguity(cell)]
        has_numbers = any(isinstance(cell, float) and not math.isnan(cell) for cell in column)
        if ambiguous:
            warn(
                f"{table.file}, line {listed_numbers(ambiguous)}: in {key!r}, "
                f"{ambiguity(texts[ambiguous[0]])} and is kept as text; save the file with commas "
                "between cells, decimal points and no thousands separators"
            )
        elif texts and has_numbers and not ours:
            example = next(iter(texts.values()))
            warn(
                f"{table.file}, line {listed_numbers(list(texts))}: {key!r} has text such "
                f"as {example[:80]!r} among its numbers, which is kept as text"
            )


def _unescaped(column: Array) -> Array:
    if column.dtype != object:
        return column
    return np.array([unescape(cell) if isinstance(cell, str) else cell for cell in column], object)


def json_lines(file: Path, text: str) -> list[dict[str, Any]]:
    """Return the JSON object on each line, and warn of the lines that hold none."""
    rows = []
    left_out = []
    for number, line in enumerate(text.split("\n"), start=1):
        row = _json_object(line)
        if row is not None:
            rows.append(row)
        elif line.strip():
            left_out.append(number)
    if not rows and len(left_out) > 1:
        raise ValueError(
            f"{file}, line {left_out[0]}: a JSON log must have one object on each line"
        )
    if left_out:
        warn(f"{file}: left out line {listed_numbers(left_out)}: not a whole JSON object")
    return rows


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _settings(file: Path, text: str, max_bytes: int) -> dict[str, Any]:
    """Return the settings from a monitor file's first line, and from the files beside a log."""
    settings: dict[str, Any] = {}
    if text.startswith("#{"):
        first_line = text[1:10_000].partition("\n")[0]
        settings |= _json_object(first_line) or {}
    for source in map(file.with_name, _SETTINGS_NAMES):
        if not source.is_file():
            continue
        found = _json_object(read_text(source, max_bytes))
        if found is None:
            warn(f"{source} is not a JSON object, so its settings are left out")
        else:
            settings |= found
    try:
        return _flattened(settings)
    except RecursionError:
        warn(f"the settings of {file} are nested too deeply, so they are left out")
        return {}


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            flat[prefix + key] = json.dumps(value, ensure_ascii=False)
        else:
            flat[prefix + key] = value
    return flat
