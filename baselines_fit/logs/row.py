"""A logger's current row, which several threads and models may fill."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..errors import warn
from .cells import Cell


class Row:
    """The cells so far, with the thread and the model that each key comes from."""

    def __init__(self, cells: dict[str, Cell], prefix: str = "") -> None:
        self.cells = cells
        self._prefixes = {threading.main_thread(): prefix}
        self._threads: dict[str, threading.Thread] = {}
        self._models: dict[str, object] = {}
        self._overwritten: str | None = None  # This is the first key that two models claimed.

    @property
    def prefix(self) -> str:
        """A thread that has no prefix of its own has the main thread's, for which it may work."""
        of_main_thread = self._prefixes.get(threading.main_thread(), "")
        return self._prefixes.get(threading.current_thread(), of_main_thread)

    @contextmanager
    def prefixed(self, text: str) -> Iterator[None]:
        thread = threading.current_thread()
        outer = self._prefixes.get(thread, "")
        self._prefixes[thread] = outer + text
        try:
            yield
        finally:
            if outer:
                self._prefixes[thread] = outer
            else:
                self._prefixes.pop(thread, None)

    def put(self, key: str, cell: Cell) -> None:
        self.cells[key] = cell
        self._threads[key] = threading.current_thread()

    def is_another_threads(self, key: str) -> bool:
        return self._threads.get(key) not in (None, threading.current_thread())

    def claim(self, key: str, figure: float, model: object) -> float:
        """Return a model's figure, joined to its earlier one in this row if it may show a fault."""
        owner, earlier = self._models.get(key), self.cells.get(key)
        self._models[key] = model
        # Another thread's row is written before its keys are recorded again.
        is_ours = self._threads.get(key) is threading.current_thread()
        if is_ours and owner is not None and owner is not model:
            self._overwritten = self._overwritten or key
        if owner is not model or not isinstance(earlier, int | float):
            return figure
        if key.endswith("RolledBack"):
            return earlier + figure
        if key.endswith(("MaxAbs", "ValueBound")):
            return float(np.fmax(earlier, figure))
        return figure

    def warn_of_overwriting(self) -> None:
        key, self._overwritten = self._overwritten, None
        if key is not None:
            warn(
                f"two models logged {key} in one row, so the first one's figures are lost; "
                'set name to tell them apart, as in name="cost"'
            )

    def clear(self) -> None:
        self.cells = {}
        self._threads = {}
        self._overwritten = None
