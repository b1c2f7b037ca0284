"""What one call of a critic leaves for the reading of the next. Each rank has its own."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...checks import Array
from ...optimizers.context import State
from ...storage.state_dicts import checked_state, prefixed, under
from ..episodes import Episodes
from .order import LastRow, no_last_row

CARRY = "carry."


class Carry(NamedTuple):
    last_row: LastRow
    episodes: Episodes = Episodes()

    def entries(self) -> State:
        return prefixed(CARRY, self.last_row._asdict() | self.episodes._asdict())

    def past(self, dropped: "Carry") -> "Carry":
        """After a batch that was rolled back, the next must still know of the resets to come."""
        return dropped if dropped.last_row.ended.any() else self

    def restored(self, entries: Mapping[str, Array]) -> "Carry":
        """Take a memory's entries. Those that it lacks are as before the first call."""
        given = under(CARRY, entries)
        shape = np.size(given.get("ended", ())), self.last_row.next_observations.shape[1]
        template = no_last_row(*shape)._asdict() | Episodes()._asdict()
        given = template | given
        template["next_observations"] = np.empty(shape, given["next_observations"].dtype)
        template["unfinished"] = np.empty(given["unfinished"].size, np.int64)
        prefix = f"own.{CARRY}"
        arrays = under(prefix, checked_state(prefixed(prefix, given), prefixed(prefix, template)))
        last_row = LastRow(**{name: arrays.pop(name) for name in LastRow._fields})
        return Carry(last_row, Episodes(**arrays))


def no_carry(width: int) -> Carry:
    return Carry(no_last_row(0, width))
