"""What a command says on standard error: one line for each warning, in plain text."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..checks import printable
from ..errors import NonFiniteWarning

_COLOURED = re.compile(r"\x1b\[[\d;]*m(?:WARN: |ERROR: )?")


def say(kind: str, message: object) -> None:
    with suppress(OSError):  # A run must not end because nobody reads its warnings.
        print(f"baselines-fit: {kind}: {printable(message)}", file=sys.stderr)


def is_gymnasiums(warning: object) -> bool:
    return _COLOURED.match(str(warning)) is not None


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Say each warning once, though every environment may give it. Each failure is said."""
    said: set[str] = set()

    def show(message: object, category: type[Warning], *_: object, **__: object) -> None:
        text = _COLOURED.sub("", str(message)) if is_gymnasiums(message) else str(message)
        if issubclass(category, NonFiniteWarning):
            say("warning", text)
        elif text not in said:
            said.add(text)
            say("warning", text)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("always", NonFiniteWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield
