"""A logger's current row, which several threads and models may fill."""

import itertools
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from .cells import Cell


class Row:
    """The cells so far, with the thread and the model that each key comes from."""

    def __init__(self, cells: dict[str, Cell], prefix: str = "") -> None:
        self.cells = cells
        self._prefixes = {threading.main_thread(): prefix}
        self._threads: dict[str, threading.Thread] = {}
        self._models: dict[str, weakref.ref[object]] = {}  # Each prefix's owner in this row.
        # A model that has shared a row with another of its name keeps its number from then on.
        self._numbers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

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

    def claim(
        self, name: str | None, figures: Mapping[str, float], model: object, is_kept: bool
    ) -> dict[str, float]:
        """Return a model's figures under their keys, which no other model has in this row.

        Unless the row ``is_kept``, a model that is gone leaves its keys to the next.
        """
        for number in itertools.count(self._numbers.get(model, 1)):
            own = name if number == 1 else f"{name or 'model'}{number}"
            prefix = f"{own}_" if own else ""
            reference = self._models.get(self.prefix + prefix)
            owner = reference and reference()
            # Another thread's row is written before its keys are recorded again.
            is_written = is_kept and self.is_another_threads(f"{self.prefix}{prefix}FitTime")
            if reference is None or owner is model or is_written or (owner is None and not is_kept):
                break
        self._numbers[model] = number
        self._models[self.prefix + prefix] = weakref.ref(model)

        claimed = {prefix + key: figure for key, figure in figures.items()}
        for key, figure in claimed.items() if owner is model else ():
            earlier = self.cells.get(self.prefix + key)
            if isinstance(earlier, int | float) and key.endswith("RolledBack"):
                claimed[key] = earlier + figure
            elif isinstance(earlier, int | float) and key.endswith(("MaxAbs", "ValueBound")):
                claimed[key] = float(np.fmax(earlier, figure))
        return claimed

    def clear(self) -> None:
        self.cells = {}
        self._threads = {}
        self._models = {}
