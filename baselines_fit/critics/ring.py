"""A ring buffer of rows, which is written in place and yet can be rolled back."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..checks import Array
from ..data.batch import Batch


@dataclass(frozen=True)
class Ring:
    """The latest rows, which begin at place ``start`` of the arrays and wrap around their end.

    An addition gives a new ring that shares the arrays, and writes only to places that this one
    does not use. So to roll it back is to keep this ring, which stays whole until the new one is
    added to in turn.
    """

    arrays: dict[str, Array] = field(default_factory=dict)
    size: int = 0
    start: int = 0
    rows: int = 0

    def parts(self) -> list[Batch]:
        """Return the rows from the oldest on, as the views before and after the arrays' end."""
        stop = self.start + self.rows
        spans = [range(self.start, min(stop, self.size)), range(stop - self.size)]
        return [Batch(self.arrays, span) for span in spans if span]

    def places(self, positions: Array) -> Array:
        """Return where rows lie in the arrays, by their positions from the oldest on."""
        return (self.start + positions) % self.size

    def last(self, rows: int) -> "Ring":
        """Return the latest rows. Adding to them would overwrite this ring's earlier ones."""
        dropped = max(0, self.rows - rows)
        return replace(
            self, start=(self.start + dropped) % max(self.size, 1), rows=self.rows - dropped
        )

    def added(self, batch: Batch, capacity: int) -> "Ring":
        """Return the last ``capacity`` of these rows and the batch's, which has their columns."""
        if len(batch) == 0:
            return self
        batch = batch.select(slice(-capacity, None))
        dtypes = {
            name: np.result_type(column, self.arrays.get(name, column))
            for name, column in batch.columns.items()
        }
        needed = self.rows + len(batch)
        if needed <= self.size and all(self.arrays[name].dtype == dtypes[name] for name in dtypes):
            arrays, size, start = self.arrays, self.size, self.start
            place, incoming = start + self.rows, [batch]
        else:
            # The arrays double as they fill, up to the capacity and room for one addition.
            # A first batch may be a whole restored memory, and says nothing of later ones.
            wanted = min(2 * needed, capacity + len(batch)) if self.rows else needed
            size = max(needed, wanted, self.size)
            arrays = {
                name: np.empty((size, *column.shape[1:]), dtypes[name])
                for name, column in batch.columns.items()
            }
            start, place, incoming = 0, 0, [*self.parts(), batch]
        for part in incoming:
            places = np.arange(place, place + len(part)) % size
            for name, array in arrays.items():
                array[places] = part[name]
            place += len(part)
        dropped = max(0, needed - capacity)
        return Ring(arrays, size, (start + dropped) % size, needed - dropped)
