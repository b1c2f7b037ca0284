"""The values of flags that are more than one plain number."""

import argparse
import ast
import json
import re
from contextlib import suppress
from typing import Any

_BYTES_IN_UNIT = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_MOST_SEEDS = 1000
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def integer(text: str) -> int:
    """Return a whole number, which may be written as 1e6 or 1_000_000."""
    with suppress(ValueError):
        return int(text)  # A float would round a long seed.
    number = float(text)
    if not number.is_integer():
        raise ValueError(text)  # argparse words the message.
    return int(number)


def size(text: str) -> int:
    """Return the bytes that a number with an optional K, M, G or T stands for."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?([kmgt]?)i?b?", text.lower())
    if match is None:
        raise ValueError(text)
    amount, unit = match.groups()
    return int(float(amount) * _BYTES_IN_UNIT[unit])


def widths(text: str) -> list[int]:
    """Return the widths in a text such as 64 or 64,64."""
    return [int(part) for part in text.split(",") if part.strip()]


def seeds(text: str) -> list[int]:
    """Return the seeds in a text such as 0-4 or 1,5,10-12."""
    found: list[int] = []
    for part in text.split(","):
        first, dash, last = part.partition("-")
        span = range(int(first), int(last if dash else first) + 1)
        if not span:
            raise ValueError(text)
        if len(found) + span.stop - span.start > _MOST_SEEDS:
            raise argparse.ArgumentTypeError(f"at most {_MOST_SEEDS:,} seeds, got {text!r}")
        found += span
    return list(dict.fromkeys(found))


def pair(text: str) -> tuple[str, Any]:
    """Return the key and the value of KEY=VALUE. The value is JSON or Python, or else text."""
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key.strip(), literal(value)


def literal(text: str) -> Any:
    # As text, FALSE would count as true.
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text
