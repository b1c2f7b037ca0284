"""Values as cells of a CSV file, in which text stays text."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from .. import checks
from ..tables.numbers import looks_numeric

# A spreadsheet or a reader acts on a cell that starts with one of these. An apostrophe marks text.
_ACTIVE = ("=", "+", "-", "@", "'", "#", "\ufeff")
# A NUL makes a file binary to most readers, so text that has one is written as JSON after this.
# No other cell looks like that, because text that starts with "json:" needs no apostrophe.
_JSON_MARK = "'json:"

Cell = int | float | str | None


def plain(key: str, value: Any) -> Cell:
    """Return a logged value as a Python number or text, fixed at this moment."""
    if isinstance(value, str | None):
        return value
    if isinstance(value, list | tuple) or hasattr(value, "shape"):
        array = checks.numeric(f"the value of {key!r}", value)
        if array.size != 1:
            raise ValueError(
                f"the value of {key!r} must be one number or text, got shape {array.shape}; "
                "record_tabular_misc_stat summarises an array"
            )
        # It goes through text, so that float32's 0.1 does not become 0.10000000149.
        return float(str(array.flat[0])) if array.dtype.kind == "f" else int(array.item())
    if isinstance(value, int | np.bool_):
        return int(value)
    return value if isinstance(value, float) else str(value)


def escape(value: Cell) -> str:
    """Return a value's cell. Text that could be taken for anything else gets an apostrophe."""
    if not isinstance(value, str):
        return "" if value is None else repr(value)
    if "\0" in value:
        return _JSON_MARK + json.dumps(value)
    is_padded = value != value.strip()
    has_letters = any(character.isalpha() for character in value)
    if is_padded or not has_letters or value.startswith(_ACTIVE) or looks_numeric(value):
        return "'" + value
    return value


def unescape(cell: str) -> str:
    """Return the text that `escape` made this cell from."""
    if cell.startswith(_JSON_MARK + '"') and cell.endswith('"'):
        with suppress(ValueError):
            return json.loads(cell.removeprefix(_JSON_MARK))
    return cell.removeprefix("'")
