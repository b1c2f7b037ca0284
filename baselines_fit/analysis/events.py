"""Reads the scalars in TensorBoard's event files, through TensorBoard's own reader."""

import json
import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import warn
from ..logs.tensorboard import require_tensorboard
from ..storage.files import require_within
from .run_log import Restart, RunLog, nan_rows_of, require_cells_within
from .trainers import EVENT_STEP, EVENT_TIME, TRAINERS

_RECORD_OVERHEAD = 16  # A record has its length and two checksums around it.
_SETTINGS_TAG = "hyperparameters/text_summary"  # CleanRL writes a Markdown table here.


class _Point(NamedTuple):
    step: int
    time: float
    value: float


class _Scalars:
    """Each tag's points. Those that a restored run logged again are kept apart."""

    def __init__(self) -> None:
        self.current: dict[str, list[_Point]] = defaultdict(list)
        self.superseded: dict[str, list[_Point]] = defaultdict(list)
        self.restarts: dict[int, int] = {}  # It maps a step that was gone back to, to the furthest.

    def add(self, tag: str, point: _Point) -> None:
        points = self.current[tag]
        if points and point.step < points[-1].step:
            furthest = max(points[-1].step, self.restarts.get(point.step, point.step))
            self.restarts[point.step] = furthest
            self._supersede(tag, point.step)
        points.append(point)

    def start_from(self, step: int) -> None:
        """A writer has said that it resumes at this step, so going back there is no surprise."""
        for tag in self.current:
            self._supersede(tag, step)

    def _supersede(self, tag: str, step: int) -> None:
        points = self.current[tag]
        start = bisect_left(points, step, key=lambda point: point.step)
        self.superseded[tag] += points[start:]
        del points[start:]


def is_event_file(file: Path) -> bool:
    return "tfevents" in file.name and not file.name.startswith(".")


def read_events(name: str, files: Sequence[Path], max_bytes: int) -> RunLog:
    """Return the run that these files hold in turn, with a row for each step and every point."""
    import pandas as pd

    require_tensorboard()
    written: list[tuple[str | None, _Point]] = []  # Without a tag, a writer resumes at that step.
    settings: dict[str, Any] = {}
    for file in files:
        require_within(file, file.stat().st_size, max_bytes)
        for event in _events(file, alone=len(files) == 1):
            if event.session_log.status == event.session_log.START:
                written.append((None, _Point(event.step, event.wall_time, math.nan)))
            for entry in event.summary.value:
                if entry.tag == _SETTINGS_TAG:
                    settings |= _settings_in(entry)
                elif (value := _scalar_of(entry)) is not None:
                    written.append((entry.tag, _Point(event.step, event.wall_time, value)))

    scalars = _in_one_count(written)
    superseded = _rows(scalars.superseded)
    current = _rows(scalars.current)
    require_cells_within(files[-1], [*superseded, *current], max_bytes)
    restarts = [Restart(EVENT_STEP, before, after) for after, before in scalars.restarts.items()]
    return RunLog(
        name,
        files[-1],
        pd.DataFrame([*superseded, *current]),
        settings,
        from_events=True,
        restarts=tuple(restarts),
        nan_rows=nan_rows_of([*superseded, *current]),
        superseded_rows=len(superseded),
    )


def _in_one_count(written: Sequence[tuple[str | None, _Point]]) -> _Scalars:
    """A tag that counts seconds or updates takes the step of the point that was written before."""
    tags = {tag for tag, _ in written if tag is not None}
    pattern = next((each.other_counts for each in TRAINERS if tags & set(each.returns)), None)
    others = {tag for tag in tags if pattern and re.fullmatch(pattern, tag)}
    scalars = _Scalars()
    step = 0
    for tag, point in written:
        if tag is None:
            scalars.start_from(point.step)
        elif tag in others:
            scalars.add(tag, point._replace(step=step))
        else:
            scalars.add(tag, point)
            step = point.step
    return scalars


def _events(file: Path, alone: bool) -> Iterator[Any]:
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    size = file.stat().st_size
    read = 0
    for record in RawEventFileLoader(str(file.absolute())).Load():
        read += len(record) + _RECORD_OVERHEAD
        yield Event.FromString(record)
    # The loader stops without a word at the first record that is not whole.
    if read == 0 and size > 0 and alone:
        raise ValueError(f"{file} is not an event file, or is cut off before its first event")
    if read < size:
        warn(f"{file} is cut off or damaged, so only its first {read:,} of {size:,} bytes are read")


def _scalar_of(entry: Any) -> float | None:
    """Return a summary's number, which TensorFlow 2 writes as a tensor with no axes."""
    from tensorboard.util.tensor_util import make_ndarray

    if entry.HasField("simple_value"):
        return entry.simple_value
    if not entry.HasField("tensor") or entry.tensor.tensor_shape.dim:
        return None
    if entry.metadata.plugin_data.plugin_name not in ("", "scalars"):
        return None
    array = make_ndarray(entry.tensor)
    return float(array) if array.dtype.kind in "fiub" else None


def _settings_in(entry: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    text = b"".join(entry.tensor.string_val).decode(errors="replace")
    for line in text.splitlines()[2:]:  # The first two lines are the table's heading.
        name, _, value = line.strip().strip("|").partition("|")
        settings[name] = value
        with suppress(ValueError, RecursionError):
            number = json.loads(value)
            if isinstance(number, int | float):
                settings[name] = number
    return settings


def _rows(points_by_tag: dict[str, list[_Point]]) -> list[dict[str, float]]:
    """Return a row for each step, in order. A tag that comes again at a step gets another row."""
    rows: dict[tuple[int, int], dict[str, float]] = {}
    for tag, points in points_by_tag.items():
        key = f"tag.{tag}" if tag in (EVENT_STEP, EVENT_TIME) else tag
        repeats: Counter[int] = Counter()
        for point in points:
            place = (point.step, repeats[point.step])
            row = rows.setdefault(place, {EVENT_STEP: point.step, EVENT_TIME: point.time})
            row[key] = point.value
            repeats[point.step] += 1
    return [rows[place] for place in sorted(rows)]
