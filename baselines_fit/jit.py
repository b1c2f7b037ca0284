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
        if compiled is not None and tuple(compiled.signature.args) == tuple(sig):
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


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. Its callees must lie in the same folder."""
    # Numba watches only the function's own file; a new name stands for a change in any callee.
    function.__qualname__ += "_" + _digest(Path(function.__code__.co_filename).parent)
    dispatcher: Any = numba.njit(function, nogil=True, error_model="numpy")
    try:
        # Numba has no public way to give a function another cache.
        dispatcher._cache = _ForgivingCache(function)  # noqa: SLF001
    except (RuntimeError, OSError):
        _log.info("Compiling for this CPU; set NUMBA_CACHE_DIR to a writable folder to keep it.")
    return dispatcher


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
