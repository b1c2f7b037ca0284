"""From paths to the rows that a baseline's learner sees."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ..checks import Array, frozen
from ..compiling.deferred import deferred_kernel
from ..data.batch import Batch, rounding_of
from ..data.path import Path, entry, path_number, series, steps_of
from ..envs import spaces


@deferred_kernel
def _widen(bits: Array, table: Array, out: Array) -> None:
    """Look up float16 rows, given as their bits. NumPy converts them several times slower."""
    for row in range(bits.shape[0]):
        for column in range(bits.shape[1]):
            out[row, column] = table[bits[row, column]]


@cache
def _every_float16() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@dataclass(frozen=True)
class Features:
    """A row is the last ``window`` flat observations, then the step number if it is used."""

    space: spaces.Space | None  # None ignores the observations.
    uses_step: bool = False
    window: int = 1

    @cached_property
    def observed(self) -> int:
        """The number of columns that come from observations."""
        return 0 if self.space is None else self.window * spaces.width_of(self.space)

    @property
    def width(self) -> int:
        return self.observed + 1 if self.uses_step else self.observed

    def of_path(self, path: Path, name: str = "path") -> Array:
        observations = self._observations(path, name)
        if not self.uses_step:
            return observations
        return self._join([observations], [steps_of(path, name, len(observations))])

    def batch(self, paths: list[Path]) -> Batch:
        """Return the paths' rows end to end as ``xs``, and their returns as ``ys``."""
        observations = []
        steps = []
        returns = []
        for number, path in enumerate(paths):
            name = f"paths[{number}]"
            own = self._observations(path, name)
            observations.append(own)
            returns.append(series(path, "returns", name, len(own)))
            if self.uses_step:
                steps.append(steps_of(path, name, len(own)))
        xs = self._join(observations, steps) if paths else np.zeros((0, self.width))
        ys = np.concatenate(returns or [np.zeros(0)])[:, None]

        def locate(row: int) -> str:
            number = path_number(list(map(len, returns)), row)
            return self._origin(paths[number], number, observations[number])

        dtypes = {part.dtype for part in observations if len(part)}
        rounding = max(map(rounding_of, dtypes), default=0.0)
        return Batch({"xs": xs, "ys": ys}, rounding=rounding, locate=locate)

    def _observations(self, path: Path, name: str) -> Array:
        if self.space is None:
            key = next((key for key in ("rewards", "returns") if key in path), "observations")
            return np.zeros((len(entry(path, key, name)), 0))
        given = entry(path, "observations", name)
        flat = spaces.flatten(self.space, given, f"{name}['observations']", (self.observed,))
        if flat.shape[1] == self.observed:
            return flat
        if "rewards" not in path and (np.diff(steps_of(path, name, len(flat))) != 1).any():
            raise ValueError(
                f"{name} is not one episode in order, so num_seq_inputs cannot make its windows; "
                f"give rows that are already {self.observed} wide"
            )
        # Before a path's start, its first observation is repeated.
        offsets = np.arange(1 - self.window, 1)
        recent = np.maximum(np.arange(len(flat))[:, None] + offsets, 0)
        return flat[recent].reshape(len(flat), self.observed)

    def _join(self, observations: list[Array], steps: list[Array]) -> Array:
        dtype = np.result_type(*{part.dtype for part in observations})
        if self.uses_step or dtype == np.float16:  # NumPy computes slowly in float16.
            dtype = np.result_type(dtype, np.float32)
        elif len(observations) == 1:
            return observations[0]
        xs = np.empty((sum(map(len, observations)), self.width), dtype)
        if all(part.dtype == np.float16 for part in observations):
            start = 0
            for part in observations:
                bits = frozen(np.ascontiguousarray(part)).view(np.uint16)
                _widen(bits, _every_float16(), xs[start : start + len(part)])
                start += len(part)
        else:
            np.concatenate(observations, out=xs[:, : self.observed])
        if self.uses_step:
            xs[:, -1] = np.concatenate(steps)
        return xs

    def _origin(self, path: Path, number: int, observations: Array) -> str:
        """Where a path's trouble began: a bad return usually comes from a later reward."""
        suspects = {"observations": observations}
        for key in ("rewards", "steps", "returns"):
            if key in path:
                suspects[key] = np.asarray(path[key], np.float64)
        for key, values in suspects.items():
            cells = np.argwhere(~np.isfinite(values))
            if len(cells):
                # A bad return spreads backwards, so the last one is its origin.
                cell = tuple(cells[-1] if key == "returns" else cells[0])
                column = f", column {cell[1]}" if key == "observations" else ""
                return f"{key} has {values[cell]} in path {number} at step {cell[0]}{column}"
        return f"path {number} overflows"
