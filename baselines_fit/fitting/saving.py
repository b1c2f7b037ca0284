"""Models as .npz files: arrays, JSON settings and a format version. Nothing is pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checks import Array
from ..storage.files import MAX_BYTES, PathLike, as_path, check_version, read_npz, write_npz
from ..storage.migrations import current_version
from ..storage.state_dicts import under
from . import settings
from .model import MODELS, Model
from .options import PROCESS_ARGUMENTS


def save(model: Model, file: PathLike) -> None:
    """Write a regressor or a baseline, atomically and under exactly this name."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a regressor or a baseline, got {type(model).__name__}")
    write_npz(as_path("file", file), model_arrays(model))


def model_arrays(model: Model) -> dict[str, Array]:
    return settings.file_arrays(model._kind, model._settings, model.state_dict())


def load(file: PathLike, *, max_bytes: int = MAX_BYTES, **code: Any) -> Any:
    """Read a model that `save` wrote.

    ``code`` gives what a file cannot hold: a ``mean_network`` or a function nonlinearity, and
    optionally a ``group``, ``logger`` or ``error_file``.
    """
    path = as_path("file", file)
    return model_from(path, read_npz(path, max_bytes), code)


def model_from(path: Path, arrays: Mapping[str, Array], code: Mapping[str, Any]) -> Any:
    for key in ("format_version", "model", "settings"):
        if key not in arrays:
            raise ValueError(f"{path} is not a saved model: it lacks the key {key!r}")
    if (kind := str(arrays["model"])) not in MODELS:
        raise ValueError(f"{path} holds a {kind[:80]!r}, which this release does not have")
    check_version(path, arrays, current_version(kind))
    unused = dict(code)
    surroundings = {name: unused.pop(name, None) for name in PROCESS_ARGUMENTS}
    try:
        arguments = settings.decode(json.loads(str(arrays["settings"])), unused)
        if isinstance(inner := arguments.get("regressor_args"), dict):
            # A file never chooses where this process writes.
            arguments["regressor_args"] = {
                k: v for k, v in inner.items() if k not in PROCESS_ARGUMENTS
            }
        model = MODELS[kind](**{**arguments, **surroundings})
        model.load_state_dict(under(settings.STATE_PREFIX, arrays))
    except (ValueError, TypeError, KeyError, AttributeError, MemoryError, RecursionError) as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from None
    if unused:
        raise TypeError(f"load got {', '.join(unused)}, for which the model in {path} has no place")
    return model
