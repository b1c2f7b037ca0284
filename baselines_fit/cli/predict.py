"""Write a model's predictions as CSV: a regressor's for a table, a baseline's for rollouts."""

import argparse
import json
import math
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..baselines.baseline import Baseline
from ..checks import Array, printable
from ..critics.critic import Critic
from ..data.path import steps_of
from ..data.rollouts import read_rollouts
from ..errors import NonFiniteWarning, warn
from ..fitting.model import core_of
from ..fitting.saving import model_from
from ..logs.cells import escape
from ..logs.csv_output import csv_lines
from ..regressors.regressor import GaussianRegressor
from ..storage.atomic import atomic_write
from ..storage.files import read_npz
from ..tables.reader import Table, listed_numbers, parse_table
from ..tables.text import read_text
from . import flags, outputs
from .fit_settings import FIT_ROLLOUTS, FIT_TABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a model.npz, or the run's directory")
    add("file", type=Path, metavar="FILE", help="a table, or rollouts")
    add("-o", "--out", type=Path, metavar="FILE", help="default: standard output")
    flags.add_setting(parser, FIT_TABLE["decimal"])
    flags.add_setting(parser, FIT_ROLLOUTS["time_limit"])
    flags.add_limit(parser)


def run(options: argparse.Namespace) -> None:
    source = options.model / "model.npz" if options.model.is_dir() else options.model
    out = options.out
    inputs_on_disk = filter(Path.exists, (source, options.file))
    if out is not None and out.exists() and any(map(out.samefile, inputs_on_disk)):
        raise ValueError(f"-o {out} would overwrite an input; choose another file")
    arrays = read_npz(source, options.max_bytes)
    model = model_from(source, arrays, {})
    if isinstance(model, Baseline):
        reading = {"max_bytes": options.max_bytes, "time_limit": options.time_limit}
        columns = _values(model, read_rollouts(options.file, **reading))
    elif isinstance(model, GaussianRegressor):
        if options.time_limit is not None:
            raise ValueError("--time-limit is for rollouts, not a table")
        text = read_text(options.file, options.max_bytes)
        # Empty rows stay, so that the predictions can be pasted beside the table.
        table = parse_table(options.file, text, decimal=options.decimal, keep_empty=True)
        inputs, targets = _names(source, model, arrays, table)
        columns = _distributions(model, table, inputs, targets)
    else:
        kind = type(model).__name__
        raise ValueError(f"{source} holds a {kind}; predict needs state values or a regressor")
    predictions = _as_csv(columns)
    if out is None:
        sys.stdout.write(predictions.decode())
    else:
        outputs.require_replaceable(out, outputs.predictions_like(predictions))
        with atomic_write(out) as stream:
            stream.write(predictions)


def _as_csv(columns: Mapping[str, Array]) -> bytes:
    lines = [[escape(printable(name)) for name in columns]]
    for row in zip(*(column.tolist() for column in columns.values()), strict=True):
        lines.append(["" if math.isnan(value) else repr(value) for value in row])
    return csv_lines(lines)


def _values(baseline: Baseline, iterations: list[list[Any]]) -> dict[str, Array]:
    """Return columns with a row for each step: where it is, and the baseline's value of it."""
    heads = baseline.heads if isinstance(baseline, Critic) else 1
    value_names = ["value"] if heads == 1 else [f"value{head}" for head in range(heads)]
    parts: dict[str, list[Array]] = {
        name: [] for name in ("iteration", "episode", "step", *value_names)
    }
    for iteration, paths in enumerate(iterations):
        for episode, path in enumerate(paths):
            values = baseline.predict(path).reshape(-1, heads)
            rows = len(values)
            parts["iteration"].append(np.full(rows, iteration))
            parts["episode"].append(np.full(rows, episode))
            parts["step"].append(steps_of(path, "path", rows))
            for name, head_values in zip(value_names, values.T, strict=True):
                parts[name].append(head_values)
    return {name: np.concatenate(arrays or [np.zeros(0)]) for name, arrays in parts.items()}


def _names(
    source: Path, model: GaussianRegressor, arrays: Mapping[str, Array], table: Table
) -> tuple[list[str], list[str]]:
    """Return the names of the model's inputs and of its targets."""
    network = core_of(model).learner.network
    inputs, outputs = network.inputs, network.outputs
    if "columns" in arrays:
        try:
            columns = json.loads(str(arrays["columns"]))
            return list(map(str, columns["inputs"])), list(map(str, columns["targets"]))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{source} is damaged: its columns' names cannot be read") from None
    if len(table.columns) != inputs:
        raise ValueError(
            f"{source} was saved from Python and has no names of columns, so {table.file} must "
            f"hold exactly its {inputs} inputs in order; it has {len(table.columns)} columns"
        )
    return list(table.columns), [f"output{number}" for number in range(outputs)]


def _distributions(
    model: GaussianRegressor, table: Table, inputs: list[str], targets: list[str]
) -> dict[str, Array]:
    """Return each target's mean and std, and the log-likelihood if the table has the targets."""
    xs = table.matrix(inputs)
    incomplete = table.lines[~np.isfinite(xs).all(axis=1)]
    if len(incomplete) == len(xs):
        raise ValueError(f"{table.file} has no row with all of the inputs {inputs[:50]}")
    if len(incomplete):
        warn(
            f"{table.file}: no prediction for line {listed_numbers(incomplete)}, "
            "where an input is missing or not finite"
        )
    with warnings.catch_warnings(action="ignore", category=NonFiniteWarning):
        distribution = model.predict_distribution(xs)
    columns: dict[str, Array] = {}
    for name, mean, log_std in zip(
        targets, distribution.mean.T, distribution.log_std.T, strict=True
    ):
        columns[f"{name}_mean"] = mean
        columns[f"{name}_std"] = np.exp(log_std)
    not_targets = {None, *map(table.find, inputs)}
    absent = [name for name in targets if table.match(name) in not_targets]
    if not absent:
        columns["log_likelihood"] = distribution.log_likelihood(table.matrix(targets))
    elif len(absent) < len(targets):
        warn(f"{table.file} lacks the targets {absent}, so there is no log-likelihood")
    return columns
