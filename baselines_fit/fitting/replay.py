"""Repeats a recorded failure, and finds where its first non-finite value arose."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..data.batch import Batch, rounding_of
from ..engines.adam import AdamState, Minibatches
from ..engines.base import Engine, Sums
from ..engines.choice import build_engine
from ..engines.losses import Loss
from ..networks.layers import Dense
from ..networks.network import Network
from ..optimizers.base import DivergedError
from ..optimizers.context import Context
from ..parallel.blas import one_blas_thread
from ..parallel.group import ALONE
from ..storage.migrations.records import record_columns
from .core import Core
from .fit import LossRoseError, checked_step, non_finite_entries
from .model import Model, core_of

Record = Mapping[str, Array]


def replay(file: Path, model: Model, record: Record) -> Iterator[str]:
    """Yield sentences about a record. The model must be as it was before the failed batch."""
    core = core_of(model)
    for key in ("failure", "weights", "rows", "ranks"):
        if key not in record:
            raise ValueError(f"{file} is not a failure record: it lacks the key {key!r}")
    try:
        summary = json.loads(str(record["failure"]))
        begin, end = map(float, summary["progress"])
        batch = _batch_of(core, record, summary.get("columns"))
        what = f"{summary['action']}. Recorded reason: {summary['reason']}"
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: its batch cannot be read ({error})") from None
    yield f"{core.kind}, {len(batch)} rows, {what}"

    bad = ~batch.finite()
    valid = batch["valid"] if "valid" in batch.columns else np.ones(len(batch), bool)
    if bad.any():
        bad = bad & valid if (bad & valid).any() else bad  # Other rows may hold any padding.
        cell = _describe_largest(record, batch, np.flatnonzero(bad)[:1])
        yield (
            f"Repeated: {bad.sum()} of the rows are not finite. "
            f"The first non-finite value came with the data: {cell}"
        )
    elif not valid.all():
        yield (
            f"Repeated: {(~valid).sum()} of the rows are not valid. The first non-finite value "
            "came with the data: a later reward or value reached their advantages."
        )
    else:
        if record["ranks"].any():
            yield "The ranks' parts are joined here, so minibatches differ from those of the run."
        rounding = rounding_of(batch[next(iter(core.template.columns))].dtype)
        context = Context(ALONE, core.rng, 1, np.array([len(batch)]), (begin, end), rounding)
        largest = _describe_largest(record, batch, np.arange(len(batch)))
        with one_blas_thread(), np.errstate(all="ignore"):
            sentences = _train_again(core, batch, context, summary.get("cause"), largest)
        yield from sentences


def _batch_of(core: Core[Any], record: Record, names: list[str] | None) -> Batch:
    """Return the record's rows, if they have the columns that its model trains on."""
    if names is None:
        columns = record_columns(core.kind, record["xs"], record["ys"])
    else:
        columns = {name: record[name] for name in names}
    columns["weights"] = record["weights"]
    rows = record["rows"].size
    expected = {**columns, **core.template.columns}
    shapes = {name: (rows, *column.shape[1:]) for name, column in expected.items()}
    for name, shape in (shapes | dict.fromkeys(("weights", "rows", "ranks"), (rows,))).items():
        if checks.numeric(name, {**record, **columns}[name]).shape != shape or rows == 0:
            raise ValueError(f"{name} must have shape {shape}, and some rows")
    for name, column in core.template.columns.items():
        columns[name] = columns[name] != 0 if column.dtype == bool else columns[name]
    if (columns["weights"] == 1).all():
        del columns["weights"]
    return Batch(columns)


def _train_again(
    core: Core[Any], batch: Batch, context: Context, cause: str | None, largest: str
) -> list[str]:
    """Train on finite rows with a watched engine, and return sentences about what happened."""
    if cause == "constants":
        overflowed = non_finite_entries(core.learner.begin(core.state, batch, context))
        if overflowed:
            return [
                f"Repeated. The first non-finite value arose in the constant {overflowed[0]}; "
                f"{largest}"
            ]
    watcher = Watcher()
    try:
        step = core.learner.train(core.state, batch, context._replace(watcher=watcher.of))
        checked_step(core.state, step)
    except DivergedError as error:
        sentences = [f"Repeated: the data was finite, and the step diverged: {error}."]
        if watcher.finding is not None:
            sentences.append(f"The first non-finite value arose in {watcher.finding}.")
        elif isinstance(error, LossRoseError):
            sentences.append("No value became non-finite on the way; the loss rose too far.")
        return [*sentences, f"The largest value in the data: {largest}"]
    return ["Not repeated: these rows train here without a failure."]


def _describe_largest(record: Record, batch: Batch, rows: Array) -> str:
    """Say which cell of these rows is the largest or is NaN, and where it was in the run."""
    sizes = {
        name: np.abs(column[rows], dtype=np.float64).reshape(len(rows), -1)
        for name, column in batch.columns.items()
        if column.dtype != bool and column.size
    }
    name = list(sizes)[np.argmax([each.max() for each in sizes.values()])]
    position, column = np.unravel_index(sizes[name].argmax(), sizes[name].shape)
    row = rows[position]
    place = f"row {record['rows'][row]}"
    if record["ranks"].any():
        place += f" of rank {record['ranks'][row]}"
    if batch[name].ndim > 1:
        place += f", column {column}"
    return f"{name} has {np.ravel(batch[name][row])[column]:.6g} at {place}."


class Watcher:
    """Counts a learner's evaluations and Adam steps, and notes the first that is not finite."""

    def __init__(self) -> None:
        self._evaluations = 0
        self._adam_steps = 0
        self.finding: str | None = None  # It says where the value arose.

    def of(self, engine: Engine) -> Any:
        """For a `Context`: return what has the methods with which this engine trains."""
        self._engine = engine
        return self

    def sums(self, params: Array, batch: Batch, *arguments: Any, **options: Any) -> Sums:
        sums = self._engine.sums(params, batch, *arguments, **options)
        self._evaluations += 1
        if self.finding is None and (stage := self._stage_at_fault(params, batch, sums)):
            self.finding = f"{stage}, in evaluation {self._evaluations}"
        return sums

    def gradient(self, params: Array, batch: Batch, loss: Loss, threads: int) -> Array:
        return self.sums(params, batch, loss, threads, with_gradient=True).gradient.astype(
            params.dtype
        )

    def descend(
        self, state: AdamState, pieces: Iterable[Minibatches], loss: Loss, *arguments: Any
    ) -> AdamState:
        """Take Adam's steps one by one, and look at the result of each."""
        for batch, edges, schedule in pieces:
            for step in range(len(schedule)):
                params = state.params
                one_step = Minibatches(batch, edges[step : step + 2], schedule[step : step + 1])
                state = self._engine.descend(state, [one_step], loss, *arguments)
                self._adam_steps += 1
                # A moment comes before the parameters that it spoils.
                names = ("second moment", "first moment", "parameters")
                spoiled = non_finite_entries(dict(zip(names, state[::-1], strict=True)))
                if self.finding is None and spoiled:
                    rows = batch.select(slice(edges[step], edges[step + 1]))
                    sums = self._engine.sums(params, rows, loss, 1, with_gradient=True)
                    stage = self._stage_at_fault(params, rows, sums)
                    stage = stage or f"the update of the {spoiled[0]}"
                    self.finding = f"{stage}, at Adam step {self._adam_steps}"
        return state

    def _stage_at_fault(self, params: Array, batch: Batch, sums: Sums) -> str:
        """Name the first stage on the way to these sums that is not finite, if they are not."""
        if all(np.isfinite(part).all() for part in sums if part is not None):
            return ""
        inputs = np.asarray(batch["inputs"], params.dtype)
        stages = {"the normalised inputs": inputs}
        if "targets" in batch.columns:
            stages["the normalised targets"] = batch["targets"]
        stages["the parameters"] = params
        stages |= _layer_outputs(self._engine.network, params, inputs)
        stages |= {"the loss": np.array(sums.loss), "the KL": np.array(sums.kl)}
        return [*non_finite_entries(stages), "the gradient"][0]


def _layer_outputs(network: Network, params: Array, inputs: Array) -> dict[str, Array]:
    """Run the mean tower up to each dense layer. Layers are numbered as they have parameters."""
    outputs = {}
    for place, layer in enumerate(network.mean):
        if isinstance(layer, Dense):
            tower = (*network.mean[:place], replace(layer, activation="identity"))
            part = Network(network.inputs, layer.outputs, tower)
            engine = build_engine("auto", part, params.dtype.name)
            number = sum(bool(each.shapes) for each in tower)
            outputs[f"the output of layer {number}"], _ = engine.forward(
                params[: part.size], inputs
            )
    return outputs
