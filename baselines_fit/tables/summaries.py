"""Finds the rows that a spreadsheet adds to sum up the others, such as a last row "Total"."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..checks import Array

_TOTAL = re.compile(r"(grand |sub-?)?totals?|sum", re.IGNORECASE)
# These may be names or categories too, so their numbers must bear them out.
_OTHER = re.compile(
    r".+ (total|average)|average|avg|mean|median|min(imum)?|max(imum)?|count|st(d|d ?dev|dev)|sd",
    re.IGNORECASE,
)
_ROUNDING = 0.005  # A sheet may be saved with its numbers rounded, as they are shown.
_FEWEST_ROWS = 3
_MOST_SUMMARIES = 1000


def summary_rows(columns: Sequence[Array]) -> list[int]:
    """Return the rows that have a summary's label, and a last one that holds the others' sums."""
    rows = len(columns[0]) if columns else 0
    certain, labelled = _labelled(columns)
    is_data = np.ones(rows, bool)
    is_data[[*certain, *labelled]] = False
    if is_data.sum() <= _FEWEST_ROWS:
        return sorted(certain)
    numbers = list(map(_numbers, columns))
    last = int(np.flatnonzero(is_data)[-1])
    with np.errstate(all="ignore"):
        if _holds_sums(last, numbers, is_data):
            is_data[last] = False
            certain.add(last)
        return sorted(certain | _borne_out(numbers, is_data, sorted(labelled)))


def _labelled(columns: Sequence[Array]) -> tuple[set[int], set[int]]:
    """Return the rows with a total's label, and those with a label that may be a summary's."""
    certain: set[int] = set()
    possible: set[int] = set()
    for column in (each for each in columns if each.dtype == object):
        texts = {row: cell for row, cell in enumerate(column) if isinstance(cell, str)}
        counts = Counter(texts.values())
        for row, text in texts.items():
            label = text.strip(" :")
            # A label that recurs among other words is a category.
            if _TOTAL.fullmatch(label) and counts[text] == 1 and row > len(column) // 2:
                certain.add(row)
            elif _TOTAL.fullmatch(label) or _OTHER.fullmatch(label):
                possible.add(row)
    return certain, possible - certain


def _numbers(column: Array) -> Array:
    if column.dtype != object:
        return column
    return np.array([np.nan if isinstance(cell, str) else cell for cell in column], np.float64)


def _is_sum(cells: Array, values: Array) -> Array:
    return np.abs(cells - values.sum()) <= _ROUNDING * np.linalg.norm(values)


def _holds_sums(row: int, numbers: list[Array], is_data: Array) -> bool:
    """Say whether a row has the sums of the data above it, whatever its label."""
    telling = 0
    for column in (each for each in numbers if np.isfinite(each[row])):
        above = column[:row][is_data[:row] & np.isfinite(column[:row])]
        if not _is_sum(column[row], above):
            return False
        telling += int(np.count_nonzero(above) >= _FEWEST_ROWS)
    return telling >= 2


def _borne_out(numbers: list[Array], is_data: Array, rows: list[int]) -> set[int]:
    """Return the rows in which all numbers are one statistic of the data, or of their block."""
    # More than these are no summaries, but a category.
    if not 0 < len(rows) <= _MOST_SUMMARIES:
        return set()
    matrix = np.column_stack(numbers).astype(np.float64)
    data = np.ma.masked_invalid(matrix[is_data])
    measures: Any = [
        np.ma.mean,
        np.ma.median,
        np.ma.min,
        np.ma.max,
        np.ma.std,
        np.ma.sum,
        np.ma.count,
    ]
    of_all = [measure(data, axis=0) for measure in measures] + [data.std(axis=0, ddof=1)]
    found = set()
    for before, row in zip([-1, *rows], rows, strict=False):
        block = np.ma.masked_invalid(matrix[before + 1 : row])
        of_block = [block.sum(axis=0), block.mean(axis=0)] if len(block) > 1 else []
        filled = np.isfinite(matrix[row])
        for figures in (*of_all, *of_block):
            distances = np.abs(np.ma.filled(figures, np.nan) - matrix[row])
            is_near = distances <= _ROUNDING * (np.abs(matrix[row]) + of_all[-1].filled(0))
            if filled.any() and is_near[filled].all():
                found.add(row)
    return found
