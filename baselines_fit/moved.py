"""Keeps the former paths of modules resolving, since a pickle names the module of each class."""

import sys
from importlib import import_module

# These held a class whose instances users get, or an error that they catch.
# The values are where they are now.
_MOVED = {
    "files": "storage.files",
    "gaussian": "networks.gaussian",
    "regressors.report": "fitting.report",
}


def register_former_paths() -> None:
    for former, current in _MOVED.items():
        sys.modules[f"{__package__}.{former}"] = import_module(f".{current}", __package__)
