"""The declaration of a run's settings. Their keywords, flags, checks and records follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from types import UnionType
from typing import Any, TypeVar, get_args

import numpy as np

from .. import checks
from ..checks import Check

Filled = TypeVar("Filled")


@dataclass(frozen=True)
class Setting:
    """All that the library knows of a setting, other than its use."""

    name: str  # This is its keyword in Python, and its key in variant.json.
    type: Any  # This also says how its flag is read, and by default how it is checked.
    help: str = ""  # Users cannot give a setting without help.
    _: KW_ONLY
    default: Any = None
    check: Check | None = None
    may_change: bool = False  # Whether a run may resume with another value.
    flag: str = ""  # This is needed only if it is not the name with dashes.
    metavar: str = ""

    @property
    def description(self) -> str:
        if self.default in (None, (), {}):
            return self.help
        return f"{self.help}; default: {self.default}"

    def chosen(self, *candidates: Any, label: str = "") -> Any:
        """Check the first candidate that is not None, or else the default.

        An error calls it by ``label``, or else by the setting's name.
        """
        value = next((each for each in candidates if each is not None), self.default)
        check = self.check or _CHECKS.get(self.type)
        return value if value is None or check is None else check(label or self.name, value)


def setting(default: Any, help: str = "", **details: Any) -> Any:
    """Declare a field of a dataclass as a `Setting`. Its type is the first in its annotation."""
    metadata = {"default": default, "help": help, **details}
    return field(default_factory=lambda: default, metadata=metadata)


def declared(kind: type) -> dict[str, Setting]:
    """Return the settings of a dataclass. One that it inherits may get a plain new default."""
    settings: dict[str, Setting] = {}
    for base in reversed(kind.__mro__[:-1]):
        for each in fields(base):
            if each.metadata:
                own_type = get_args(each.type)[0] if isinstance(each.type, UnionType) else each.type
                settings[each.name] = Setting(each.name, **{"type": own_type, **each.metadata})
            else:
                settings[each.name] = replace(settings[each.name], default=each.default)
    return settings


def filled(kind: type[Filled], *sources: Mapping[str, Any]) -> Filled:
    """Return the dataclass with checked settings, each from the first source that has it."""
    values = {
        name: each.chosen(*(source.get(name) for source in sources))
        for name, each in declared(kind).items()
    }
    return kind(**values)


def by_name(*settings: Setting) -> dict[str, Setting]:
    return {setting.name: setting for setting in settings}


def plain_mapping(name: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict, got {given!r}")
    return plain(name, given)


def plain(name: str, value: Any) -> Any:
    """Return a value as variant.json holds it, so that a resumed run gets the same."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain(name, item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: plain(name, item) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError(
        f"{name} is recorded, so it may hold only numbers, text, lists, and dicts whose keys are "
        f"text, got {value!r}"
    )


def names(name: str, given: Any) -> list[str]:
    given = [given] if isinstance(given, str) else given
    if not isinstance(given, list | tuple) or not all(isinstance(t, str) and t for t in given):
        raise TypeError(f"{name} must be a list of names, got {given!r}")
    return list(given)


# Numbers are positive, unless a setting has a check of its own.
_CHECKS: dict[Any, Check] = {
    bool: checks.flag,
    int: checks.integer,
    float: checks.number,
    Sequence[int]: checks.integers,
    Sequence[str]: names,
    Mapping[str, Any]: plain_mapping,
}
