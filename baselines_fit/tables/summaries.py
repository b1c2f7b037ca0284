"""Finds the rows that a spreadsheet adds to sum up the others, such as a last row "Total".

Their numbers must show it, since a label may be a name or a category, or be in any language.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..checks import Array

_TOTAL = re.compile(r"\b((sub)?totals?|sum)\b", re.IGNORECASE)
_STATISTIC = re.compile(
    r"\W*(average|avg|mean|median|min(imum)?|max(imum)?|count|st(d|d ?dev|dev))\W*", re.IGNORECASE
)
_ROUNDING = 0.005  # A sheet may be saved with its numbers rounded, as they are shown.
_LAST_ROWS = 8  # Summaries and notes lie among so many.
_FEWEST_ROWS = 3
_SUM = 0  # This is the sum's place among the statistics.


class _Match(NamedTuple):
    """How a row's numbers compare with the statistics of the data."""

    is_total: bool  # It has a sum that no datum could be, and mostly other statistics.
    is_statistic: bool  # All its numbers are one and the same statistic.
    is_beyond: bool  # It has a number far above or below all the data.


def summary_rows(columns: Sequence[Array]) -> list[int]:
    """Return the summaries below the data, a total above them, and any subtotals among them."""
    rows = len(columns[0]) if columns else 0
    if rows <= _FEWEST_ROWS:
        return []
    texts = [column for column in columns if column.dtype == object]
    numbers = list(map(_numbers, columns))
    is_data = np.ones(rows, bool)
    with np.errstate(all="ignore"):
        start = 0
        for row in _labelled(texts, _TOTAL):
            if _is_beyond(numbers, row, slice(max(start, row - _LAST_ROWS), row)):
                is_data[row] = not _match(numbers, row, np.arange(start, row)).is_total
                start = start if is_data[row] else row + 1
        for first in range(max(rows - _LAST_ROWS, _FEWEST_ROWS), rows):
            if found := _last_summaries(numbers, texts, is_data, first):
                is_data[found] = False
                break
        if _is_beyond(numbers, 0, slice(1, _LAST_ROWS)):
            is_data[0] = not _match(numbers, 0, np.flatnonzero(is_data)[1:]).is_total
    return np.flatnonzero(~is_data).tolist()


def _last_summaries(
    numbers: list[Array], texts: list[Array], is_data: Array, first: int
) -> list[int]:
    """Return the rows from ``first`` on if they all sum up the data above, or are notes."""
    labels = [column[first:] for column in texts]
    totals, named = (
        first + np.array(_labelled(labels, each), int) for each in (_TOTAL, _STATISTIC)
    )
    later = range(first, len(is_data))
    # This spares a long log the statistics.
    if not (len(totals) or len(named) or any(_is_beyond(numbers, r, slice(first)) for r in later)):
        return []
    data = np.flatnonzero(is_data[:first])
    has_proof = False
    for row in later:
        if not any(np.isfinite(column[row]) for column in numbers):
            if row == first:
                return []
            continue
        match = _match(numbers, row, data)
        is_new_label = all(
            cell not in column[data] for column in texts if isinstance(cell := column[row], str)
        )
        is_labelled = is_new_label and (row in named or row in totals)
        if (
            match.is_total
            or (is_labelled and match.is_statistic)
            or (row in totals and match.is_beyond)
        ):
            has_proof = True
        elif not match.is_statistic or not any(isinstance(column[row], str) for column in texts):
            return []
    return list(later) if has_proof else []


def _labelled(texts: list[Array], label: re.Pattern[str]) -> list[int]:
    find = label.search if label is _TOTAL else label.fullmatch
    cells = (pair for column in texts for pair in enumerate(column))
    return sorted({row for row, cell in cells if isinstance(cell, str) and find(cell)})


def _numbers(column: Array) -> Array:
    if column.dtype != object:
        return column
    return np.array([np.nan if isinstance(cell, str) else cell for cell in column], np.float64)


def _is_beyond(numbers: list[Array], row: int, data: slice | Array) -> bool:
    """A doubling series has sums of twice its greatest number, so a total must be more."""
    sizes = ((abs(each[row]), np.fmax.reduce(np.abs(each[data]), initial=0)) for each in numbers)
    return any(own > 2.05 * greatest > 0 for own, greatest in sizes)


def _match(numbers: list[Array], row: int, data: Array) -> _Match:
    matches = []
    sums = []
    for column in (each for each in numbers if np.isfinite(each[row])):
        cell, values = column[row], column[data][np.isfinite(column[data])]
        if len(values) < 2:
            continue
        spreads = values.std(), values.std(ddof=1)
        centres = values.mean(), np.median(values)
        statistics = np.array(
            [values.sum(), *centres, *spreads, values.min(), values.max(), len(values)]
        )
        tolerances = np.full(len(statistics), _ROUNDING * (abs(cell) + spreads[0]))
        tolerances[_SUM] = _ROUNDING * np.linalg.norm(values) + 0.5 * float(cell).is_integer()
        matches.append(np.abs(statistics - cell) <= tolerances)
        sums.append(matches[-1][_SUM] and _is_beyond([column], row, data))
    if not matches:
        return _Match(False, False, False)
    is_total = any(sums) and np.any(matches, axis=1).mean() > 0.5
    return _Match(is_total, np.all(matches, axis=0).any(), _is_beyond(numbers, row, data))
