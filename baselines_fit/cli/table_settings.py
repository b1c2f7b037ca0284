"""The flags of `fit` on a table, and the defaults that depend on the other flags."""

import argparse
from collections.abc import Mapping
from typing import Any

from .. import checks
from ..errors import warn
from ..tables.numbers import DECIMAL_MARKS
from ..training.calibration import FEWEST_ROWS

# For epochs, patience, validation and calibrate, `completed` chooses the value.
DEFAULTS: dict[str, Any] = {
    "target": None,
    "ignore": [],
    "decimal": None,
    "epochs": None,
    "learning_rate": 3e-3,
    "validation": None,
    "patience": None,
    "anneal": None,
    "calibrate": None,
}
_VALIDATION = 0.2
_PATIENCE = 50
_EPOCHS = 100
_MOST_EPOCHS = 500  # This is the limit of a calibrated run, which stops by itself.


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of `DEFAULTS`."""
    flags = parser.add_argument_group(
        "for a table",
        "--epochs, --patience and --validation also serve rollouts that are a single batch, where "
        "a fifth of the episodes are held out by default",
    )
    add = flags.add_argument
    add("--target", action="append", metavar="COLUMN", help="a column to predict; may be repeated")
    add("--ignore", action="append", metavar="COLUMN", help="a column to skip; may be repeated")
    add_decimal_flag(flags)
    add(
        "--calibrate",
        action=argparse.BooleanOptionalAction,
        help="stop, keep the best model and set its std, all by held-out rows; "
        "default: on, unless --validation or --patience is given",
    )
    add(
        "--epochs",
        type=int,
        metavar="N",
        help=f"default: up to {_MOST_EPOCHS} when calibrating, or else {_EPOCHS}",
    )
    add("--learning-rate", type=float, metavar="X", help=f"default: {DEFAULTS['learning_rate']}")
    add(
        "--validation",
        type=float,
        metavar="SHARE",
        help=f"rows to hold out; default: {_VALIDATION} when calibrating or with --patience, "
        "or else 0",
    )
    add(
        "--patience",
        type=int,
        metavar="N",
        help="stop after N epochs with no better validation loss; "
        f"default: {_PATIENCE} when calibrating without --epochs",
    )
    add(
        "--anneal",
        type=float,
        metavar="FACTOR",
        help="multiplies the learning rate after each epoch",
    )


def add_decimal_flag(parser: Any) -> None:
    """Add --decimal to a parser, or to one of its groups."""
    parser.add_argument(
        "--decimal",
        choices=DECIMAL_MARKS,
        help="the decimal mark, for a column in which 1.250 could mean 1.25 or 1250",
    )


def check(settings: Mapping[str, Any]) -> None:
    """Raise if a flag is out of range."""
    checks.optional_integer("--epochs", settings["epochs"])
    checks.number("--learning-rate", settings["learning_rate"])
    checks.optional_integer("--patience", settings["patience"])
    if settings["decimal"] is not None:
        checks.choice("--decimal", settings["decimal"], tuple(DECIMAL_MARKS))
    if settings["anneal"] is not None:
        checks.number("--anneal", settings["anneal"], 0, 1, closed="]")
    if settings["validation"] is not None:
        needs_rows = settings["patience"] or settings["calibrate"]
        checks.number(
            "--validation", settings["validation"], 0, 1, closed="" if needs_rows else "["
        )


def held_out_rows(settings: Mapping[str, Any], rows: int) -> int:
    """Return how many of the rows are held out."""
    share = settings["validation"]
    if share is None:
        share = _VALIDATION if settings["patience"] or settings["calibrate"] else 0
    return max(round(share * rows), 1) if share else 0


def completed(settings: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Return the settings to record for a table of so many rows. A resume finds them complete."""
    settings = dict(settings)
    if settings["calibrate"] is None:
        settings["calibrate"] = _calibrates_by_default(settings, rows)
    if not settings["calibrate"]:
        return {**settings, "epochs": settings["epochs"] or _EPOCHS}
    held_out = held_out_rows(settings, rows)
    if held_out < FEWEST_ROWS:
        raise ValueError(
            f"--calibrate needs {FEWEST_ROWS} held-out rows, but --validation gives {held_out}"
        )
    settings["validation"] = settings["validation"] or _VALIDATION
    if settings["epochs"] is None:
        settings["epochs"] = _MOST_EPOCHS
        settings["patience"] = settings["patience"] or _PATIENCE
    return settings


def _calibrates_by_default(settings: Mapping[str, Any], rows: int) -> bool:
    if settings["validation"] is not None or settings["patience"] is not None:
        return False
    if round(_VALIDATION * rows) < FEWEST_ROWS:
        warn("the table has too few rows to hold any out, so the predicted std may be too small")
        return False
    return True
