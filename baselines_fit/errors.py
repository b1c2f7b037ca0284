"""The library's own exceptions and warnings."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Collection
from pathlib import Path

_PACKAGE_FOLDER = str(Path(__file__).parent)
# These read, write and compute for the library, so their errors are about its input.
_PLUMBING = (
    *("filelock", "google", "h5py", "matplotlib", "minari", "numba", "numpy", "onnx", "pandas"),
    *("PIL", "rich", "scipy", "tensorboard"),
)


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


class NotDoneError(RuntimeError):
    """A command came to its end without having done its job."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, however deep in the library the cause was found."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


class WorkerTracebackError(Exception):
    """Carries a worker's traceback as text, to stand as the cause of its error."""

    def __init__(self, text: str, is_users: bool) -> None:
        super().__init__(text)
        self.is_users = is_users


def is_from_users_code(error: BaseException, trusted: Collection[str] = ()) -> bool:
    """Say whether an error arose in an environment or a wrapper, and is no refusal of ours.

    ``trusted`` packages count as ours. So does Gymnasium, in the cause of an error that we worded.
    """
    if isinstance(error, WorkerTracebackError):
        return error.is_users
    frames = traceback.walk_tb(error.__traceback__)
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames)
    if set(packages) - {__package__, *sys.stdlib_module_names, *_PLUMBING, *trusted}:
        return True
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return cause is not None and is_from_users_code(cause, ("gymnasium",))
