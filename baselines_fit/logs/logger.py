"""The tabular logger, with rllab's method names."""

import math
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import warn
from ..parallel.group import Group, checked_group
from ..storage.atomic import append_whole, atomic_write
from ..storage.files import PathLike, as_path
from ..storage.state_dicts import checked_state
from . import formats, lock
from .cells import Cell, plain
from .csv_output import CsvOutput
from .row import Row
from .tensorboard import TensorBoardOutput

STATISTICS: dict[str, Any] = {
    "Average": np.mean,
    "Std": np.std,
    "Median": np.median,
    "Min": np.min,
    "Max": np.max,
}
_lock = threading.RLock()  # All loggers share it, so that they can still be pickled and forked.


def _renew_lock() -> None:
    """After a fork, the thread that held the old lock may not exist."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Output(Protocol):
    """A place where a logger's rows go."""

    def write(self, row: Mapping[str, Cell]) -> None: ...

    def keep_rows(self, count: int) -> None:
        """Forget the rows after the first ``count``."""
        ...


class TabularLogger:
    """Collects one row of figures at a time, and writes the rows as a CSV file.

    Record values with `record_tabular`, and end each row with `dump_tabular`. Use the logger in
    a ``with`` block, or call `close`. `read_log` reads what it writes.

    Threads may share a logger. If one records a key that another has put in the current row, a
    logger with a file writes that row first, so that neither value is lost.

    Args:
        directory: Where progress.csv, variant.json and debug.log go. A log that exists there is
            continued, and a directory that another process is writing is refused. With nowhere
            to write, the logger prints.
        group: In a group every rank makes the same calls, and only rank 0 writes.
    """

    def __init__(self, directory: PathLike | None = None, *, group: Group | None = None) -> None:
        self.directory = None if directory is None else as_path("directory", directory).absolute()
        self._writes = checked_group(group).rank == 0
        self._row = Row({})
        self._outputs: dict[Any, Any] = {}
        self._rows_written = 0
        self._closed = False
        self._unlock: Any = None
        if self.directory is not None and self._writes:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._unlock = lock.hold(self.directory, self)
            self.add_tabular_output(self.directory / "progress.csv")
            self._rows_written = CsvOutput(self.directory / "progress.csv").count_rows()

    @property
    def rows_written(self) -> int:
        """How many rows the log has, which is also the number of the current one."""
        return self._rows_written

    @property
    def current_row(self) -> Mapping[str, Cell]:
        """A copy of what has been recorded since the last `dump_tabular`."""
        return dict(self._row.cells)

    def stop_writing(self) -> None:
        """Go on taking rows but write none, as every rank of a group but the first does."""
        self._writes = False

    def add_output(self, output: Output) -> None:
        """Pass later rows to an object too, which has ``write(row)`` and ``keep_rows(count)``."""
        with _lock:
            self._outputs[id(output)] = output

    def record_tabular(self, key: str, value: Any) -> None:
        """Put a number or text in the current row, under ``key``. Rows may differ in their keys."""
        with _lock:
            key = self._row.prefix + str(key)
            cell = plain(key, value)
            if self._outputs and self._row.is_another_threads(key):
                self.dump_tabular()
            self._row.put(key, cell)

    def record_figures(self, name: str | None, figures: Mapping[str, float], model: object) -> None:
        """For the library's models: record a fit's figures. A second "vf" in a row is "vf2".

        A model that is fitted again within a row replaces its figures, but for its failures, which
        add up, and its extremes.
        """
        with _lock:
            # Unrelated models share the default logger, whose row may never be dumped.
            for key, value in self._row.claim(name, figures, model, bool(self._outputs)).items():
                self.record_tabular(key, value)

    def record_tabular_misc_stat(self, key: str, values: Any) -> None:
        """Summarise an array, under ``key`` followed by Average, Std, Median, Min and Max.

        For an empty array all five are NaN.
        """
        values = checks.numeric("values", values).astype(np.float64)
        with np.errstate(all="ignore"):
            for name, statistic in STATISTICS.items():
                self.record_tabular(key + name, statistic(values) if values.size else math.nan)

    def tabular_prefix(self, text: str) -> AbstractContextManager[None]:
        """Put ``text`` before the keys that are recorded within the block."""
        return self._row.prefixed(text)

    def dump_tabular(self) -> None:
        """Write the current row, or print it if there is nowhere to write, and start the next."""
        with _lock:
            self._require_open()
            if self._writes and self._row.cells:
                for output in self._outputs.values():
                    output.write(self._row.cells)
                if not self._outputs:
                    print(formats.as_table(self._row.cells))
                self._rows_written += 1
            self._row.clear()

    def log(self, text: str) -> None:
        """Add the text, with the time, to debug.log. Without a directory, print it."""
        with _lock:
            self._require_open()
            lines = formats.with_time(str(text))
            if self._writes and self.directory is not None:
                append_whole(self.directory / "debug.log", lines.encode())
            elif self._writes:
                print(lines, end="")

    def log_variant(self, settings: Mapping[str, Any]) -> None:
        """Write a dict of the run's settings to variant.json. Without a directory, print it.

        Arrays become lists, and any other value that JSON cannot hold becomes text.
        """
        if not isinstance(settings, Mapping):
            raise TypeError(f"settings must be a dict, got {type(settings).__name__}")
        self._require_open()
        text = formats.as_json(settings)
        if self.directory is None:
            self.log(text)
        elif self._writes:
            with atomic_write(self.directory / "variant.json") as stream:
                stream.write(text.encode() + b"\n")

    def add_tabular_output(self, file: PathLike) -> None:
        """Write later rows to this CSV file too. If it exists, it is continued."""
        with _lock:
            path = as_path("file", file).resolve()
            if self._writes and path not in self._outputs:
                self._outputs[path] = CsvOutput(path)

    def add_tensorboard_output(
        self, directory: PathLike, *, keys: str | Sequence[str] = "*", every: int = 1
    ) -> None:
        """Write the numbers of later rows as TensorBoard scalars too. This needs that extra.

        Args:
            directory: Where the event file goes. A scalar's step is the number of its row.
            keys: The keys to write, as a pattern such as "vf_*" or a list of patterns.
            every: One row in so many is written.
        """
        with _lock:
            path = as_path("directory", directory).resolve()
            every = checks.integer("every", every)
            if self._writes:
                patterns = [keys] if isinstance(keys, str) else list(keys)
                self._outputs[path] = TensorBoardOutput(path, patterns, every, self._rows_written)

    def state_dict(self) -> dict[str, Array]:
        """Flush the rows to disk, and return their number in a dict, for a checkpoint."""
        with _lock:
            for output in self._outputs.values():
                if isinstance(output, CsvOutput):
                    output.flush()
            return {"rows": np.array(self._rows_written)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Remove the rows that were written after that state, so that none will stand twice."""
        with _lock:
            rows = int(checked_state(state, {"rows": np.array(0)})["rows"])
            if self._writes:
                for output in self._outputs.values():
                    output.keep_rows(rows)
                kept = rows
                if self.directory is not None and rows > self._rows_written:
                    # A last row that had only lost its line ending counts again by now.
                    kept = min(rows, CsvOutput(self.directory / "progress.csv").count_rows())
                if kept < rows:
                    warn(f"the log in {self.directory} has only {kept} of its {rows} rows")
                self._rows_written = kept
            self._row.clear()

    def close(self) -> None:
        """Write a row that is still open, and let another process have the directory."""
        with _lock:
            try:
                if self._outputs and not self._closed:
                    self.dump_tabular()
                    for output in self._outputs.values():
                        if isinstance(output, CsvOutput):
                            output.close()
            finally:
                # Without a directory it goes back to printing, so the default one stays usable.
                self._closed = self.directory is not None
                self._outputs = {}
                if self._unlock is not None:
                    self._unlock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        if kind is not None:
            self._row.clear()  # Half of an iteration is no row.
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # Threads, models and the directory's lock stay behind.
        return vars(self) | {"_row": self._row.cells, "_prefix": self._row.prefix, "_unlock": None}

    def __setstate__(self, attributes: Mapping[str, Any]) -> None:
        # A pickle from an earlier release lacks the attributes that were added since.
        vars(self).update(vars(TabularLogger()) | dict(attributes))
        self._row = Row(attributes["_row"], vars(self).pop("_prefix"))

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError(f"the logger of {self.directory} is closed")


# Models that are given no logger record their figures here.
logger = TabularLogger()
