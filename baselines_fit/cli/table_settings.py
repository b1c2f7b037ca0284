"""The defaults of `fit` on a table that depend on the other flags, and on the table's size."""

from collections.abc import Mapping
from typing import Any

from .. import checks
from ..errors import warn
from ..storage.run_settings import CALIBRATED_EPOCHS, CALIBRATED_PATIENCE, TABLE_EPOCHS, VALIDATION
from ..training.calibration import FEWEST_ROWS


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
