"""The declaration of one setting of a run. `run_settings.py` lists them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Setting:
    """All that the library knows of a setting, other than its use."""

    name: str  # This is its keyword in Python, and its key in variant.json.
    type: Any  # This is its annotation, which also says how its flag is read.
    help: str = ""  # A setting without help is only recorded, and users cannot give it.
    _: KW_ONLY
    check: Callable[[str, Any], Any] = lambda name, value: value  # It gives the value to record.
    default: Any = None  # An algorithm's own default comes before this.
    former: Any = None  # Runs from before it existed behaved so. This never follows the default.
    may_change: bool = False  # It says whether a run may resume with another value.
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
        for value in (*candidates, self.default):
            if value is not None:
                return self.check(label or self.name, value)
        return None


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
