"""The library's own exceptions and warnings."""

import inspect
import warnings
from pathlib import Path

_PACKAGE_FOLDER = str(Path(__file__).parent)


class NonFiniteWarning(RuntimeWarning):
    """A NaN, an infinity or a diverging step was met and contained.

    The message says what was dropped or rolled back. To stop a fit there instead, build the
    model with ``on_nonfinite="raise"``.
    """


class NonFiniteError(ValueError):
    """A batch failed under ``on_nonfinite="raise"``. The model is as before the call."""


class WorkerError(RuntimeError):
    """Another rank of the group died, raised or stayed away past the time-out.

    The message names that rank. Models keep the state that they had before the call, and the
    group cannot be used again.
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, however deep in the library the cause was found."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
