"""One batch of rows, normalised for an engine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..checks import Array
from ..engines.aligned import aligned_matrix
from ..engines.base import Block, InputScaling
from ..engines.inputs import readable_images, readable_in_place
from ..stats.normalization import Normalization, normalize_into
from .rows import Rows

_LEAST_IMAGES = 256  # A part with fewer would not repay the packing of the weights.


@dataclass(frozen=True)
class Batch:
    """The `Source` of a regression.

    A resident batch is normalised once. Any other is normalised again, in parts, at each use.
    ``images`` stay raw, and are resident only if the engine can read them where they lie.
    """

    rows: Rows
    constants: Normalization
    clip: float | None
    dtype: str
    mean_weight: float  # Weights are divided by it, so their scale cannot overflow float32.
    resident: bool
    images: bool

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def whole(self) -> Block | None:
        if self.images and not (
            isinstance(self.rows.index, range) and readable_in_place(self.rows.xs)
        ):
            return None
        return self.take(slice(None)) if self.resident else None

    @property
    def part_rows(self) -> int:
        """How many rows of a batch that is not resident to hold at once."""
        return max(4 * self.rows.chunk_rows, _LEAST_IMAGES if self.images else 1)

    def blocks(self) -> Iterator[Block]:
        if self.whole is not None:
            yield self.whole
        else:
            for start in range(0, len(self), self.part_rows):
                yield self.take(slice(start, start + self.part_rows))

    def take(self, positions: slice | Array) -> Block:
        rows = self.rows.select(positions)
        constants = self.constants
        scaling = InputScaling(constants.x_mean, constants.x_std, self.clip)
        if self.images:
            x = readable_images(rows.take(rows.xs))
            rows = replace(rows, xs=rows.xs[:, :0])
        else:
            x = aligned_matrix(len(rows), rows.xs.shape[1], self.dtype)
        y = aligned_matrix(len(rows), rows.ys.shape[1], self.dtype)
        weights = None if rows.weights is None else np.empty(len(rows), self.dtype)
        for span, chunk in zip(rows.spans(), rows.chunks(), strict=True):
            if not self.images:
                normalize_into(x[span], chunk.xs, *scaling)
            normalize_into(y[span], chunk.ys, constants.y_mean, constants.y_std, None)
            if weights is not None and chunk.weights is not None:
                weights[span] = chunk.weights / self.mean_weight
        return Block(x=x, y=y, weights=weights, scaling=scaling if self.images else None)
