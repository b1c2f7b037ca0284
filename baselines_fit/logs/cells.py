"""Values as cells of a CSV file, in which text stays text."""

from typing import Any

import numpy as np

from .. import checks
from ..tables.numbers import looks_numeric

# A spreadsheet runs a cell that starts with one of these. A leading apostrophe marks text.
_ACTIVE = ("=", "+", "-", "@", "'", "#", "\ufeff")

Cell = int | float | str | None


def plain(key: str, value: Any) -> Cell:
    """A logged value as a Python number or text, fixed at this moment."""
    if isinstance(value, str | None):
        return value
    if isinstance(value, list | tuple) or hasattr(value, "shape"):
        array = checks.numeric(f"the value of {key!r}", value)
        if array.size != 1:
            raise ValueError(
                f"the value of {key!r} must be one number or text, got shape {array.shape}; "
                "record_tabular_misc_stat summarises an array"
            )
        # Through text, so that float32's 0.1 does not become 0.10000000149.
        return float(str(array.flat[0])) if array.dtype.kind == "f" else int(array.item())
    if isinstance(value, int | np.bool_):
        return int(value)
    return value if isinstance(value, float) else str(value)


def escape(value: Cell) -> str:
    if not isinstance(value, str):
        return "" if value is None else repr(value)
    ambiguous = not value or value != value.strip() or not any(c.isalpha() for c in value)
    return "'" + value if ambiguous or value.startswith(_ACTIVE) or looks_numeric(value) else value


def unescape(cell: str) -> str:
    return cell.removeprefix("'")
