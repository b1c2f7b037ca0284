"""A command replaces a file only if that command made it."""

import re
from pathlib import Path

from ..storage.files import MARK

# What each kind of output has near one of its ends.
PLOT = VIDEO = re.compile(re.escape(MARK).encode())
ROLLOUTS = re.compile(re.escape(f"{MARK}.npy").encode())
ONNX = re.compile(rb"\A\x08.\x12\x0dbaselines-fit", re.DOTALL)  # It is the producer's name.
_END_BYTES = 2**16


def predictions_like(table: bytes) -> re.Pattern[bytes]:
    """Return the sign of predictions for the same targets, which is their header."""
    header = table.partition(b"\n")[0].removesuffix(b",log_likelihood")
    return re.compile(rb"\A%b(,log_likelihood)?\n" % re.escape(header))


def require_replaceable(file: Path, sign: re.Pattern[bytes]) -> None:
    """Raise if the file holds something, and lacks the sign of an earlier output of this kind."""
    if not file.exists():
        return
    if file.is_file():
        with file.open("rb") as stream:
            ends = stream.read(_END_BYTES)
            stream.seek(max(len(ends), file.stat().st_size - _END_BYTES))
            ends += stream.read()
        if not ends or sign.search(ends):
            return
    raise ValueError(
        f"{file} exists, and this command did not make it; delete it, or choose another name"
    )
