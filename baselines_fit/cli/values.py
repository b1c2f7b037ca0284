"""The values of flags that are more than one plain number."""

import argparse
import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_MOST_SEEDS = 1000
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def count(text: str) -> int:
    """Return a whole number, which may be written as 1e6 or 1_000_000."""
    number = float(text)
    if not number.is_integer():
        raise ValueError(text)  # argparse words the message.
    return int(number)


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
    return key.strip(), _literal(value)


def _literal(text: str) -> Any:
    # As text, FALSE would count as true.
    if text.strip().lower() in _WORDS:
        return _WORDS[text.strip().lower()]
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text


def add_pairs(parser: argparse.ArgumentParser, flag: str, meaning: str) -> None:
    parser.add_argument(
        flag, type=pair, action="append", metavar="KEY=VALUE", help=f"{meaning}; may be repeated"
    )


def as_dict(flag: str, pairs: Sequence[tuple[str, Any]] | None) -> dict[str, Any] | None:
    if pairs is None:
        return None
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"{flag} gives {key!r} more than once")
    return dict(pairs)
