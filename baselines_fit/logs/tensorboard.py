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
    """Appends rows to an event file, with each row's number as its step.

    Like the CSV output, it holds no handle and no thread between rows.
    """

    def __init__(self, directory: Path, keys: Sequence[str], every: int, step: int) -> None:
        require_tensorboard()
        directory.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        self._file = directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._keys = keys
        self._every = every
        self._append(file_version="brain.Event:2")
        self.keep_rows(step)

    def keep_rows(self, count: int) -> None:
        """Write a start event, which makes TensorBoard discard what it has from that step on."""
        self._step = count
        self._append(step=count, session_log={"status": "START"})

    def write(self, row: Mapping[str, Cell]) -> None:
        step = self._step
        self._step += 1
        if step % self._every == 0:
            scalars = [
                {"tag": key, "simple_value": value}
                for key, value in row.items()
                if self._is_wanted(key) and isinstance(value, int | float)
            ]
            self._append(step=step, summary={"value": scalars})

    def _is_wanted(self, key: str) -> bool:
        return any(key == pattern or fnmatchcase(key, pattern) for pattern in self._keys)

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        stream = io.BytesIO()
        RecordWriter(stream).write(Event(wall_time=time.time(), **fields).SerializeToString())
        append_whole(self._file, stream.getvalue())
