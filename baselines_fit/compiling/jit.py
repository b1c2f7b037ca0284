"""Numba decorators, with a disk cache that cannot go stale, be damaged unseen or end a fit."""

import hashlib
import logging
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.serialize import dumps

from ..checks import require_compiler
from ..storage.atomic import atomic_write

require_compiler()

_log = logging.getLogger(__name__)

_RELATIVE_IMPORT = re.compile(rb"^ *from (\.+)([\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_COMPILER = (
    numba.__version__,
    llvmlite.__version__,
    np.__version__,
    numba.config.BOUNDSCHECK,
    int(numba.config.OPT),
)


class _CheckedFiles:
    """Keeps each compiled variant of a function in a file that begins with its own checksum.

    Numba's own files have none, and damaged machine code crashes the process. They also share an
    index, which two processes that save at once can leave pointing at each other's code.
    """

    def __init__(self, folder: Path, function: str) -> None:
        self._folder = folder
        self._function = function

    def load(self, key: Any) -> Any:
        file = self._file(key)
        data = file.read_bytes()
        checksum = data[:_CHECKSUM_BYTES]
        code = data[_CHECKSUM_BYTES:]
        return pickle.loads(code) if checksum == _checksum(file, code) else None

    def save(self, key: Any, variant: Any) -> None:
        file = self._file(key)
        code = dumps(variant)
        with atomic_write(file) as stream:
            stream.write(_checksum(file, code) + code)

    def _file(self, key: Any) -> Path:
        """Numba's key has the types of the arguments, the CPU and the function's own code."""
        name = hashlib.sha256(repr((key, _COMPILER)).encode()).hexdigest()[:16]
        return self._folder / f"{self._function}.{name}.nbc"


def _checksum(file: Path, code: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + code).digest()


class _ForgivingCache(FunctionCache):
    """Compiles afresh when the cache is damaged or the disk is full."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(Path(self.cache_path), self._impl.filename_base)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        compiled = None
        with suppress(OSError):
            compiled = super().load_overload(sig, target_context)
        if compiled is None:
            _log.info("Compiling for this CPU; the result is kept for later runs.")
        return compiled

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


@cache
def _read_module(file: Path) -> tuple[bytes, list[Path]]:
    """Return a module's source, and the files of its own package that it imports."""
    source = file.read_bytes()
    imported = []
    for dots, module, names in _RELATIVE_IMPORT.findall(source):
        place = file.parents[len(dots) - 1].joinpath(*module.decode().split("."))
        if place.is_dir():
            imported += [place / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
        else:
            imported.append(place.with_suffix(".py"))
    return source, [other for other in imported if other.exists()]


@cache
def _digest(file: Path) -> str:
    """Hash a module and all that it imports, which is all that its kernels can bake in."""
    files = [file]
    digest = hashlib.sha256()
    for reached in files:
        source, imported = _read_module(reached)
        digest.update(source)
        files += [other for other in dict.fromkeys(imported) if other not in files]
    return digest.hexdigest()[:12]


def _with_cache(compiler: Any, function: Callable[..., Any]) -> Any:
    try:
        # Numba watches only the function's own file; a new name stands for a change in any other.
        digest = _digest(Path(function.__code__.co_filename))
        function.__qualname__ = f"{function.__name__}_{digest}"
        # Numba has no public way to give a function another cache.
        compiler._cache = _ForgivingCache(function)  # noqa: SLF001
    except (RuntimeError, OSError):
        _log.info("Compiling for this CPU; set NUMBA_CACHE_DIR to a writable folder to keep it.")
    return compiler


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It must import what it uses by relative imports."""
    return _with_cache(numba.njit(function, nogil=True, error_model="numpy"), function)


def compiled_for(function: Any, *arguments: Any) -> Callable[..., Any]:
    """Return a kernel's code for these arguments' types. It does not check those of a call."""
    return function.compile(tuple(map(function.typeof_pyval, arguments)))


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
