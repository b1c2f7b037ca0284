"""A model's constructor arguments as JSON, and back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

# The dataclasses that a file may hold, by name. They are the optimisers, which lie above storage.
Classes = Mapping[str, type]
_CLASS_KEY = "optimizer_class"
_CODE_KEY = "code"
_SPACES = ("env_spec", "action_space")  # These are plain JSON, with keys that the user chose.


def encode(value: Any, classes: Classes) -> Any:
    """The value as plain JSON. Code, which a file cannot hold, leaves only its name."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {name: encode(item, classes) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [encode(item, classes) for item in value]
    if type(value) in classes.values():
        return {_CLASS_KEY: type(value).__name__, **asdict(value)}
    return {_CODE_KEY: getattr(value, "__qualname__", type(value).__qualname__)}


def decode(settings: Mapping[str, Any], classes: Classes, code: dict[str, Any]) -> dict[str, Any]:
    """The arguments again. Those that were code are taken from ``code``, and removed from it."""
    arguments = dict(settings)
    for name, value in settings.items():
        if not isinstance(value, dict) or name in _SPACES:
            continue
        if _CLASS_KEY in value:
            fields = dict(value)
            kind = classes[fields.pop(_CLASS_KEY)]
            arguments[name] = kind(**fields)
        elif _CODE_KEY not in value:
            arguments[name] = decode(value, classes, code)
        elif name in code:
            arguments[name] = code.pop(name)
        else:
            raise ValueError(
                f"its {name} was code ({value[_CODE_KEY]}), which a file cannot hold; "
                f"pass it again, as in load(file, {name}=...)"
            )
    return arguments
