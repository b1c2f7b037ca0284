"""Writes and reads .npz files. The reader trusts nothing in them."""

import io
import math
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from .atomic import atomic_write

PathLike = str | os.PathLike[str]
MAX_BYTES = 8 * 2**30
MARK = "Made by baselines-fit"  # Plots and videos have it, so that a command knows its own.
_INDEX_ENTRY = b"PK\x01\x02"  # Each entry of a zip archive's index begins with this.
# NumPy parses an array's header as Python, so a damaged one can raise as bad code does.
_BAD_HEADER = (TokenError, SyntaxError, TypeError)
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    OSError,
    ValueError,
    *_BAD_HEADER,
)
# In Python 3.11.7, among others, two threads that parse at once can get a SystemError.
_parsing = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
    )


class NewerFormatError(ValueError):
    """The file is whole, but from a later release."""


class OverLimitError(ValueError):
    """The file declares more data than was allowed."""


class _Header(NamedTuple):
    """What an archive declares about one of its arrays. The size is in bytes."""

    member: zipfile.ZipInfo
    name: str
    dtype: np.dtype
    size: int


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {value!r}")
    return Path(value).expanduser()


def write_npz(file: Path, arrays: Mapping[str, Any], *, compress: bool = False) -> None:
    with atomic_write(file) as stream:
        _write_arrays(stream, arrays, zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED)


def pack(arrays: Mapping[str, Any]) -> bytes:
    """Turn arrays into bytes, to send to another rank."""
    stream = io.BytesIO()
    _write_arrays(stream, arrays, zipfile.ZIP_STORED)
    return stream.getvalue()


def unpack(data: bytes) -> dict[str, Array]:
    with _parsing:
        return dict(np.load(io.BytesIO(data), allow_pickle=False))


def _write_arrays(stream: IO[bytes], arrays: Mapping[str, Any], method: int) -> None:
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_npz(file: Path, max_bytes: int = MAX_BYTES) -> dict[str, Array]:
    """Return every array in the file. All sizes are checked before any array is allocated."""
    max_bytes = checks.integer("max_bytes", max_bytes)
    with file.open("rb") as stream:
        if stream.read(2) != b"PK":
            what = "not an .npz file" if stream.tell() else "empty"
            raise ValueError(f"{file} is {what}; expected an archive as numpy.savez writes it")
        with _damage_reported(file):
            archive = zipfile.ZipFile(stream)
            _check_index(archive)
            members = [info for info in archive.infolist() if _is_array(info.filename)]
            headers = [_read_header(archive, member) for member in members]
        _check_headers(file, headers, max_bytes)
        with _damage_reported(file):
            return {header.name: _read_array(archive, header) for header in headers}


def _check_index(archive: zipfile.ZipFile) -> None:
    """The index has no checksum, and damage to it can hide an array that is optional."""
    for member in archive.infolist():
        archive.open(member).close()  # This compares its name with the one before its data.
        if _INDEX_ENTRY in member.comment:
            raise EOFError(f"its index is garbled after {member.filename!r}")


def _is_array(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def _read_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> _Header:
    with _parsing, archive.open(member) as data:
        if np.lib.format.read_magic(data) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(data)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(data)
    size = math.prod(shape) * max(dtype.itemsize, 1)
    return _Header(member, member.filename.removesuffix(".npy"), dtype, size)


def _check_headers(file: Path, headers: list[_Header], max_bytes: int) -> None:
    if not headers:
        raise ValueError(f"{file} is a zip archive with no NumPy arrays in it")
    for header in headers:
        if header.dtype.hasobject:
            raise ValueError(
                f"{file}: {header.name!r} is a pickled array, which is never loaded "
                "because it could run code; save it as a plain array of numbers"
            )
    require_within(file, sum(header.size for header in headers), max_bytes)


def require_within(file: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise OverLimitError(
            f"{file} declares {size:,} bytes of data, over the limit of {max_bytes:,}; "
            "raise it with --max-bytes (max_bytes in Python)"
        )


def _read_array(archive: zipfile.ZipFile, header: _Header) -> Array:
    if not 0 <= header.size <= header.member.file_size:
        raise EOFError(f"{header.name!r} holds less data than it declares")
    with _parsing, archive.open(header.member) as data:
        array = np.lib.format.read_array(data, allow_pickle=False)
        if data.read(1):  # The checksum is compared only once the last byte has been read.
            raise EOFError(f"{header.name!r} holds more data than it declares")
    return array


@contextmanager
def _damage_reported(file: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from None


def check_version(file: Path, arrays: Mapping[str, Array], newest: int) -> None:
    """Refuse a file whose format is past ``newest``. A file with no version is of the first."""
    version = arrays.get("format_version", np.array(1))
    if version.size != 1 or version.dtype.kind not in "iu" or version.item() < 1:
        raise ValueError(f"{file}: format_version must be one positive integer, got {version!r}")
    if version.item() > newest:
        raise NewerFormatError(
            f"{file} has format version {version.item()}, and this release reads up to version "
            f"{newest}; upgrade baselines-fit to open it"
        )
