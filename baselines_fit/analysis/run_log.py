"""One run's log, and the figures in it that have the same meaning in every trainer."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from ..envs.making import without_module
from ..storage.files import require_within
from ..tables.reader import by_name_key, match_name, name_key
from .trainers import (
    ENVIRONMENT_SETTINGS,
    EVENT_STEP,
    EVENT_TIME,
    OURS,
    TRAINERS,
    Trainer,
    names_of,
)

_SEED = re.compile(r"(.*\.)?(random_)?seed", re.IGNORECASE)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Restart(NamedTuple):
    """A log's count went back from ``before`` to ``after``, as it does when a run is restored."""

    key: str
    before: float
    after: float


class Count(NamedTuple):
    """What a log counts its rows in, and each row's place in that count."""

    noun: str
    values: Array


@dataclass(frozen=True, eq=False)
class RunLog:
    """One run's log and its settings."""

    name: str
    file: Path
    frame: Any  # This is a pandas.DataFrame.
    settings: dict[str, Any]  # Nested settings have dotted names.
    ours: bool = False
    from_events: bool = False
    restarts: tuple[Restart, ...] = ()
    joined_files: tuple[Path, ...] = ()  # These are its monitor files, if it has several.
    part: str = ""  # This is its name within a file that holds several runs.
    axis: str | None = None  # The key of a chart's x axis.
    # The frame has NaN for a missing value too. These are the labels of the rows that logged one.
    nan_rows: Mapping[str, Sequence[int]] = field(default_factory=dict)
    superseded_rows: int = 0  # An event file's frame begins with the points that were repeated.

    @cached_property
    def series(self) -> dict[str, Array]:
        """The column of each key that has numbers, in float64, with NaN in place of text."""
        found = {}
        for key, column in self.frame.items() if len(self.frame) else ():
            if column.dtype.kind in "fiub":
                found[key] = column.to_numpy(np.float64)
                continue
            numbers = [cell if isinstance(cell, float | int) else math.nan for cell in column]
            values = np.array(numbers, np.float64)
            if not np.isnan(values).all():
                found[key] = values
        return found

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        return by_name_key(self.series)

    def key(self, *wanted: str) -> str | None:
        """Return the first of these keys that has numbers, as the log spells it."""
        for name in wanted:
            if found := match_name(name, self._spellings.get(name_key(name), [])):
                return found
        return None

    def column(self, *wanted: str) -> Array | None:
        """Return the series of the first of these keys that has numbers."""
        return self.series.get(self.key(*wanted) or "")

    def ending_in(self, suffix: str) -> dict[str, Array]:
        """Return each model's series of one kind, whatever its prefix."""
        ending = name_key(suffix)
        found = (own for name, own in self._spellings.items() if name.endswith(ending))
        return {key: self.series[key] for own in found for key in own}

    def says_nan(self, key: str) -> Array:
        return self.frame.index.isin(self.nan_rows.get(key, ()))

    def key_of(self, figure: str) -> str | None:
        """Return the log's key for a field of `Trainer`, such as "returns"."""
        return self.key(*getattr(self.kind, figure), *names_of(figure))

    def column_of(self, figure: str) -> Array | None:
        return self.series.get(self.key_of(figure) or "")

    @cached_property
    def kind(self) -> Trainer:
        return next((each for each in TRAINERS if self.key(*each.returns)), Trainer())

    @cached_property
    def trainer(self) -> str | None:
        """The name of the program that wrote the log, if the log shows it."""
        return OURS if self.ours or self.key("TotalSteps") else self.kind.name

    @cached_property
    def return_key(self) -> str | None:
        return self.key_of("returns")

    @cached_property
    def training_return_key(self) -> str | None:
        """The return of the episodes that were trained on, even in a log that has evaluations."""
        return self.key("AverageReturn") or self.return_key

    @cached_property
    def variance_key(self) -> str | None:
        prefixed = (key for name in names_of("variances") for key in self.ending_in(name))
        return self.key_of("variances") or next(prefixed, None)

    @cached_property
    def environment(self) -> str | None:
        # A monitor file says "None" for an environment without an id.
        named = map(self.comparable_settings.get, ENVIRONMENT_SETTINGS)
        return next((name for name in named if isinstance(name, str) and name != "None"), None)

    @cached_property
    def seed(self) -> str | None:
        """The run's seed as text, or its several seeds, unless it records none."""
        named = (value for name, value in self.settings.items() if _SEED.fullmatch(name))
        seeds = [str(seed).removesuffix(".0") for seed in named]
        # None or -1 asks for a random one.
        return ",".join(seeds) if seeds and all(map(str.isdigit, seeds)) else None

    @cached_property
    def comparable_settings(self) -> dict[str, Any]:
        """The settings without objects' addresses, or the module that registers an environment."""
        settings = {}
        for name, value in self.settings.items():
            if isinstance(value, str):
                value = _ADDRESS.sub("", value)
                value = without_module(value) if name in ENVIRONMENT_SETTINGS else value
            settings[_ADDRESS.sub("", name)] = value
        return settings

    @cached_property
    def count(self) -> Count:
        """The log's own iterations, or else the steps of its events, or else the rows' numbers."""
        if self.axis is not None and (places := _as_axis(self.column(self.axis))) is not None:
            return Count("step" if self.axis == "Step" else self.axis, places)
        iterations = self.column_of("iterations")
        if iterations is not None and (running := _running_count(iterations)) is not None:
            return Count("iteration", running)
        if (steps := _as_axis(self.column(EVENT_STEP))) is not None:
            return Count("iteration" if self.kind.events_count == "iteration" else "step", steps)
        noun = "episode" if self.kind.episodes == 1 else "iteration"
        return Count(noun, np.arange(len(self.frame), dtype=np.float64))

    @cached_property
    def steps(self) -> Array | None:
        """The environment steps up to each row, if the log has them."""
        kind = self.kind
        if (steps := self.column_of("steps")) is not None:
            return _as_axis(steps)
        if kind.sums_lengths and (lengths := self.column(*kind.lengths)) is not None:
            return _as_axis(np.nancumsum(lengths))
        if self.from_events and kind.events_count in ("step", "vector step"):
            return _as_axis(self.series[EVENT_STEP])
        if kind.speed and all(map(self.key, kind.speed)):
            speed, *times = (self.series[self.key(name) or ""] for name in kind.speed)
            batch = np.nanmedian((speed + 0.5) * sum(times)).round()  # The speed is rounded down.
            return _as_axis((self.count.values + 1) * batch)
        return None

    @cached_property
    def seconds(self) -> Array | None:
        """The time from the run's start to each row, if the log has it."""
        durations = self.column("IterationTime")
        if durations is not None:
            return np.nancumsum(durations)
        clock = self.column_of("clocks")
        if clock is not None:
            # A trainer that is called again may start its clock and its iterations anew.
            calls = self.column_of("iterations")
            restarts = _falls(clock) | (calls is not None and _begins_anew(calls))
            clock = _as_axis(_carried_over(clock, restarts))
        times = self.column(EVENT_TIME)
        if clock is None and times is not None:
            return _as_axis(np.fmax.accumulate(times) - np.fmin.reduce(times))
        return clock

    def as_continued(self) -> "RunLog":
        """Return the run without the rows that it logged again after a restore."""
        if self.from_events:
            kept = np.arange(len(self.frame)) >= self.superseded_rows
            restarts = self.restarts
        elif key := self._restored_count():
            counts = self.series[key]
            earlier, later = _restarts_in(counts, may_repeat=key != self.key_of("iterations"))
            # Each row is superseded if a later restart went back to its count, or further.
            floors = np.full(len(counts), np.inf)
            floors[later - 1] = counts[later]
            kept = ~(counts >= np.minimum.accumulate(floors[::-1])[::-1])
            pairs = zip(counts[earlier].tolist(), counts[later].tolist(), strict=True)
            restarts = tuple(Restart(key, before, after) for before, after in pairs)
        else:
            return self
        if kept.all():
            return self
        return replace(self, frame=self.frame[kept], restarts=restarts, superseded_rows=0)

    def _restored_count(self) -> str | None:
        """Return the key of the count in which a restore would show."""
        iteration_key = self.key_of("iterations")
        step_key = self.key_of("steps")
        if step_key is None:
            is_download = self.key(EVENT_TIME) is not None  # It has one tag's events.
            return iteration_key or (self.key(EVENT_STEP) if is_download else None)
        # Some trainers count iterations anew at each call, while their steps go on.
        steps_go_back = len(_restarts_in(self.series[step_key], may_repeat=True)[0]) > 0
        if steps_go_back and iteration_key and np.isfinite(self.series[iteration_key]).all():
            return iteration_key
        return step_key


def _restarts_in(counts: Array, may_repeat: bool) -> tuple[Array, Array]:
    """Return the rows just before and just after each place at which a count goes back."""
    rows = np.flatnonzero(np.isfinite(counts))
    changes = np.diff(counts[rows])
    went_back = changes < 0
    # An iteration that comes twice was repeated, unless the log has several rows for each.
    if not may_repeat and (changes > 0).sum() > 2 * (changes == 0).sum():
        went_back |= changes == 0
    return rows[:-1][went_back], rows[1:][went_back]


def _falls(counts: Array, or_repeats: bool = False) -> Array:
    """Mark the rows whose count is below the last known one."""
    known = np.flatnonzero(np.isfinite(counts))
    changes = np.diff(counts[known])
    falls = np.zeros(len(counts), bool)
    falls[known[1:]] = changes <= 0 if or_repeats else changes < 0
    return falls


def _carried_over(counts: Array, restarts: Array) -> Array:
    """Return a count that goes on from where it stood, in the rows where it began again."""
    known = np.flatnonzero(np.isfinite(counts))
    carried = np.zeros(len(counts))
    carried[known[1:]] = np.where(restarts[known[1:]], counts[known[:-1]], 0)
    return counts + carried.cumsum()


def _begins_anew(iterations: Array) -> Array:
    """Mark the rows at which a later call of the trainer begins to count its iterations."""
    is_stuck = np.fmin.reduce(iterations) == np.fmax.reduce(iterations) <= 1  # Each call made one.
    return _falls(iterations, or_repeats=is_stuck)


def _running_count(iterations: Array) -> Array | None:
    """Return the iterations of all of a trainer's calls as one count, with any gaps filled."""
    if len(iterations) == 1 and np.isfinite(iterations[0]):
        return iterations
    from_zero = np.fmin.reduce(iterations, initial=1) == 0
    running = _as_axis(_carried_over(iterations + from_zero, _begins_anew(iterations)))
    return None if running is None else running - from_zero


def _as_axis(counts: Array | None) -> Array | None:
    """Return a count for every row, or None if the count never grows or ever falls."""
    if counts is None:
        return None
    known = np.flatnonzero(np.isfinite(counts))
    if len(known) == 0 or counts[known[-1]] <= 0 or (np.diff(counts[known]) < 0).any():
        return None
    return np.interp(np.arange(len(counts)), known, counts[known])


def require_cells_within(file: Path, rows: Sequence[Mapping[str, Any]], max_bytes: int) -> None:
    """Every row gets a cell for every key, so a small file of many keys can make a huge table."""
    require_within(file, 8 * len(rows) * len(set().union(*rows)), max_bytes)


def nan_rows_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        for key in (key for key, value in row.items() if value != value):
            found.setdefault(key, []).append(number)
    return found
