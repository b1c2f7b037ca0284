"""`fit` on a table: plain regression of some columns on the others."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..checks import Array
from ..errors import NonFiniteWarning, warn
from ..fitting.saving import model_arrays
from ..optimizers.adam import AdamOptimizer
from ..parallel.group import Group
from ..regressors.mlp import GaussianMLPRegressor
from ..runs.held_out import Calibration
from ..runs.hooks import Annealing, EarlyStopping, Validation
from ..runs.loop import Hook
from ..runs.run import RunOptions, open_run
from ..storage.files import write_npz
from ..tables.reader import Table, listed_numbers, parse_table
from ..tables.text import read_text
from . import fit_settings

SHOWN = ("LossAfter", "ValidationLoss", "LearningRate", "RolledBack", "FitTime")


class Data(NamedTuple):
    """A table's complete rows, shuffled, and the names of the columns that they come from."""

    inputs: list[str]
    targets: list[str]
    xs: Array
    ys: Array


def read(file: Path, max_bytes: int, settings: dict[str, Any]) -> Data:
    """Return the rows to fit."""
    table = parse_table(file, read_text(file, max_bytes), decimal=settings["decimal"])
    inputs, targets = _inputs_and_targets(table, settings)
    xs = table.matrix(inputs, "; --ignore leaves a column out")
    ys = table.matrix(targets)
    finite = np.isfinite(np.hstack([xs, ys]))
    complete = finite.all(axis=1)
    rows = int(complete.sum())
    if rows <= fit_settings.held_out_rows(settings, rows):
        message = f"{file} has {rows} complete rows, which is too few"
        empty = np.flatnonzero(~finite.any(axis=0))
        if len(xs) and len(empty):
            message += f"; the column {(inputs + targets)[empty[0]]!r} is empty"
        raise ValueError(message)
    if not complete.all():
        warn(
            f"{file}: left out line {listed_numbers(table.lines[~complete])}, "
            "where a value is missing or not finite",
            NonFiniteWarning,
        )
    order = np.random.default_rng(settings["seed"]).permutation(np.flatnonzero(complete))
    return Data(inputs, targets, xs[order], ys[order])


def _inputs_and_targets(table: Table, settings: dict[str, Any]) -> tuple[list[str], list[str]]:
    targets = [table.find(name) for name in settings["target"]]
    ignored = [table.find(name) for name in settings["ignore"]]
    named = {*targets, *ignored}
    if len(named) < len(targets + ignored):
        raise ValueError(f"--target and --ignore name a column twice: {targets + ignored}")
    inputs = [name for name in table.columns if name not in named]
    if not inputs:
        raise ValueError(
            f"{table.file} has no column left to predict from; it has {list(table.columns)}"
        )
    return inputs, targets


def fit(group: Group, options: RunOptions, data: Data) -> tuple[list[Any], str]:
    """Train on this rank's share of the rows, write the run, and return the log's new rows.

    It has no last words for the terminal, since the log holds the held-out score.
    """
    settings = options.settings
    held_out = fit_settings.held_out_rows(settings, len(data.xs))
    checked = slice(group.rank, held_out, group.size)
    trained = slice(held_out + group.rank, None, group.size)
    batch_size = int(np.clip((len(data.xs) - held_out) // 32, 16, 256))

    with open_run(options, group) as run:

        def new_model() -> GaussianMLPRegressor:
            return GaussianMLPRegressor(
                len(data.inputs),
                len(data.targets),
                hidden_sizes=(64, 64),
                hidden_nonlinearity="tanh",
                optimizer=AdamOptimizer(settings["learning_rate"], 1, batch_size),
                use_trust_region=False,
                seed=settings["seed"],
                group=group,
                logger=run.logger,
            )

        model = new_model()
        result = model  # This is the model that is validated and saved.
        checkpointed: dict[str, Any] = {"model": model}
        hooks: list[Hook] = []
        if settings["calibrate"]:
            result = new_model()
            checkpointed["calibrated"] = result
            hooks.append(Calibration(model, result, data.xs[checked], data.ys[checked], group))
        if held_out:
            hooks.append(Validation(result, data.xs[checked], data.ys[checked], group=group))
        if settings["patience"] or settings["calibrate"]:
            # With no patience it never stops the run, but it still keeps the best model.
            stopping = EarlyStopping(result, settings["patience"] or sys.maxsize)
            checkpointed["early_stopping"] = stopping
            hooks.append(stopping)
        if settings["anneal"]:
            hooks.append(Annealing(model, settings["anneal"]))

        def train_epoch(epoch: int) -> Any:
            return model.fit(data.xs[trained], data.ys[trained])

        run.execute(train_epoch, settings["epochs"], checkpointed, hooks)
        if options.out is not None and group.rank == 0:
            columns = json.dumps({"inputs": data.inputs, "targets": data.targets})
            write_npz(options.out / "model.npz", {**model_arrays(result), "columns": columns})
    return list(run.rows), ""
