"""Write a model's predictions as CSV: a regressor's for a table, a baseline's for rollouts."""

import argparse
import json
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..baselines.baseline import Baseline
from ..baselines.critic.critic import Critic
from ..checks import Array, printable
from ..errors import NonFiniteWarning, warn
from ..fitting.model import core_of
from ..fitting.saving import model_from
from ..logs.cells import escape
from ..logs.csv_output import csv_lines
from ..paths.path import steps_of
from ..paths.rollouts import read_rollouts
from ..regressors.regressor import GaussianRegressor
from ..storage.files import atomic_write, read_npz
from ..tables.reader import Table, listed_numbers, match_name, parse_table
from ..tables.text import read_text
from . import runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a model.npz, or the run's directory")
    add("file", type=Path, metavar="FILE", help="a table, or an .npz of rollouts")
    add("-o", "--out", type=Path, metavar="FILE", help="default: standard output")
    runs.add_limit(parser)


def run(options: argparse.Namespace) -> None:
    source = options.model / "model.npz" if options.model.is_dir() else options.model
    if (
        options.out
        and options.out.exists()
        and any(map(options.out.samefile, (source, options.file)))
    ):
        raise ValueError(f"-o {options.out} would overwrite an input; choose another file")
    arrays = read_npz(source, options.max_bytes)
    model = model_from(source, arrays, {})
    if isinstance(model, Baseline):
        columns = _values(model, read_rollouts(options.file, max_bytes=options.max_bytes))
    elif isinstance(model, GaussianRegressor):
        table = parse_table(options.file, read_text(options.file, options.max_bytes))
        columns = _distributions(model, table, *_names(source, model, arrays, table))
    else:
        raise ValueError(f"{source} holds a policy; predict needs a baseline or a regressor")
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    header = [escape(printable(name)) for name in columns]
    text = csv_lines([header, *(["" if v != v else repr(v) for v in row] for row in rows)])
    if options.out is None:
        sys.stdout.write(text.decode())
    else:
        with atomic_write(options.out) as stream:
            stream.write(text)


def _values(baseline: Baseline, iterations: list[list[Any]]) -> dict[str, Array]:
    heads = baseline.heads if isinstance(baseline, Critic) else 1
    value_names = ["value"] if heads == 1 else [f"value{head}" for head in range(heads)]
    names = ["iteration", "episode", "step", *value_names]
    parts = []
    for iteration, paths in enumerate(iterations):
        for episode, path in enumerate(paths):
            values = baseline.predict(path).reshape(-1, heads)
            rows = len(values)
            steps = steps_of(path, "path", rows)
            parts.append((np.full(rows, iteration), np.full(rows, episode), steps, *values.T))
    if not parts:
        return dict.fromkeys(names, np.zeros(0))
    return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def _names(
    source: Path, model: GaussianRegressor, arrays: Mapping[str, Array], table: Table
) -> tuple[list[str], list[str]]:
    inputs, outputs = core_of(model).widths
    if "columns" in arrays:
        try:
            columns = json.loads(str(arrays["columns"]))
            return list(map(str, columns["inputs"])), list(map(str, columns["targets"]))
        except (ValueError, KeyError, TypeError):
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
    xs = table.matrix(inputs)
    if len(incomplete := table.lines[~np.isfinite(xs).all(axis=1)]):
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
        columns |= {f"{name}_mean": mean, f"{name}_std": np.exp(log_std)}
    others = [name for name in table.columns if name not in map(table.find, inputs)]
    absent = [name for name in targets if match_name(name, others) is None]
    if not absent:
        columns["log_likelihood"] = distribution.log_likelihood(table.matrix(targets))
    elif len(absent) < len(targets):
        warn(f"{table.file} lacks the targets {absent}, so there is no log-likelihood")
    return columns
