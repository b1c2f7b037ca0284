"""`fit` on a table: plain regression of some columns on the others."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..errors import NonFiniteWarning, warn
from ..fitting.saving import model_arrays
from ..optimizers.adam import AdamOptimizer
from ..parallel.group import Group, announcing_errors
from ..regressors.mlp import GaussianMLPRegressor
from ..storage.files import write_npz
from ..tables.numbers import DECIMAL_MARKS
from ..tables.reader import listed_numbers, parse_table
from ..tables.text import read_text
from ..training.hooks import Annealing, EarlyStopping, Validation
from ..training.loop import Hook
from ..training.run import RunOptions, open_run

DEFAULTS: dict[str, Any] = {
    "target": None,
    "ignore": [],
    "decimal": None,
    "epochs": 100,
    "learning_rate": 3e-3,
    "validation": None,
    "patience": None,
    "anneal": None,
}
SHOWN = ("LossAfter", "ValidationLoss", "LearningRate", "RolledBack", "FitTime")


class Data(NamedTuple):
    columns: dict[str, list[str]]
    xs: Array
    ys: Array
    held_out: int  # The first rows, after a shuffle.


def add_decimal_flag(parser: Any) -> None:
    """Add --decimal to a parser, or to one of its groups."""
    parser.add_argument(
        "--decimal",
        choices=DECIMAL_MARKS,
        help="the decimal mark, for a column in which 1.250 could mean 1.25 or 1250",
    )


def read(file: Path, max_bytes: int, settings: dict[str, Any]) -> Data:
    share = _checked_validation(settings)
    table = parse_table(file, read_text(file, max_bytes), decimal=settings["decimal"])
    targets, ignored = (
        [table.find(name) for name in settings[key]] for key in ("target", "ignore")
    )
    if len({*targets, *ignored}) < len(targets + ignored):
        raise ValueError(f"--target and --ignore name a column twice: {targets + ignored}")
    if not (inputs := [name for name in table.columns if name not in targets + ignored]):
        raise ValueError(f"{file} has no column left to predict from; it has {list(table.columns)}")
    xs, ys = table.matrix(inputs, "; --ignore leaves a column out"), table.matrix(targets)
    finite = np.isfinite(np.hstack([xs, ys]))
    whole, empty = (
        finite.all(axis=1),
        [n for n, f in zip(inputs + targets, finite.T, strict=True) if not f.any()],
    )
    held_out = max(round(share * whole.sum()), share > 0)
    if whole.sum() <= held_out:
        cause = f"; the column {empty[0]!r} is empty" if empty and len(whole) else ""
        raise ValueError(f"{file} has {whole.sum()} complete rows, which is too few{cause}")
    if not whole.all():
        warn(
            f"{file}: left out line {listed_numbers(table.lines[~whole])}, "
            "where a value is missing or not finite",
            NonFiniteWarning,
        )
    order = np.random.default_rng(settings["seed"]).permutation(np.flatnonzero(whole))
    return Data({"inputs": inputs, "targets": targets}, xs[order], ys[order], held_out)


def _checked_validation(settings: dict[str, Any]) -> float:
    checks.integer("--epochs", settings["epochs"])
    checks.number("--learning-rate", settings["learning_rate"])
    if settings["anneal"] is not None:
        checks.number("--anneal", settings["anneal"], 0, 1, closed="]")
    stops_early = checks.optional_integer("--patience", settings["patience"]) is not None
    share = 0.2 * stops_early if settings["validation"] is None else settings["validation"]
    return checks.number("--validation", share, 0, 1, closed="" if stops_early else "[")


def fit(group: Group, options: RunOptions, data: Data) -> list[Any]:
    settings, (columns, xs, ys, held_out) = options.settings, data
    checked, trained = (
        slice(group.rank, held_out, group.size),
        slice(held_out + group.rank, None, group.size),
    )
    adam = AdamOptimizer(
        settings["learning_rate"], 1, int(np.clip((len(xs) - held_out) // 32, 16, 256))
    )
    with open_run(options, group) as run, announcing_errors(group):
        model = GaussianMLPRegressor(
            xs.shape[1],
            ys.shape[1],
            None,
            (64, 64),
            "tanh",
            adam,
            use_trust_region=False,
            seed=settings["seed"],
            group=group,
            logger=run.logger,
        )
        objects: dict[str, Any] = {"model": model}
        hooks: list[Hook] = (
            [Validation(model, xs[checked], ys[checked], group=group)] if held_out else []
        )
        if settings["patience"]:
            hooks.append(
                objects.setdefault("early_stopping", EarlyStopping(model, settings["patience"]))
            )
        if settings["anneal"]:
            hooks.append(Annealing(model, settings["anneal"]))
        run.execute(
            lambda _: model.fit(xs[trained], ys[trained]), settings["epochs"], objects, hooks
        )
        if options.out is not None and group.rank == 0:
            write_npz(
                options.out / "model.npz", {**model_arrays(model), "columns": json.dumps(columns)}
            )
    return list(run.rows)
