"""Reads our logs, and those of rllab, Stable-Baselines3 and Spinning Up."""

import json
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
from ..tables.reader import Table, listed_numbers, match_name, parse_table
from ..tables.text import read_text

_LOG_NAMES = ("progress.csv", "progress.txt", "progress.json", "*monitor.csv")
ITERATION_KEYS = ("Iteration", "Epoch", "time/iterations")


@dataclass(frozen=True)
class RunLog:
    name: str
    file: Path
    frame: Any  # A pandas.DataFrame.
    settings: dict[str, Any]  # Nested ones have dotted names.

    @cached_property
    def series(self) -> dict[str, Array]:
        """Each key that has numbers, in float64."""
        import pandas as pd

        found = {}
        for key, column in self.frame.items():
            if column.dtype.kind in "fiub":
                found[key] = column.to_numpy(np.float64)
            elif (
                (numbers := column.map(lambda v: v if isinstance(v, float | int) else None))
                .notna()
                .any()
            ):
                found[key] = pd.to_numeric(numbers).to_numpy(np.float64)
        return found

    def key(self, *wanted: str) -> str | None:
        """The first of these keys that has numbers, however it is spelled."""
        return next(filter(None, (match_name(name, list(self.series)) for name in wanted)), None)

    @cached_property
    def iterations(self) -> Array:
        """The log's own count where it has one that rises, or else the rows' numbers."""
        counts = self.series.get(self.key(*ITERATION_KEYS) or "", np.array([np.nan]))
        usable = np.isfinite(counts).all() and (np.diff(counts) > 0).all()
        return counts if usable else np.arange(len(self.frame), dtype=np.float64)


def read_log(file_or_directory: PathLike, *, max_bytes: int = MAX_BYTES) -> Any:
    """A log as a pandas.DataFrame. A folder of runs adds a ``run`` column, and one per setting."""
    import pandas as pd

    path = as_path("file_or_directory", file_or_directory)
    runs = read_runs(path, max_bytes)
    if len(runs) == 1 and path in (runs[0].file, runs[0].file.parent):
        return runs[0].frame
    logged, frames = {key for run in runs for key in run.frame}, []
    for run in runs:
        added = {"run": run.name} | {
            f"setting.{k}" if k == "run" else k: v for k, v in run.settings.items()
        }
        added = {
            f"setting.{k}" if k in logged else k: [v] * len(run.frame) for k, v in added.items()
        }
        frames.append(pd.concat([run.frame, pd.DataFrame(added)], axis=1))
    return pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)


def read_runs(path: Path, max_bytes: int, exact: bool = True) -> list[RunLog]:
    files = list(_log_files(path)) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} holds no log; looked for {', '.join(_LOG_NAMES)} in it and below")
    runs = []
    for file in files:
        alone = sum(other.parent == file.parent for other in files) == 1
        place = file.parent if alone and (path.is_dir() or file.stem == "progress") else file
        name = (
            place.relative_to(path).as_posix() if path in place.parents else place.absolute().name
        )
        runs.append(_read_run(name, file, max_bytes, exact))
    return runs


def _log_files(folder: Path) -> Iterator[Path]:
    for pattern in _LOG_NAMES:
        if found := sorted(file for file in folder.glob(pattern) if not file.name.startswith(".")):
            yield from found
            return
    if (folder / "variant.json").exists() and (folder / ".lock").exists():
        yield folder / "progress.csv"  # A run that is still in its first iteration.
        return
    for child in sorted(folder.iterdir()):
        looped = child.is_symlink() and folder.resolve().is_relative_to(child.resolve())
        if child.is_dir() and not child.name.startswith(".") and not looped:
            yield from _log_files(child)


def _read_run(name: str, file: Path, max_bytes: int, exact: bool) -> RunLog:
    import pandas as pd

    ours = file.name == "progress.csv" and file.with_name(".lock").exists()
    text = "" if ours and not file.exists() else read_text(file, max_bytes)
    if ours and text and not text.endswith(("\n", "\r")):
        warn(f"{file}: left out line {text.count(chr(10)) + 1}, which is cut off")
        text = text[: text.rfind("\n") + 1]
    if not text or text.isspace():
        columns: Any = {}
    elif text[:1000].lstrip().startswith("{"):
        columns = json_lines(file, text)
    else:
        table = parse_table(file, text, is_log=True, exact=exact)
        if not ours:
            _warn_of_stray_text(table)
        columns = {unescape(key): _unescaped(column) for key, column in table.columns.items()}
    return RunLog(name, file, pd.DataFrame(columns), _settings(file, text, max_bytes))


def _warn_of_stray_text(table: Table) -> None:
    for key, column in table.columns.items():
        cells = column if column.dtype == object else ()
        text = [i for i, cell in enumerate(cells) if isinstance(cell, str) and cell[0] != "'"]
        if text and any(isinstance(cell, float) and cell == cell for cell in cells):
            warn(
                f"{table.file}, line {listed_numbers(table.lines[text])}: {key!r} has text such "
                f"as {column[text[0]][:80]!r} among its numbers, which is kept as text"
            )


def _unescaped(column: Array) -> Array:
    if column.dtype != object:
        return column
    return np.array([unescape(cell) if isinstance(cell, str) else cell for cell in column], object)


def json_lines(file: Path, text: str) -> list[dict[str, Any]]:
    rows, left_out = [], []
    for number, line in enumerate(text.split("\n"), start=1):
        if (row := _json_object(line)) is not None:
            rows.append(row)
        elif line.strip():
            left_out.append(number)
    if left_out and not rows and len(left_out) > 1:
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
    settings = (
        _json_object(text[1:10_000].partition("\n")[0]) if text.startswith("#{") else None
    ) or {}
    for source in (file.with_name("config.json"), file.with_name("variant.json")):
        if source.is_file():
            if (found := _json_object(read_text(source, max_bytes))) is None:
                warn(f"{source} is not a JSON object, so its settings are left out")
            settings |= found or {}
    return _flattened(settings)


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = (
                json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
            )
    return flat
