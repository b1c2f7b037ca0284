"""Loads a graph library: PyTensor, or Theano-PyMC as it was called before."""

import logging
import os
import sys
import warnings
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

# Theano-PyMC's C back end does not compile against NumPy 2.
_THEANO_FLAGS = "cxx=,blas__ldflags=,mode=FAST_COMPILE"


@dataclass(frozen=True)
class Library:
    """What the graph engine uses of either library."""

    module: Any
    tensor: Any

    def variable(self, dtype: str, dimensions: int) -> Any:
        """Make an input variable whose axes may have any length."""
        # Theano asks whether each axis broadcasts, and PyTensor how long it is.
        any_length = False if self.is_theano else None
        return self.tensor.TensorType(dtype, (any_length,) * dimensions)()

    @property
    def is_theano(self) -> bool:
        return bool(self.module.__name__ == "theano")

    def shared(self, value: Any, name: str) -> Any:
        return self.module.shared(np.array(value), name=name)

    def along_rows(self, row: Any) -> Any:
        """Make a variable of shape (1, n) broadcast over rows."""
        return row[0].dimshuffle("x", 0)


@cache
def load(name: str) -> Library:
    module = _import_theano() if name == "theano" else import_module(name)
    return Library(module, import_module(f"{name}.tensor"))


def owner_of(variable: Any) -> str | None:
    """Return the name of the library that made a graph variable, or None if neither did."""
    name = type(variable).__module__.partition(".")[0]
    return name if name in ("pytensor", "theano") else None


def _import_theano() -> Any:
    # Theano-PyMC calls these two functions, which NumPy 2 removed.
    aliases = {"product": np.prod, "sctype2char": lambda kind: np.dtype(kind).char}
    for name, replacement in aliases.items():
        vars(np).setdefault(name, replacement)
    if "theano" in sys.modules:
        return sys.modules["theano"]
    users_flags = os.environ.get("THEANO_FLAGS")
    os.environ["THEANO_FLAGS"] = ",".join(filter(None, [_THEANO_FLAGS, users_flags]))
    logging.getLogger("theano.tensor.blas").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It imports distutils, which is deprecated.
            return import_module("theano")
    except ImportError as error:
        raise ValueError(
            'engine="theano" needs Python 3.11 and the theano extra (pip install ".[theano]" in '
            f'a clone); engine="pytensor" needs neither. The import said: {error}'
        ) from error
    finally:
        del os.environ["THEANO_FLAGS"]
        if users_flags is not None:
            os.environ["THEANO_FLAGS"] = users_flags
