"""What a model's pickle holds: arguments and arrays, so that it outlives changes to the inside."""

import multiprocessing.context
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from ..logs.logger import logger as default_logger
from .core import Core


def pickled_parts(core: Core[Any]) -> dict[str, Any]:
    """The constructor's arguments. The logger and the rendezvous go only into a new process."""
    arguments = {**core.settings, "error_file": core.options.error_file}
    if multiprocessing.context.get_spawning_popen() is None:
        return {"arguments": arguments}
    arguments["logger"] = _portable(core.options.logger)
    return {"arguments": arguments, "rendezvous": core.rendezvous}


def unpickled_arguments(pickled: Mapping[str, Any]) -> dict[str, Any]:
    arguments = dict(pickled["arguments"])
    if isinstance(arguments.get("logger"), str):
        arguments["logger"] = import_module(arguments["logger"])
    return arguments


def _portable(logger: Any) -> Any:
    """rllab's logger is a module, which travels by name. Each process has its own default one."""
    if isinstance(logger, ModuleType):
        return logger.__name__
    return None if logger is default_logger else logger
