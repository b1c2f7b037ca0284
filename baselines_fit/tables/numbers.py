"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable

MISSING = ("", "nan", "NaN", "NAN", "-nan", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None")
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "infinity": math.inf, "∞": math.inf}
_NUMBER = re.compile(r"([+-]?)([0-9.,]*[0-9][.,]?)([eE][+-]?[0-9]+)?")
_SPACED = re.compile(r"[+-]?[0-9]{1,3}([ \xa0\u202f'’][0-9]{3})+([.,][0-9]+)?")
_GROUPED = {mark: re.compile(rf"[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+") for mark in ".,"}
_OTHER = {".": ",", ",": "."}


class AmbiguousNumberError(ValueError):
    """Such as 1,234 in a file that shows no decimal mark elsewhere."""


def readings(cell: str) -> dict[str, float]:
    """A cell's value under each decimal mark that makes it a number."""
    text = cell.strip().replace("−", "-")
    if text in MISSING:
        return dict.fromkeys(_OTHER, math.nan)
    if (word := _WORDS.get(text.lower().lstrip("+-"))) is not None:
        return dict.fromkeys(_OTHER, -word if text[0] == "-" else word)
    if _SPACED.fullmatch(text):
        return dict.fromkeys(_OTHER, float(re.sub(r"[^-0-9.]", "", text.replace(",", "."))))
    match, found = _NUMBER.fullmatch(text), {}
    for mark, other in _OTHER.items() if match else ():
        sign, digits, exponent = match.groups("") if match else ()
        whole, _, fraction = digits.partition(mark)
        grouped = not exponent and _GROUPED[other].fullmatch(whole)
        if (other not in whole or grouped) and (fraction or "0").isdigit():
            found[mark] = float(f"{sign}{whole.replace(other, '')}.{fraction}{exponent}")
    return found


def looks_numeric(cell: str) -> bool:
    return bool(readings(cell))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell can only be read with."""
    marks: set[str] = set()
    for cell in cells:
        if (
            any(mark in cell for mark in _OTHER.keys() - marks)
            and len(found := readings(cell)) == 1
        ):
            marks |= found.keys()
    return marks


def parse(cell: str, marks: set[str]) -> float | None:
    """None for text. ``marks`` are the decimal marks that the file is known to use."""
    found = readings(cell)
    if len(found) < 2 or found["."] == found[","] or math.isnan(found["."]):
        return next(iter(found.values()), None)
    if len(marks) == 1:
        return found[min(marks)]
    if not marks and "," not in cell:
        return found["."]
    raise AmbiguousNumberError(
        f"{cell.strip()} could be {found['.']:g} or {found[',']:g}; save the file with one "
        "decimal mark and no thousands separators"
    )
