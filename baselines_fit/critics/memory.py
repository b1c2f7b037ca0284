"""All that one rank of a critic keeps from call to call, beside the state that the ranks share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import checks
from ..baselines.episodes import Episodes
from ..checks import Array
from ..data.batch import Batch
from ..optimizers.context import State
from ..storage.state_dicts import checked_state, prefixed, under
from .order import Carry, LastRow, no_last_row
from .replay import Replay
from .replay_buffer import ReplayBuffer, recalled, stored
from .transitions import SAMPLING


class Memory(NamedTuple):
    buffer: ReplayBuffer
    carry: Carry
    # The `Critic` keeps a batch that is too small to fit here, since it may not be replayed. The
    # `QCritic` keeps single steps that it has yet to read, in the order of their calls.
    pending: Batch | None = None
    # The `QCritic` has an empty array for each part of an observation, to give it its dtype.
    dtypes: tuple[Array, ...] = ()
    replay: Replay = Replay()  # This is not saved, and a restore leaves it as it is.

    def replaying(self, **changes: Any) -> "Memory":
        """Return the memory with these fields of its `Replay` changed."""
        return self._replace(replay=replace(self.replay, **changes))

    @classmethod
    def empty(cls, template: Batch, capacity: int) -> "Memory":
        width = template["observations"].shape[1]
        return cls(ReplayBuffer(template, capacity), Carry(no_last_row(0, width)))

    def entries(self) -> State:
        carry = self.carry.last_row._asdict() | self.carry.episodes._asdict()
        del carry["valid"]  # A restored critic's environments may have begun anew.
        return {
            **self.buffer.entries(),
            **prefixed("carry.", carry),
            **prefixed("pending.", stored(self.pending) if self.pending else {}),
            **{f"dtype.{number}": array for number, array in enumerate(self.dtypes)},
        }

    def restored(self, entries: Mapping[str, Any]) -> "Memory":
        """Entries that are absent, as all are in a failure's record, are as in a new critic."""
        given = {name: checks.numeric(f"state['own.{name}']", a) for name, a in entries.items()}
        template = self._template(given)
        blank = {
            name: np.zeros_like(a) for name, a in template.items() if a.size == 0 or a.ndim == 0
        }
        own = checked_state(prefixed("own.", blank | given), prefixed("own.", template))
        arrays = under("own.", own)

        carry, pending = under("carry.", arrays), under("pending.", arrays)
        episodes = Episodes(*map(carry.pop, Episodes._fields))
        last_row = LastRow(**carry, valid=np.zeros_like(carry["ended"]))
        return Memory(
            self.buffer.restored(arrays),
            Carry(last_row, episodes),
            recalled(pending) if pending else None,
            tuple(under("dtype.", arrays).values()),
            self.replay,
        )

    def _template(self, given: State) -> State:
        """Return entries of the shapes that these must have. Lengths vary, but must agree."""
        template = dict(Memory.empty(self.buffer.template, 1).entries())
        if under("pending.", given):
            template |= prefixed("pending.", stored(self.buffer.template))
        template |= {name: a[:0] for name, a in given.items() if SAMPLING in name and a.ndim}
        template |= {f"dtype.{n}": np.zeros(0) for n in range(len(under("dtype.", given)))}

        def length(name: str) -> int:
            store, _, column = name.partition(".")
            if store in ("steps", "pending"):
                flags = given.get(f"{store}.leads_elsewhere", np.zeros(0))
                return (
                    int(np.count_nonzero(flags)) if column == "other_observations" else flags.size
                )
            is_of_last_row = store == "carry" and column in LastRow._fields
            return np.size(given.get("carry.ended" if is_of_last_row else name, ()))

        def sized(name: str, like: Array) -> Array:
            dtype = given.get(name, like).dtype if like.dtype.kind == "f" else like.dtype
            return np.empty((length(name), *like.shape[1:]) if like.ndim else (), dtype)

        return {name: sized(name, like) for name, like in template.items()}
