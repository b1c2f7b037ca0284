"""Atomic writes, and a reader of .npz files that trusts nothing in them."""

import io
import math
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from .. import checks
from ..checks import Array

PathLike = str | os.PathLike[str]
MAX_BYTES = 8 * 2**30
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError, TokenError)


class NewerFormatError(ValueError):
    """The file is whole, but from a later release."""


class OverLimitError(ValueError):
    """The file declares more data than was allowed."""


def as_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {value!r}")
    return Path(value).expanduser()


@contextmanager
def atomic_write(file: Path) -> Iterator[IO[bytes]]:
    """The file has its old content or all the new, flushed to disk, whenever the process ends."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # Not every system can flush a folder.
        folder = os.open(file.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def append_whole(file: Path, data: bytes) -> None:
    """Append all of the data or, as on a full disk, none of it."""
    with file.open("ab", buffering=0) as stream:
        size, written = stream.tell(), 0
        try:
            while written < len(data):
                written += stream.write(data[written:])
        except OSError:
            with suppress(OSError):
                stream.truncate(size)
            raise


def write_npz(file: Path, arrays: Mapping[str, Any], *, compress: bool = False) -> None:
    with atomic_write(file) as stream:
        _write_arrays(stream, arrays, zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED)


def pack(arrays: Mapping[str, Any]) -> bytes:
    """Arrays as bytes, to send to another rank."""
    _write_arrays(stream := io.BytesIO(), arrays, zipfile.ZIP_STORED)
    return stream.getvalue()


def unpack(data: bytes) -> dict[str, Array]:
    return dict(np.load(io.BytesIO(data), allow_pickle=False))


def _write_arrays(stream: IO[bytes], arrays: Mapping[str, Any], method: int) -> None:
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_npz(file: Path, max_bytes: int = MAX_BYTES) -> dict[str, Array]:
    """Every array in the file. All sizes are checked before any is allocated."""
    max_bytes = checks.integer("max_bytes", max_bytes)
    with file.open("rb") as stream:
        if stream.read(2) != b"PK":
            what = "not an .npz file" if stream.tell() else "empty"
            raise ValueError(f"{file} is {what}; expected an archive as numpy.savez writes it")
        with _damage_reported(file):
            archive = zipfile.ZipFile(stream)
            members = [m for m in archive.infolist() if _is_array(m.filename)]
            headers = [_header(archive, member) for member in members]
        if not members:
            raise ValueError(f"{file} is a zip archive with no NumPy arrays in it")
        for member, (_, dtype) in zip(members, headers, strict=True):
            if dtype.hasobject:
                raise ValueError(
                    f"{file}: {member.filename[:-4]!r} is a pickled array, which is never loaded "
                    "because it could run code; save it as a plain array of numbers"
                )
        sizes = [size for size, _ in headers]
        if sum(sizes) > max_bytes:
            raise OverLimitError(
                f"{file} declares {sum(sizes):,} bytes of data, over the limit of {max_bytes:,}; "
                "raise it with --max-bytes (max_bytes in Python)"
            )
        arrays = {}
        with _damage_reported(file):
            for member, size in zip(members, sizes, strict=True):
                if not 0 <= size <= member.file_size:
                    raise EOFError(f"{member.filename[:-4]!r} holds less data than it declares")
                with archive.open(member) as data:
                    arrays[member.filename[:-4]] = np.lib.format.read_array(
                        data, allow_pickle=False
                    )
        return arrays


def _is_array(name: str) -> bool:
    return name.endswith(".npy") and not name.startswith("__MACOSX/")


def _header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, np.dtype]:
    with archive.open(member) as data:
        formats = np.lib.format
        old = formats.read_magic(data) == (1, 0)
        shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
            data
        )
    return math.prod(shape) * max(dtype.itemsize, 1), dtype


@contextmanager
def _damage_reported(file: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from None


def check_version(file: Path, arrays: Mapping[str, Array], newest: int) -> None:
    """A file with no version is of the first format."""
    version = arrays.get("format_version", np.array(1))
    if version.size != 1 or version.dtype.kind not in "iu" or version.item() < 1:
        raise ValueError(f"{file}: format_version must be one positive integer, got {version!r}")
    if version.item() > newest:
        raise NewerFormatError(
            f"{file} has format version {version.item()}, and this release reads up to version "
            f"{newest}; upgrade baselines-fit to open it"
        )
