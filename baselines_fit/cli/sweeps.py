"""`--sweep KEY=A,B,C`: its values, their combinations, and a folder's name for each."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from ..runs.settings import plain
from ..trainer.settings import KEYWORDS
from . import flags, values

MOST_COMBINATIONS = 1000
_LONGEST_NAME = 120
_WITH_PARTS = [name for name, setting in KEYWORDS.items() if setting.type == Mapping[str, Any]]
# A sweep is recorded, and so must name no code. The others have their own flags or change nothing.
_NOT_SWEPT = ("wrappers", "seed", "log_info", *_WITH_PARTS)


def parsed(text: str) -> tuple[str, list[Any]]:
    """Return the setting and the values of KEY=A,B,C. Brackets keep a list's commas together."""
    key, equals, listed = text.partition("=")
    items = _split(listed)
    if not (equals and all(items)):
        raise ValueError(f"expected KEY=A,B,C, got {text!r}")
    key = _checked_key(key.strip())
    found = [plain(key, _value(key, item)) for item in items]
    if len(set(map(json.dumps, found))) < len(found):
        raise ValueError(
            f"{text!r} has a value twice; one list goes in brackets, as in [64,64],[256,256]"
        )
    return key, found


def combinations(sweep: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Return each combination of the values, under the name of its folder."""
    if math.prod(map(len, sweep.values())) > MOST_COMBINATIONS:
        raise ValueError(f"a sweep has at most {MOST_COMBINATIONS:,} combinations")
    keys = list(map(_checked_key, sweep))
    found = [dict(zip(keys, each, strict=True)) for each in product(*sweep.values())]
    named = {_folder_of(each): each for each in found}
    if len(named) < len(found):
        raise ValueError(f"two combinations of {dict(sweep)} are written alike")
    return named


def applied(combination: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given settings, with those of a combination."""
    settings = dict(given)
    for key, value in combination.items():
        name, _, part = key.partition(".")
        others = settings.get(name)
        if others is not None and (not part or part in others):
            raise ValueError(f"{key} is swept, so it cannot be given by its own flag too")
        settings[name] = {**(others or {}), part: value} if part else value
    return settings


def _checked_key(key: str) -> str:
    """A setting may be named as in Python or as its flag, and a dict's entry follows a dot."""
    word, dot, part = key.partition(".")
    spelled = word.replace("_", "-")
    for name, setting in KEYWORDS.items():
        is_named = spelled in (name.replace("_", "-"), flags.flag_of(setting).removeprefix("--"))
        if is_named and (name in _WITH_PARTS and part if dot else name not in _NOT_SWEPT):
            return name + dot + part
    allowed = [name for name in KEYWORDS if name not in _NOT_SWEPT]
    allowed += [f"{name}.KEY" for name in _WITH_PARTS]
    raise ValueError(f"{key!r} cannot be swept; these can: {', '.join(allowed)}")


def _split(text: str) -> list[str]:
    items = [""]
    depth = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items]


def _value(key: str, text: str) -> Any:
    kind = KEYWORDS[key].type if key in KEYWORDS else None
    value = values.literal(text)
    if kind is Any:  # This is a path, or none.
        return None if value is None else text
    if kind is not None and value is None:
        raise ValueError(f"each value of {key} must be given, got {text!r}")
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if kind is float and type(value) is int:
        return float(value)
    return [value] if kind == Sequence[int] and isinstance(value, int) else value


def _folder_of(combination: Mapping[str, Any]) -> str:
    """A name that had to be changed, or that has capitals, ends in a digest to stay distinct."""
    texts = {key: _text_of(value) for key, value in combination.items()}
    name = ",".join(f"{key}={text}" for key, text in texts.items())
    safe = re.sub(r"[^a-z0-9_=,.+-]", "_", name.lower())[:_LONGEST_NAME]
    if safe == name and not name.endswith("."):
        return name
    return f"{safe}-{hashlib.sha256(json.dumps(combination).encode()).hexdigest()[:6]}"


def _text_of(value: Any) -> str:
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return "x".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value)
