"""The library's own exceptions and warnings."""

import sys
import warnings
from pathlib import Path

_PACKAGE_FOLDER = str(Path(__file__).parent)


class NonFiniteWarning(RuntimeWarning):
    """A NaN, an infinity or a diverging step was met and contained."""


class NonFiniteError(ValueError):
    """A batch failed under ``on_nonfinite="raise"``. The model is as before the call."""


class WorkerError(RuntimeError):
    """Another rank of the group died, raised or stayed away past the time-out."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, however deep in the library the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
