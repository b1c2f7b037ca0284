"""The flag of a declared setting, and the flags that several commands share."""

import argparse
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import checks
from ..algorithms import ALGORITHMS
from ..critics import BASELINES
from ..runs.settings import Setting
from ..storage.files import MAX_BYTES
from ..tables.numbers import DECIMAL_MARKS
from . import values


class _Joined(argparse.Action):
    """Makes one list of the numbers, whether spaces or commas separate them."""

    def __call__(self, parser: Any, options: Any, parts: Any, flag: Any = None) -> None:
        setattr(options, self.dest, [number for part in parts for number in part])


class _Pairs(argparse.Action):
    """Gathers each KEY=VALUE into one dict."""

    def __call__(self, parser: Any, options: Any, pair: Any, flag: Any = None) -> None:
        key, value = pair
        earlier = getattr(options, self.dest) or {}
        if key in earlier:
            raise ValueError(f"{flag} gives {key!r} more than once")
        setattr(options, self.dest, {**earlier, key: value})


_READING_BY_TYPE: dict[Any, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": values.integer, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    Sequence[int]: {"type": values.widths, "nargs": "*", "action": _Joined},
    Sequence[str]: {"action": "append"},
    Sequence[str | Callable[..., Any]]: {"action": "append"},
    Mapping[str, Any]: {"type": values.pair, "action": _Pairs, "metavar": "KEY=VALUE"},
}
# A declaration cannot name these lists, which belong to the packages above it.
_CHOICES: dict[str, Collection[str]] = {
    "algo": ALGORITHMS,
    "baseline": BASELINES,
    "decimal": DECIMAL_MARKS,
}


def flag_of(setting: Setting) -> str:
    return setting.flag or "--" + setting.name.replace("_", "-")


def add_setting(parser: Any, setting: Setting) -> None:
    """Add a setting's flag to a parser or one of its groups. Left out, it gives None."""
    reading = dict(_READING_BY_TYPE.get(setting.type, {}))
    if setting.name in _CHOICES:
        reading["choices"] = _CHOICES[setting.name]
    if setting.metavar:
        reading["metavar"] = setting.metavar
    meaning = setting.description.replace("%", "%%")
    if reading.get("action") in ("append", _Pairs):
        meaning += "; may be repeated"
    parser.add_argument(flag_of(setting), dest=setting.name, help=meaning, **reading)


def chosen(setting: Setting, options: argparse.Namespace, saved: Mapping[str, Any]) -> Any:
    """Check the value of a setting's flag, or else that of the resumed run, or else the default."""
    flag = flag_of(setting)
    value = setting.chosen(getattr(options, setting.name), saved.get(setting.name), label=flag)
    if value is not None and setting.name in _CHOICES:
        checks.choice(flag, value, _CHOICES[setting.name])
    return value


def find_named_modules(options: argparse.Namespace) -> None:
    """Let a module that the command line names lie in the current folder, as for a script."""
    if (options.wrappers or ":" in (options.env or "")) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def add_policy(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a train run's directory, or a policy's file")
    add("--best", action="store_true", help="the run's best policy, in place of its last")


def add_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-bytes",
        type=values.size,
        default=MAX_BYTES,
        metavar="SIZE",
        help="the most data that a file may hold; default: 8G",
    )
