"""The arguments that every model takes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..parallel.group import Group, checked_group
from ..randomness import resolved_seed
from ..storage.files import as_path

# These arguments belong to a process and not to the model, so they are never saved.
PROCESS_ARGUMENTS = ("group", "logger", "error_file")


class Options(NamedTuple):
    """The checked arguments that say how a model runs, and not what it learns."""

    name: str | None
    seed: int
    threads: int | None
    group: Group
    logger: Any
    error_file: Path | None
    on_nonfinite: str


def checked_options(arguments: Mapping[str, Any]) -> Options:
    name = arguments.get("name")
    logger = arguments.get("logger")
    error_file = arguments.get("error_file")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, got {name!r}")
    if logger is not None and not callable(getattr(logger, "record_tabular", None)):
        raise TypeError(f"logger must have a record_tabular method, got {logger!r}")
    return Options(
        name=name,
        seed=resolved_seed(arguments["seed"]),
        threads=checks.optional_integer("threads", arguments.get("threads")),
        group=checked_group(arguments["group"]),
        logger=logger,
        error_file=None if error_file is None else as_path("error_file", error_file).absolute(),
        on_nonfinite=checks.choice(
            "on_nonfinite", arguments["on_nonfinite"], ("rollback", "drop", "raise")
        ),
    )


def arguments_of(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from ``locals()`` on its first line."""
    given = {name: value for name, value in variables.items() if name not in ("self", "__class__")}
    return _detached(given)


def _detached(value: Any) -> Any:
    """A copy of a container, so that the caller's later edits do not change the saved settings."""
    if isinstance(value, dict):
        return {k: item if k in PROCESS_ARGUMENTS else _detached(item) for k, item in value.items()}
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(value) if isinstance(value, list | Iterator) else value


_steps: ContextVar[float] = ContextVar("planned_steps", default=math.inf)


def planned_steps() -> float:
    return _steps.get()


@contextmanager
def planning(steps: int) -> Iterator[None]:
    """Tell a model's constructor how many steps it is going to get, where the caller knows.

    A constructor refuses a buffer that the machine cannot hold. That must not stop a short run, or
    the loading of a file from a larger machine, and neither is an argument of the model.
    """
    token = _steps.set(steps)
    try:
        yield
    finally:
        _steps.reset(token)
