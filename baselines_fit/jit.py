"""Numba decorators, with a disk cache that cannot go stale or end a fit."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.sigutils import normalize_signature

_log = logging.getLogger(__name__)


class _ForgivingCache(FunctionCache):
    """Compiles afresh when the cache is damaged or the disk is full."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        compiled = None
        try:
            compiled = super().load_overload(sig, target_context)
        except Exception:  # A damaged pickle can raise anything.
            with suppress(OSError):
                self.flush()
        # Two processes that save at once can leave the index pointing at each other's code.
        arguments, _ = normalize_signature(sig)
        if compiled is not None and tuple(compiled.signature.args) == tuple(arguments):
            return compiled
        _log.info("Compiling for this CPU; the result is kept for later runs.")
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


@cache
def _digest(folder: Path) -> str:
    sources = (file.read_bytes() for file in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


def _with_cache(compiler: Any, function: Callable[..., Any]) -> Any:
    # Numba watches only the function's own file; a new name stands for a change in any callee.
    digest = _digest(Path(function.__code__.co_filename).parent)
    function.__qualname__ = f"{function.__name__}_{digest}"
    try:
        # Numba has no public way to give a function another cache.
        compiler._cache = _ForgivingCache(function)  # noqa: SLF001
    except (RuntimeError, OSError):
        _log.info("Compiling for this CPU; set NUMBA_CACHE_DIR to a writable folder to keep it.")
    return compiler


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. Its callees must lie in the same folder."""
    return _with_cache(numba.njit(function, nogil=True, error_model="numpy"), function)


@cache
def routine(function: Callable[..., None], arguments: tuple[Any, ...]) -> Any:
    """Compile a C function for these types now, which kernels then call by its ``address``.

    Numba compiles a `device` function again into every function above it, which is slow for a
    large one. This is compiled once.
    """
    compiled = CFunc(function, (arguments, numba.void), {}, {"error_model": "numpy"})
    _with_cache(compiled, function).compile()
    return compiled


_INTERNAL: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def device(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It cannot allocate.

    It has no ``fastmath``. Were sums free to be reordered, freshly compiled code and code from the
    cache would differ in their last bits, and so would a resumed run.
    """
    return numba.njit(function, fastmath=False, **_INTERNAL)
