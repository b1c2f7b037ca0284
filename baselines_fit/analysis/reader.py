"""Reads our logs, and those of rllab, Stable-Baselines3 and Spinning Up."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array
from ..errors import warn
from ..logs.cells import unescape
from ..storage.files import MAX_BYTES, PathLike, as_path
from ..tables.numbers import ambiguity
from ..tables.reader import Table, listed_numbers, match_name, parse_table
from ..tables.text import decoded, read_bytes, read_text

_LOG_NAMES = ("progress.csv", "progress.txt", "progress.json", "*monitor.csv")
ITERATION_KEYS = ("Iteration", "Epoch", "time/iterations")


@dataclass(frozen=True)
class RunLog:
    """One run's log and its settings."""

    name: str
    file: Path
    frame: Any  # This is a pandas.DataFrame.
    settings: dict[str, Any]  # Nested settings have dotted names.

    @cached_property
    def series(self) -> dict[str, Array]:
        """The column of each key that has numbers, in float64, with NaN in place of text."""
        found = {}
        for key, column in self.frame.items():
            if column.dtype.kind in "fiub":
                found[key] = column.to_numpy(np.float64)
                continue
            numbers = [cell if isinstance(cell, float | int) else math.nan for cell in column]
            values = np.array(numbers, np.float64)
            if not np.isnan(values).all():
                found[key] = values
        return found

    def key(self, *wanted: str) -> str | None:
        """Return the first of these keys that has numbers, as the log spells it."""
        for name in wanted:
            if found := match_name(name, list(self.series)):
                return found
        return None

    @cached_property
    def iterations(self) -> Array:
        """The log's own count where it has one that rises, or else the rows' numbers."""
        key = self.key(*ITERATION_KEYS)
        if key is not None:
            counts = self.series[key]
            if np.isfinite(counts).all() and (np.diff(counts) > 0).all():
                return counts
        return np.arange(len(self.frame), dtype=np.float64)


def read_log(file_or_directory: PathLike, *, max_bytes: int = MAX_BYTES) -> Any:
    """Read a log of this library, rllab, Stable-Baselines3 or Spinning Up.

    A row that is cut off, or does not match the header, is left out with a warning that names its
    line.

    Args:
        file_or_directory: A log, a run's directory, or a folder with runs anywhere below it.
        max_bytes: The size above which a file is refused.

    Returns:
        A ``pandas.DataFrame`` with a column for each key. For a folder of runs it also has a
        ``run`` column and one for each setting. A setting whose name is taken gets the prefix
        ``setting.``.
    """
    import pandas as pd

    path = as_path("file_or_directory", file_or_directory)
    runs = read_runs(path, max_bytes)
    if len(runs) == 1 and path in (runs[0].file, runs[0].file.parent):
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
    return pd.concat([run.frame, pd.DataFrame(added)], axis=1)


def read_runs(path: Path, max_bytes: int, exact: bool = True) -> list[RunLog]:
    """Return the runs in a file or below a folder. ``exact`` is as in `parse_table`."""
    files = list(_log_files(path)) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} holds no log; looked for {', '.join(_LOG_NAMES)} in it and below")
    return [_read_run(_run_name(file, files, path), file, max_bytes, exact) for file in files]


def _run_name(file: Path, files: list[Path], path: Path) -> str:
    """A run is named after its folder, unless it shares the folder or was asked for by name."""
    alone = [other.parent for other in files].count(file.parent) == 1
    place = file.parent if alone and (path.is_dir() or file.stem == "progress") else file
    if path in place.parents:
        return place.relative_to(path).as_posix()
    return place.absolute().name


def _log_files(folder: Path) -> Iterator[Path]:
    for pattern in _LOG_NAMES:
        found = sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))
        if found:
            yield from found
            return
    if (folder / "variant.json").exists() and (folder / ".lock").exists():
        yield folder / "progress.csv"  # This run is still in its first iteration.
        return
    for child in sorted(folder.iterdir()):
        looped = child.is_symlink() and folder.resolve().is_relative_to(child.resolve())
        if child.is_dir() and not child.name.startswith(".") and not looped:
            yield from _log_files(child)


def _read_run(name: str, file: Path, max_bytes: int, exact: bool) -> RunLog:
    import pandas as pd

    ours = file.name == "progress.csv" and file.with_name(".lock").exists()
    text = _our_text(file, max_bytes) if ours else read_text(file, max_bytes)
    if not text or text.isspace():
        columns: Any = {}
    elif text[:1000].lstrip().startswith("{"):
        columns = json_lines(file, text)
    else:
        table = parse_table(file, text, is_log=True, exact=exact)
        _warn_of_unread_cells(table, ours)
        columns = {unescape(key): _unescaped(column) for key, column in table.columns.items()}
    return RunLog(name, file, pd.DataFrame(columns), _settings(file, text, max_bytes))


def _our_text(file: Path, max_bytes: int) -> str:
    """Return the whole lines of a log that our logger wrote, and may still be writing."""
    if not file.exists():
        return ""
    data = read_bytes(file, max_bytes).rstrip(b"\0")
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
    for source in (file.with_name("config.json"), file.with_name("variant.json")):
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
