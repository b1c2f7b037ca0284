"""Writes to files that either happen in full or leave the file as it was."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def atomic_write(file: Path) -> Iterator[IO[bytes]]:
    """Give a stream whose bytes replace the file, and are flushed to disk, when the block ends.

    However the process ends, the file has either its old content or all of the new.
    """
    if file.exists() and not file.is_file():  # Such as /dev/null, which a draft would replace.
        raise ValueError(f"{file} is a folder or a device, and not a file that can be written")
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with naming(file, draft), draft.open("xb") as stream:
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
    with naming(file), file.open("ab", buffering=0) as stream:
        written = 0
        try:
            while written < len(data):
                written += stream.write(data[written:])
        except OSError:
            # With nothing written, the end of the file may by now be another writer's.
            if written:
                with suppress(OSError):
                    stream.truncate(stream.tell() - written)
            raise


@contextmanager
def naming(file: Path, draft: Path | None = None) -> Iterator[None]:
    """Make an error of writing, such as a full disk's, name the file. By itself it names none."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(draft)):
            error.filename = str(file)
        raise
