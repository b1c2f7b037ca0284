"""Repeats a recorded failure, and finds where its first non-finite value arose."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..parallel.blas import one_blas_thread
from ..parallel.group import ALONE
from .fit import checked_step
from .learner import Context, DivergedError, LossRoseError, Portion, non_finite_entries
from .model import Model, core_of
from .rows import checked_rows
from .watcher import Watcher

Record = Mapping[str, Array]


class _Summary(NamedTuple):
    """What a record says about its failure. The fields are those of an `Incident`."""

    action: str
    reason: str
    cause: str | None
    progress: tuple[float, float]


def replay(file: Path, model: Model, record: Record) -> Iterator[str]:
    """Yield sentences about a record. The model must be as it was before the failed batch."""
    summary = _read_summary(file, record)
    core = core_of(model)
    inputs, outputs = core.widths
    weights = None if (record["weights"] == 1).all() else record["weights"]
    rows = checked_rows(record["xs"], record["ys"], weights, (inputs,), outputs)
    yield f"{core.kind}, {len(rows)} rows, {summary.action}. Recorded reason: {summary.reason}"

    bad, _ = rows.screen()
    if len(bad):
        cell = _describe_cell(record, *rows.first_non_finite(int(bad[0])))
        yield (
            f"Repeated: {len(bad)} of the rows are not finite. "
            f"The first non-finite value came with the data: {cell}"
        )
        return

    if record["ranks"].any():
        yield "The ranks' parts are joined here, so minibatches differ from those of the run."
    portion = Portion(rows, np.array([len(rows)]), summary.progress)
    with one_blas_thread(), np.errstate(all="ignore"):
        sentences = _train_again(model, portion, record, summary.cause)
    yield from sentences


def _read_summary(file: Path, record: Record) -> _Summary:
    for key in ("failure", "xs", "ys", "weights", "rows", "ranks"):
        if key not in record:
            raise ValueError(f"{file} is not a failure record: it lacks the key {key!r}")
    try:
        fields = json.loads(str(record["failure"]))
        action = fields["action"]
        reason = fields["reason"]
        begin, end = fields["progress"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: its summary cannot be read ({error})") from None
    return _Summary(action, reason, fields.get("cause"), (begin, end))


def _train_again(model: Model, portion: Portion, record: Record, cause: str | None) -> list[str]:
    """Train on finite rows with a watched engine, and return sentences about what happened."""
    core = core_of(model)
    watcher = Watcher()
    context = Context(ALONE, core.rng, threads=1, watcher=watcher.wrap)
    largest = _describe_largest_cell(record, portion)

    if cause == "constants":
        overflowed = non_finite_entries(core.learner.begin(core.state, portion.rows, context))
        if overflowed:
            return [
                f"Repeated. The first non-finite value arose in the constant {overflowed[0]}; "
                f"{largest}"
            ]

    try:
        checked_step(core.learner.train(core.state, portion, context))
    except DivergedError as error:
        sentences = [f"Repeated: the data was finite, and the step diverged: {error}."]
        if watcher.finding is not None:
            sentences.append(f"The first non-finite value arose in {watcher.finding}.")
        elif isinstance(error, LossRoseError):
            sentences.append("No value became non-finite on the way; the loss rose too far.")
        sentences.append(f"The largest value in the data: {largest}")
        return sentences
    return ["Not repeated: these rows train here without a failure."]


def _describe_largest_cell(record: Record, portion: Portion) -> str:
    magnitudes = {"xs": np.abs(portion.rows.xs), "ys": np.abs(portion.rows.ys)}
    name = max(magnitudes, key=lambda name: float(magnitudes[name].max(initial=0)))
    row, column = np.unravel_index(magnitudes[name].argmax(), magnitudes[name].shape)
    return _describe_cell(record, name, int(row), int(column))


def _describe_cell(record: Record, name: str, row: int, column: int | None = None) -> str:
    """Say what a cell of the record holds, and where it was among the rows of the run."""
    place = f"row {record['rows'][row]}"
    if record["ranks"].any():
        place += f" of rank {record['ranks'][row]}"
    value = record[name][row]
    if column is not None:
        place += f", column {column}"
        value = value[column]
    return f"{name} has {value:.6g} at {place}."
