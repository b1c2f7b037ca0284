"""A selection of the caller's rows, read in chunks so that nothing is copied whole."""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..parallel.group import Group
from ..stats.moments import Moments, column_moments

_CHUNK_VALUES = 2**18


class Chunk(NamedTuple):
    xs: Array
    ys: Array
    weights: Array | None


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


@dataclass(frozen=True)
class Rows:
    """``index`` numbers the selected rows of the arrays, which are matrices in any real dtype."""

    xs: Array
    ys: Array
    weights: Array | None
    index: range | AllBut | Array
    epsilon: float  # This is the relative rounding of the inputs in the caller's dtype.
    locate: Callable[[int], str] | None = None  # It says where a bad row came from.

    def __len__(self) -> int:
        return len(self.index)

    @property
    def chunk_rows(self) -> int:
        return max(1, _CHUNK_VALUES // (self.xs.shape[1] + self.ys.shape[1]))

    def numbers(self) -> Array:
        index = self.index
        return np.arange(index.start, index.stop) if isinstance(index, range) else index[:]

    def select(self, positions: slice | Array) -> "Rows":
        """Some of these rows, by their positions among them."""
        index: Any = self.index
        if isinstance(index, range) and not isinstance(positions, slice):
            return replace(self, index=positions + index.start)
        return replace(self, index=index[positions])

    def without(self, numbers: Array) -> "Rows":
        """All rows of the arrays but these, which are sorted."""
        return replace(self, index=AllBut(len(self.xs), numbers)) if len(numbers) else self

    def read(self) -> Chunk:
        weights = None if self.weights is None else self.take(self.weights).astype(np.float64)
        return Chunk(self.take(self.xs), self.take(self.ys), weights)

    def total_weight(self) -> float:
        if self.weights is None:
            return len(self)
        parts = (self.select(span).take(self.weights) for span in self.spans())
        return float(sum(part.sum(dtype=np.float64) for part in parts))

    def take(self, array: Array) -> Array:
        """The selected rows of one of the arrays."""
        _release_pages(array)
        if isinstance(self.index, range):
            return array[self.index.start : self.index.stop]
        # `take` is faster, but would first copy an array that is not in C order.
        return array.take(self.index[:], 0) if array.flags.c_contiguous else array[self.index[:]]

    def spans(self) -> Iterator[slice]:
        return (slice(i, i + self.chunk_rows) for i in range(0, len(self), self.chunk_rows))

    def chunks(self) -> Iterator[Chunk]:
        return (self.select(span).read() for span in self.spans())

    def moments(self, group: Group) -> tuple[Moments, Moments]:
        """Give the moments of the inputs and those of the targets, across the group."""
        width = self.xs.shape[1]
        mean, var, weight = column_moments(
            lambda: ((chunk[:2], chunk.weights) for chunk in self.chunks()),
            width + self.ys.shape[1],
            group,
        )
        of_inputs = Moments(mean[:width], var[:width], weight)
        of_targets = Moments(mean[width:], var[width:], weight)
        return of_inputs, of_targets

    def target_moments(self, group: Group) -> Moments:
        return replace(self, xs=self.xs[:, :0]).moments(group)[1]

    def average(self, values: Callable[[Chunk], Array], width: int, group: Group) -> Array:
        """The weighted mean across the group of a matrix that is computed chunk by chunk."""
        totals = np.zeros(width + 1)
        for chunk in self.chunks():
            weights = np.ones(len(chunk.xs)) if chunk.weights is None else chunk.weights
            totals += np.append(weights @ values(chunk), weights.sum())
        totals = group.allreduce(totals)
        return totals[:-1] / totals[-1]

    def screen(self) -> tuple[Array, Array]:
        """The numbers of the rows that are not finite, and of the others that weigh nothing."""
        bad = [np.zeros(0, np.int64)]
        weightless = [np.zeros(0, np.int64)]
        for span in self.spans():
            part = self.select(span)
            chunk = part.read()
            finite = finite_rows([array for array in chunk if array is not None])
            if not finite.all():
                bad.append(part.numbers()[~finite])
            if chunk.weights is not None:
                weightless.append(part.numbers()[finite & (chunk.weights == 0)])
        return np.concatenate(bad), np.concatenate(weightless)

    def describe(self, row: int) -> str:
        """Where the first non-finite value of a bad row is."""
        if self.locate is not None:
            return self.locate(row)
        name, _, *column = self.first_non_finite(row)
        if not column:
            return f"weights has a value that is not finite at row {row}"
        return f"{name} has {getattr(self, name)[row, column[0]]} at row {row}, column {column[0]}"

    def first_non_finite(self, row: int) -> tuple[Any, ...]:
        """The array's name and the place in it, for a bad row."""
        for name, array in (("xs", self.xs), ("ys", self.ys)):
            for column in np.flatnonzero(~np.isfinite(array[row])):
                return name, row, column
        return "weights", row


def finite_rows(arrays: Sequence[Array]) -> Array:
    """Whether each row is finite in all the arrays."""
    finite = np.ones(len(arrays[0]), bool)
    for array in arrays:
        if array.dtype.kind != "f":
            continue
        cells = np.isfinite(array)
        if not cells.all():  # This is far quicker than a test of each row, and usually enough.
            finite &= cells.reshape(len(array), -1).all(axis=1)
    return finite


def _release_pages(array: Any) -> None:
    """Hand a mapped file's pages back to the page cache, or the process would grow with it."""
    mode = "c"  # Copy-on-write pages may hold the caller's changes.
    while isinstance(array, np.ndarray):
        mode = getattr(array, "mode", None) or mode
        array = array.base
    if isinstance(array, mmap.mmap) and mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)


def rounding_of(dtype: np.dtype) -> float:
    """The relative rounding of values in this dtype, once they are read as float64."""
    is_narrow_float = dtype.kind == "f" and dtype.itemsize < 8
    return float(np.finfo(dtype if is_narrow_float else np.float64).eps)


def input_matrix(xs: Any, shape: tuple[int, ...]) -> Array:
    xs = checks.numeric("xs", xs)
    width = math.prod(shape)
    if xs.ndim == 2 and xs.shape[1] == width:
        return xs
    if xs.shape[1:] != shape and xs.shape != (0,):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"xs must have shape (N, {expected}), got {xs.shape}: the width is wrong")
    return xs.reshape(len(xs), width)


def target_matrix(ys: Any, rows: int, outputs: int) -> Array:
    ys = checks.numeric("ys", ys)
    if ys.ndim == 1 and (outputs == 1 or len(ys) == 0):
        ys = ys.reshape(len(ys), outputs)
    if ys.shape[1:] != (outputs,):
        raise ValueError(f"ys must have shape (N, {outputs}), got {ys.shape}: the width is wrong")
    if len(ys) != rows:
        raise ValueError(f"xs and ys must have the same length, got {rows} and {len(ys)} rows")
    return ys


def checked_rows(xs: Any, ys: Any, weights: Any, shape: tuple[int, ...], outputs: int) -> Rows:
    xs = input_matrix(xs, shape)
    ys = target_matrix(ys, len(xs), outputs)
    if weights is not None:
        weights = checks.numeric("weights", weights)
        if weights.shape != (len(xs),):
            raise ValueError(f"weights must have shape ({len(xs)},), got {weights.shape}")
        least = np.fmin.reduce(weights) if len(weights) else 0
        if -math.inf < least < 0:  # A weight that is not finite is a bad row, and no error.
            raise ValueError(f"weights must not be negative, got {least}")
    return Rows(xs, ys, weights, range(len(xs)), rounding_of(xs.dtype))
