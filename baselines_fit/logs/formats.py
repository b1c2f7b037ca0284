"""Rows, messages and settings as text for people to read."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np

from ..checks import printable
from .cells import Cell


def as_table(row: Mapping[str, Cell]) -> str:
    width = max(len(printable(key)) for key in row)
    lines = []
    for key, value in row.items():
        shown = f"{value:.6g}" if isinstance(value, float) else printable(value)
        lines.append(f"{printable(key):<{width}}  {shown}\n")
    return "".join(lines)


def with_time(text: str) -> str:
    stamp = datetime.now().astimezone().isoformat(" ", "seconds")
    return "".join(f"{stamp} | {printable(line)}\n" for line in text.split("\n"))


def as_json(settings: Mapping[str, Any]) -> str:
    def jsonable(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return json.dumps(dict(settings), indent=2, default=jsonable)
