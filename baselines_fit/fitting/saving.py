"""Models as .npz files: arrays, JSON settings and a format version. Nothing is pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checks import Array
from ..storage.arguments import decode
from ..storage.files import MAX_BYTES, PathLike, as_path, check_version, read_npz, write_npz
from ..storage.migrations.settings import migrated_arguments
from ..storage.migrations.states import current_version
from ..storage.state_dicts import under
from .core import SAVED_OPTIMIZERS, STATE_PREFIX
from .model import MODELS, Model, core_of
from .options import PROCESS_ARGUMENTS, planning

# A file's settings and arrays can be anything, so building a model from them can raise all these.
_UNUSABLE = (ValueError, TypeError, KeyError, AttributeError, MemoryError, RecursionError)


def save(model: Model, file: PathLike) -> None:
    """Write a regressor, a baseline or a policy to an .npz file of exactly this name.

    The file is replaced atomically, and holds no pickle. `load` gives a model that goes on with
    the same bits. The group, the logger and the error file are not saved.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a regressor or a baseline, got {type(model).__name__}")
    write_npz(as_path("file", file), model_arrays(model))


def model_arrays(model: Model) -> dict[str, Array]:
    return core_of(model).file_arrays(model.state_dict())


def load(file: PathLike, *, max_bytes: int = MAX_BYTES, **code: Any) -> Any:
    """Return the model that `save` wrote, or the one in a failure's record.

    The library's own ``load`` takes a run's directory too, and describes the arguments.
    """
    path = as_path("file", file)
    return model_from(path, read_npz(path, max_bytes), code)


def model_from(path: Path, arrays: Mapping[str, Array], code: Mapping[str, Any]) -> Any:
    for key in ("format_version", "model", "settings"):
        if key not in arrays:
            raise ValueError(f"{path} is not a saved model: it lacks the key {key!r}")
    kind = str(arrays["model"])
    if kind not in MODELS:
        raise ValueError(f"{path} holds a {kind[:80]!r}, which this release does not have")
    check_version(path, arrays, current_version(kind))

    unused = dict(code)
    of_this_process = {name: unused.pop(name, None) for name in PROCESS_ARGUMENTS}
    try:
        arguments = decode(json.loads(str(arrays["settings"])), SAVED_OPTIMIZERS, unused)
        arguments = migrated_arguments(kind, arguments)
        inner = arguments.get("regressor_args")
        if isinstance(inner, dict):
            # A file never chooses where this process writes.
            for name in PROCESS_ARGUMENTS:
                inner.pop(name, None)
        with planning(steps=0):
            model = MODELS[kind](**{**arguments, **of_this_process})
        model.load_state_dict(under(STATE_PREFIX, arrays))
    except _UNUSABLE as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from None
    if unused:
        raise TypeError(f"load got {', '.join(unused)}, for which the model in {path} has no place")
    return model
