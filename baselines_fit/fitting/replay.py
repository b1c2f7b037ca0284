"""Repeats a recorded failure, and finds where its first non-finite value arose."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..checks import Array
from ..engines.base import Block, Descent, Engine, Head, Minibatches, Reduce, Sums
from ..networks.activations import activate
from ..networks.mlp import MLP
from ..networks.network import Network
from ..parallel.group import ALONE
from ..parallel.threads import one_blas_thread
from .fit import checked_step
from .learner import Context, DivergedError, Portion, non_finite_entries
from .model import Model, core_of
from .rows import checked_rows


def replay(file: Path, model: Model, record: Mapping[str, Array]) -> Iterator[str]:
    """Sentences about a record, whose model is as it was before the batch."""
    for key in ("failure", "xs", "ys", "weights", "rows", "ranks"):
        if key not in record:
            raise ValueError(f"{file} is not a failure record: it lacks the key {key!r}")
    try:
        summary = json.loads(str(record["failure"]))
        action, reason, (begin, end) = summary["action"], summary["reason"], summary["progress"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: its summary cannot be read ({error})") from None
    inputs, outputs = core_of(model).widths
    weights = None if (record["weights"] == 1).all() else record["weights"]
    rows = checked_rows(record["xs"], record["ys"], weights, (inputs,), outputs)
    yield f"{core_of(model).kind}, {len(rows)} rows, {action}. Recorded reason: {reason}"
    if len(bad := rows.screen()[0]):
        yield (
            f"Repeated: {len(bad)} of the rows are not finite. "
            "The first non-finite value came with "
            f"the data: {_cell(record, rows.first_non_finite(int(bad[0])))}"
        )
        return
    if record["ranks"].any():
        yield "The ranks' parts are joined here, so minibatches differ from those of the run."
    portion = Portion(rows, np.array([len(rows)]), (begin, end))
    with one_blas_thread(), np.errstate(all="ignore"):
        yield from list(_train_again(model, portion, record, summary.get("cause") == "constants"))


def _train_again(
    model: Model, portion: Portion, record: Mapping[str, Array], begin: bool
) -> Iterator[str]:
    core = core_of(model)
    learner, state, context = core.learner, core.state, Context(ALONE, core.rng, 1)
    cells = {"xs": portion.rows.xs, "ys": portion.rows.ys}
    name = max(cells, key=lambda name: float(np.abs(cells[name]).max(initial=0)))
    largest = _cell(
        record, (name, *np.unravel_index(np.abs(cells[name]).argmax(), cells[name].shape))
    )
    if begin and (entries := non_finite_entries(learner.begin(state, portion.rows, context))):
        yield f"Repeated. The first non-finite value arose in the constant {entries[0]}; {largest}"
        return
    networked: Any = getattr(learner, "mlp", learner)
    watcher = None
    if hasattr(networked, "engine"):
        watcher = vars(networked)["engine"] = _Watcher(networked.engine, networked.network)
    try:
        checked_step(learner.train(state, portion, context))
    except DivergedError as error:
        yield f"Repeated: the data was finite, and the step diverged: {error}."
        if watcher is not None and watcher.first:
            yield f"The first non-finite value arose in {watcher.first}."
        elif "the loss went" in str(error):
            yield "No value became non-finite on the way; the loss rose too far."
        yield f"The largest value in the data: {largest}"
    else:
        yield "Not repeated: these rows train here without a failure."


def _cell(record: Mapping[str, Array], place: tuple[Any, ...]) -> str:
    name, row, *column = place
    rank = f" of rank {record['ranks'][row]}" if record["ranks"].any() else ""
    where = f"row {record['rows'][row]}{rank}" + "".join(f", column {c}" for c in column)
    return f"{name} has {record[name][(row, *column)]:.6g} at {where}."


class _Watcher:
    """An engine that notes the first value that is not finite. It takes Adam's steps one by one."""

    def __init__(self, engine: Engine, network: Network) -> None:
        self._engine, self._network, self._evaluations, self._steps = engine, network, 0, 0
        self.predictor, self.fisher_product = engine.predictor, engine.fisher_product
        self.first = ""

    def sums(
        self, params: Array, block: Block, head: Head, penalty: float | None, threads: int
    ) -> Sums:
        sums = self._engine.sums(params, block, head, penalty, threads)
        self._evaluations += 1
        if not self.first and (what := self._locate(params, block, sums)):
            self.first = f"{what}, in evaluation {self._evaluations}"
        return sums

    def descent(self, start: Any, head: Head, max_norm: float, threads: int) -> Descent:
        self._descent, self._head = self._engine.descent(start, head, max_norm, threads), head
        return self

    def run(self, minibatches: Minibatches, reduce: Reduce | None) -> None:
        block, order, edges, schedule = minibatches
        for k in range(len(schedule)):
            before, self._steps = self._descent.result()[0], self._steps + 1
            self._descent.run(
                Minibatches(block, order, edges[k : k + 2], schedule[k : k + 1]), reduce
            )
            after = dict(
                zip(("parameters", "first moment", "second moment"), self.result(), strict=True)
            )
            if not self.first and (entries := non_finite_entries(after)):
                rows = block.rows(order[edges[k] : edges[k + 1]])
                what = self._locate(
                    before, rows, self._engine.sums(before, rows, self._head, 0.0, 1)
                )
                self.first = (
                    f"{what or f'the update of the {entries[-1]}'}, at Adam step {self._steps}"
                )

    def result(self) -> tuple[Array, Array, Array]:
        return self._descent.result()

    def _locate(self, params: Array, block: Block, sums: Sums) -> str:
        """The first stage, in the order of computation, with a value that is not finite."""
        if np.isfinite(np.concatenate([x for x in sums if x is not None], axis=None)).all():
            return ""
        stages = {
            "the normalised inputs": block.x,
            "the normalised targets": block.y,
            "the parameters": params,
        }
        tower, arrays, h = self._network.mean, self._network.split(params), block.x
        if isinstance(tower, MLP) and isinstance(tower.nonlinearity, str):
            for layer in range(len(tower.sizes) - 1):
                h = stages[f"the output of layer {layer + 1}"] = (
                    h @ arrays[2 * layer] + arrays[2 * layer + 1]
                )
                h = (
                    np.maximum(h, 0)
                    if tower.nonlinearity == "relu"
                    else activate(tower.nonlinearity, h, np)
                )
        stages |= {"the loss": np.array(sums.loss), "the KL": np.array(sums.kl)}
        return next(iter(non_finite_entries(stages)), "the gradient")
