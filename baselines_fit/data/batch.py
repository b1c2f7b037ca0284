"""The one form that rows take, from a public call down to an engine or a failure's record."""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..checks import Array

_CHUNK_VALUES = 2**18


class AllBut:
    """The numbers below ``count`` without a few, in memory that does not grow with ``count``."""

    def __init__(self, count: int, left_out: Array) -> None:
        self._length = count - len(left_out)
        # For each number that is left out, this counts the kept ones below it.
        self._kept_before = left_out - np.arange(len(left_out))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, positions: slice | Array) -> Array:
        if isinstance(positions, slice):
            positions = np.arange(*positions.indices(self._length))
        return positions + np.searchsorted(self._kept_before, positions, side="right")


class Batch:
    """Named columns, which are arrays with one row for each step or sample.

    ``index`` numbers the rows of the columns that the batch consists of. So selecting rows copies
    nothing, and a memory-mapped file is read only when ``batch[name]`` asks for it.

    A caller's batch may also say how its inputs were rounded, as a relative error, and have
    ``locate``, which says where in the caller's arguments a bad row went wrong.
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        index: range | AllBut | Array | None = None,
        *,
        rounding: float = 0.0,
        locate: Callable[[int], str] | None = None,
    ) -> None:
        self.columns = columns
        self.index = range(len(next(iter(columns.values())))) if index is None else index
        self.rounding = rounding
        self.locate = locate

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, name: str) -> Array:
        column = self.columns[name]
        if isinstance(self.index, range):
            return column[self.index.start : self.index.stop]
        if isinstance(column, np.ndarray) and column.flags.c_contiguous:
            return column.take(self.index[:], 0)  # This is faster, but would copy other arrays.
        return column[self.index[:]]

    def numbers(self) -> Array:
        """Return the index as an array."""
        index = self.index
        return np.arange(index.start, index.stop) if isinstance(index, range) else index[:]

    def select(self, positions: slice | Array) -> "Batch":
        """Return some of the rows, by their positions in the batch."""
        index: Any = self.index
        if isinstance(index, range) and not isinstance(positions, slice):
            return Batch(self.columns, positions + index.start if index.start else positions)
        return Batch(self.columns, index[positions])

    def with_columns(self, **columns: Any) -> "Batch":
        """Read the rows into columns of their own, and add or replace these."""
        kept = {name: self[name] for name in self.columns if name not in columns}
        return Batch(kept | columns)

    @property
    def chunk_rows(self) -> int:
        width = sum(math.prod(a.shape[1:]) for a in self.columns.values() if a.ndim > 1)
        return max(1, _CHUNK_VALUES // max(width, 1))

    def chunks(self, rows: int | None = None) -> Iterator["Batch"]:
        """Yield a few rows at a time, so that what is computed from them takes bounded memory."""
        rows = rows or self.chunk_rows
        for start in range(0, len(self), rows):
            yield self.select(slice(start, start + rows))
            for column in self.columns.values():
                _release_pages(column)

    def finite(self) -> Array:
        """Say whether each row is finite in all the columns."""
        finite = np.ones(len(self), bool)
        for name, column in self.columns.items():
            if column.dtype.kind == "f":
                cells = np.isfinite(self[name])
                if not cells.all():  # This is far quicker than a test of each row.
                    finite &= cells.reshape(len(finite), -1).all(axis=1)
        return finite

    def describe(self, number: int) -> str:
        """Say where this row of the columns is not finite."""
        for name, column in self.columns.items():
            for place in np.argwhere(~np.isfinite(column[number : number + 1])):
                where = f"row {number}" + (f", column {place[1]}" if column.ndim == 2 else "")
                return f"{name} has {column[number][*place[1:]]} at {where}"
        return f"row {number} is not valid"


def joined(batches: Sequence[Batch]) -> Batch:
    """Lay batches end to end, with the columns that they share.

    An empty batch is left out, so that neither its columns nor its dtypes count.
    """
    filled = [batch for batch in batches if len(batch)] or batches[-1:]
    if len(filled) == 1:
        return filled[0]
    names = [name for name in filled[0].columns if all(name in b.columns for b in filled)]
    return Batch({name: np.concatenate([batch[name] for batch in filled]) for name in names})


def rounding_of(dtype: np.dtype) -> float:
    """Return the relative rounding of values in this dtype, once they are read as float64."""
    is_narrow_float = dtype.kind == "f" and dtype.itemsize < 8
    return float(np.finfo(dtype if is_narrow_float else np.float64).eps)


def _release_pages(array: Any) -> None:
    """Hand a mapped file's pages back to the page cache, or the process would grow with it."""
    mode = "c"  # Copy-on-write pages may hold the caller's changes.
    while isinstance(array, np.ndarray):
        mode = getattr(array, "mode", None) or mode
        array = array.base
    if isinstance(array, mmap.mmap) and mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)
