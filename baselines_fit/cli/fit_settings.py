"""The settings of `fit`, and the defaults on a table that depend on its size or on other flags."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .. import checks
from ..algorithms.settings import RunSettings
from ..errors import warn
from ..runs.held_out import FEWEST_ROWS
from ..runs.settings import Setting, by_name, declared

_OF_TRAIN = declared(RunSettings)
MAY_CHANGE = ("epochs", "file")  # These may on a resume. The checksum stands for the file.

# These defaults apply only with certain other flags and data, so `fit` chooses among them.
VALIDATION = 0.2
TABLE_EPOCHS = 100
CALIBRATED_EPOCHS = 500  # This is only a limit, since a calibrated run stops by itself.
CALIBRATED_PATIENCE = 50

# These serve a table, and rollouts that are a single batch.
STOPPING = by_name(
    Setting(
        "epochs",
        int,
        "the passes over the data; "
        f"default for a table: up to {CALIBRATED_EPOCHS} when calibrating, or else {TABLE_EPOCHS}",
    ),
    Setting(
        "patience",
        int,
        "stop after N epochs with no better validation loss; "
        f"default for a table: {CALIBRATED_PATIENCE} when calibrating without --epochs",
    ),
    Setting(
        "validation",
        float,
        f"the share to hold out; default: {VALIDATION}, "
        "but 0 for a table without calibration or --patience",
        check=partial(checks.number, high=1, closed="["),
        metavar="SHARE",
    ),
)
FIT_ROLLOUTS = by_name(
    replace(_OF_TRAIN["baseline"], default="value"),
    replace(_OF_TRAIN["discount"], help="the returns' gamma"),
    Setting(
        "time_limit",
        int,
        "the most steps in an episode, for D4RL's arrays without timeouts",
    ),
)
FIT_TABLE = by_name(
    Setting("target", Sequence[str], "a column to predict", metavar="COLUMN"),
    Setting(
        "decimal", str, "the decimal mark, for a column in which 1.250 could mean 1.25 or 1250"
    ),
    Setting("learning_rate", float, "Adam's rate", default=3e-3),
    Setting(
        "anneal",
        float,
        "multiplies the learning rate after each epoch",
        check=partial(checks.number, high=1, closed="]"),
        metavar="FACTOR",
    ),
    Setting(
        "calibrate",
        bool,
        "stop, keep the best model and set its std, all by held-out rows; default: on",
    ),
)
FIT_EITHER = by_name(
    Setting(
        "ignore",
        Sequence[str],
        "a column to skip, or a part of a Minari data set's observations",
        default=(),
        metavar="NAME",
    ),
    replace(_OF_TRAIN["seed"], default=0),
    _OF_TRAIN["workers"],
)


def held_out_rows(settings: Mapping[str, Any], rows: int) -> int:
    """Return how many of the rows are held out."""
    share = settings["validation"]
    if settings["patience"] or settings["calibrate"]:
        share = VALIDATION if share is None else checks.number("--validation", share, 0, 1)
    return max(round(share * rows), 1) if share else 0


def completed(settings: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Return the settings to record for a table of so many rows. A resume finds them complete."""
    settings = dict(settings)
    if settings["calibrate"] is None:
        settings["calibrate"] = _calibrates_by_default(settings, rows)
    if not settings["calibrate"]:
        return {**settings, "epochs": settings["epochs"] or TABLE_EPOCHS}
    held_out = held_out_rows(settings, rows)
    if held_out < FEWEST_ROWS:
        raise ValueError(
            f"--calibrate needs {FEWEST_ROWS} held-out rows, but --validation gives {held_out}"
        )
    settings["validation"] = settings["validation"] or VALIDATION
    if settings["epochs"] is None:
        settings["epochs"] = CALIBRATED_EPOCHS
        settings["patience"] = settings["patience"] or CALIBRATED_PATIENCE
    return settings


def _calibrates_by_default(settings: Mapping[str, Any], rows: int) -> bool:
    share = VALIDATION if settings["validation"] is None else settings["validation"]
    if round(share * rows) < FEWEST_ROWS:
        warn("too few rows are held out to calibrate, so the predicted std may be too small")
        return False
    return True
