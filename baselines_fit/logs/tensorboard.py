"""A logger's numbers as TensorBoard scalars, with neither TensorFlow nor PyTorch."""

import io
import os
import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..storage.atomic import append_whole
from .cells import Cell


def require_tensorboard() -> None:
    try:
        import tensorboard.compat.proto.event_pb2  # noqa: F401
    except ImportError as error:
        raise ValueError(
            'TensorBoard needs the tensorboard extra (pip install ".[tensorboard]" in a clone)'
        ) from error


class TensorBoardOutput:
    """The step is the row's number. Like the CSV file, it holds no handle and no thread."""

    def __init__(self, directory: Path, keys: Sequence[str], every: int, step: int) -> None:
        require_tensorboard()
        directory.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        self._file = directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._keys, self._every = keys, every
        self._append(file_version="brain.Event:2")
        self.keep_rows(step)

    def keep_rows(self, count: int) -> None:
        """A start event makes TensorBoard discard what it has from that step on."""
        self._step = count
        self._append(step=count, session_log={"status": "START"})

    def write(self, row: Mapping[str, Cell]) -> None:
        step, self._step = self._step, self._step + 1
        if step % self._every == 0:
            wanted = (
                key for key in row if any(key == p or fnmatchcase(key, p) for p in self._keys)
            )
            values = [
                {"tag": k, "simple_value": row[k]}
                for k in wanted
                if isinstance(row[k], int | float)
            ]
            self._append(step=step, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        stream = io.BytesIO()
        RecordWriter(stream).write(Event(wall_time=time.time(), **fields).SerializeToString())
        append_whole(self._file, stream.getvalue())
