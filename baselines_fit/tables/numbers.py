"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Collection

MISSING = ("", "?", "nan", "NaN", "NAN", "-nan", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")
DECIMAL_MARKS = {"point": ".", "comma": ","}
WHOLE_NUMBER = re.compile(r"\s*[+-]?\d{1,15}\s*")

_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "infinity": math.inf, "∞": math.inf}


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    plain = rf"([0-9]+[{decimal}]?|[0-9]*[{decimal}][0-9]+)([eE][+-]?[0-9]+)?"
    grouped = rf"[1-9][0-9]{{0,2}}([{thousands} \xa0\u202f'’][0-9]{{3}})+([{decimal}][0-9]*)?"
    return re.compile(rf"[+-]?({plain}|{grouped})")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_SEPARATORS = {
    ".": str.maketrans("", "", ", \xa0\u202f'’"),
    ",": str.maketrans(",", ".", ". \xa0\u202f'’"),
}


def readings(cell: str) -> dict[str, float]:
    """Return a cell's value under each decimal mark that makes it a number."""
    text = cell.strip().replace("−", "-")
    if text in MISSING:
        return dict.fromkeys(_NUMBERS, math.nan)
    word = _WORDS.get(text.lower().lstrip("+-"))
    if word is not None:
        return dict.fromkeys(_NUMBERS, -word if text.startswith("-") else word)
    return {
        mark: float(text.translate(_SEPARATORS[mark]))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(text)
    }


def looks_numeric(cell: str) -> bool:
    """Say whether a cell is a number or a missing value."""
    return bool(readings(cell))


def parse_cells(
    cells: Collection[str], decimal: str | None, usual: str | None
) -> dict[str, float | str]:
    """Return the value of each of one column's cells. Text and ambiguous numbers stay text.

    A cell such as 1.234 is a number under either decimal mark. It is read with the mark that the
    column's other cells show. Failing that it is read with ``decimal``, which the user gave, or
    with ``usual``, if the column has no mark that contradicts it.
    """
    found = {cell: readings(cell) for cell in cells}
    shown = {mark for values in found.values() if len(values) == 1 for mark in values}
    mark = decimal
    if len(shown) == 1:
        (mark,) = shown
    elif mark is None and not any("," in cell for cell, values in found.items() if values):
        mark = usual
    parsed: dict[str, float | str] = {}
    for cell, values in found.items():
        if len(values) == 2 and ("." in cell or "," in cell):
            parsed[cell] = cell if mark is None else values[mark]
        else:
            parsed[cell] = next(iter(values.values()), cell)
    return parsed


def ambiguity(cell: str) -> str | None:
    """Describe the two values of a number that `parse_cells` left as text."""
    values = sorted(readings(cell).values(), reverse=True)
    if len(values) < 2:
        return None
    return f"{cell.strip()} could be {values[0]:g} or {values[1]:g}, so it is ambiguous"
