"""From rows of text to columns of values. No column affects how another is read."""

import io
import warnings
from itertools import islice
from typing import Any

import numpy as np

from ..checks import Array
from . import numbers


def parse_columns(
    rows: list[str], delimiter: str, decimal: str | None, *, is_log: bool, exact: bool
) -> list[Array]:
    """Return an array for each column: of numbers or, if it has any text, of objects."""
    import pandas as pd

    # From 3.1 on, pandas reads floats exactly by default.
    version = tuple(int(part) for part in pd.__version__.split(".")[:2])
    precision = {"float_precision": "round_trip"} if exact and version < (3, 1) else {}
    columns = _read_csv(rows, delimiter, na_values=list(numbers.MISSING), **precision)
    # Programs write these files, and write a point for the decimal mark.
    trusts_points = delimiter == "," or (is_log and delimiter != ";")
    checks_points = decimal == "," or not trusts_points
    doubtful = [
        place
        for place, column in enumerate(columns)
        if column.dtype == object or (checks_points and _may_be_thousands(column))
    ]
    if doubtful:
        texts = _read_csv(rows, delimiter, dtype=object, na_filter=False, usecols=doubtful)
        for place, cells in zip(doubtful, texts, strict=True):
            columns[place] = _parsed(cells, delimiter, decimal, trusts_points)
    return [column.astype(np.int64) if column.dtype == bool else column for column in columns]


def _may_be_thousands(column: Array) -> bool:
    """Say whether no number has over three decimals, so that 1.250 might have meant 1250."""
    if column.dtype.kind != "f":
        return False
    with np.errstate(all="ignore"):
        return np.allclose(column, column.round(3), rtol=1e-12, atol=0, equal_nan=True)


def _parsed(cells: Array, delimiter: str, decimal: str | None, trusts_points: bool) -> Array:
    distinct = set(cells)
    whole = [cell for cell in distinct if numbers.WHOLE_NUMBER.fullmatch(cell)]
    # Semicolons come with decimal commas, and 1.250 beside 900 may well be a whole number too.
    usual = "." if trusts_points or (delimiter != ";" and not whole) else None
    values = numbers.parse_cells(distinct, decimal, usual)
    dtype: Any = np.float64
    if any(isinstance(value, str) for value in values.values()):
        dtype = object
    elif len(whole) == len(distinct):
        dtype = np.int64
    return np.array([values[cell] for cell in cells], dtype)


def _read_csv(rows: list[str], delimiter: str, **options: Any) -> list[Array]:
    import pandas as pd

    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = pd.read_csv(
            _RowStream(rows),
            sep=delimiter,
            header=None,
            keep_default_na=False,
            skip_blank_lines=False,
            lineterminator="\n",
            **options,
        )
    return [column.to_numpy() for _, column in frame.items()]


class _RowStream(io.TextIOBase):
    """Rows as a stream. Joining them all would take as long as parsing them."""

    def __init__(self, rows: list[str]) -> None:
        self._rows = iter(rows)

    def read(self, size: int | None = -1) -> str:
        block = list(islice(self._rows, 256))
        return "\n".join([*block, ""])
