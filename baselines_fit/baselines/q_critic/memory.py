"""The steps that an action-value critic replays. Each rank has its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ... import checks, limits
from ...batch import Batch, joined
from ...checks import Array, frozen
from ...deferred import deferred_kernel
from ...optimizers.context import State
from ...ring import Ring
from ...storage.state_dicts import prefixed, under
from ..critic.carry import Carry

SEGMENT_STEPS = 16
_RECENT_ROWS = 1024
_RECENT_SHARE = 0.25


def no_rows(observed: int, action_width: int) -> Batch:
    """Return the memory's columns. The others are as in a sweep, but for ``back``.

    That is the distance to the same environment's step before, which may be from an earlier call.
    """
    observations, flags = np.zeros((0, observed)), np.zeros(0, bool)
    columns = {
        "observations": observations,
        "actions": np.zeros((0, action_width)),
        "rewards": np.zeros((0, 1)),
        "next_observations": observations,
        "terminated": flags,
        "ends": flags,
        "back": np.zeros(0, np.int64),
    }
    return Batch(columns)


def require_room(rows: int, template: Batch) -> None:
    """Refuse a memory that would fill the machine hours into a run."""
    row_bytes = sum(a.itemsize * int(np.prod(a.shape[1:])) for a in template.columns.values())
    needed = 2 * rows * row_bytes  # Growing, saving and restoring each make a copy.
    limits.require_memory(f"a memory of {rows:,} steps", needed, "give a smaller memory")


@dataclass(frozen=True)
class ReplayMemory:
    """The latest steps. A step's *number* counts all that were added before it."""

    template: Batch
    capacity: int
    carry: Carry
    ring: Ring = field(default_factory=Ring)
    count: int = 0
    unseen: int = 0  # The last so many steps have not been fitted.
    latest: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # For each environment.
    notes: State = field(default_factory=dict)  # These give the observations' dtypes.
    # Of two memories with one lineage, the steps with the same number are the same.
    lineage: object = field(default_factory=object)

    @property
    def oldest(self) -> int:
        return self.count - self.ring.rows

    def added(self, steps: Batch, per_env: Array) -> "ReplayMemory":
        """Add steps that lie end to end, of which each environment has ``per_env``."""
        stops = self.count + np.cumsum(per_env)
        firsts = stops - per_env
        filled = per_env > 0
        latest = self.latest if len(self.latest) == len(per_env) else firsts - 1
        back = np.ones(len(steps), np.int64)
        back[firsts[filled] - self.count] = (firsts - latest)[filled]
        names = self.template.columns.keys() - {"back"}
        columns = {name: steps[name] if name in names else back for name in self.template.columns}
        ring = self.ring.added(Batch(columns), self.capacity)
        return replace(
            self,
            ring=ring,
            count=self.count + len(steps),
            unseen=min(self.unseen + len(steps), ring.rows),
            latest=np.where(filled, stops - 1, latest),
        )

    def steps(self, numbers: Array) -> Batch:
        """Return the steps with these numbers, which are read only as their columns are used."""
        if len(numbers) == 0:
            return self.template
        return Batch(self.ring.arrays, self.ring.places(numbers - self.oldest))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Draw steps' numbers: a quarter among the recent ones, and the rest among all."""
        recent = math.ceil(_RECENT_SHARE * count)
        # A log that comes in one call is all equally recent.
        ages = rng.integers(min(max(_RECENT_ROWS, self.unseen), self.ring.rows), size=recent)
        return self.count - 1 - np.append(ages, rng.integers(self.ring.rows, size=count - recent))

    def segments(self, rows: int, rng: np.random.Generator) -> Array:
        """Draw the numbers of so many steps, in runs from one environment.

        A run goes back from a drawn step, across episodes' ends and from the oldest step round to
        the newest. So the last steps of an episode come up as often as any other.
        """
        if rows == 0:
            return np.zeros(0, np.int64)
        ring = self.ring
        positions = np.empty((-(-rows // SEGMENT_STEPS), SEGMENT_STEPS), np.int64)
        positions[:, -1] = self.draw(len(positions), rng) - self.oldest
        _walk_back(positions, frozen(ring.arrays["back"]), ring.start, ring.rows)
        return self.oldest + positions.ravel()[-rows:]

    def since(self, number: int) -> "ReplayMemory":
        """Return this memory without the steps before this one."""
        return replace(self, ring=self.ring.last(self.count - number))

    def entries(self) -> State:
        rows = joined([self.template, *self.ring.parts()])
        counters = {"count": np.array(self.count), "unseen": np.array(self.unseen)}
        return {
            **prefixed("steps.", {name: rows[name] for name in rows.columns}),
            **prefixed("notes.", self.notes),
            **self.carry.entries(),
            **counters,
            "latest": self.latest,
        }

    def restored(self, entries: Mapping[str, Any]) -> "ReplayMemory":
        """A smaller memory takes the latest steps. A failure's record has no entries."""
        arrays = {name: checks.numeric(f"state['own.{name}']", a) for name, a in entries.items()}
        empty = ReplayMemory(self.template, self.capacity, self.carry.restored(arrays))
        if not arrays:
            return empty
        arrays |= empty.carry.entries()
        rows = arrays.get("steps.back", np.zeros(0)).size
        for name, like in empty.entries().items():
            shape = (rows, *like.shape[1:]) if name.startswith("steps.") else like.shape
            array = arrays.get(name)
            if array is not None and name == "latest":
                shape = (array.size,)
            if array is None or array.shape != shape or not np.isfinite(array).all():
                raise ValueError(f"state['own.{name}'] must be finite, and have the shape {shape}")
            if like.dtype.kind != "f":
                arrays[name] = array.astype(like.dtype)
        ring = Ring().added(Batch(under("steps.", arrays)), self.capacity)
        return replace(
            empty,
            ring=ring,
            count=max(int(arrays["count"]), rows),
            unseen=int(np.clip(arrays["unseen"], 0, ring.rows)),
            latest=arrays["latest"],
            notes={name: array.copy() for name, array in under("notes.", arrays).items()},
        )


@deferred_kernel
def _walk_back(positions: Array, back: Array, start: int, rows: int) -> None:
    """Fill each run in from its last step. The runs advance together, so their reads overlap."""
    for step in range(positions.shape[1] - 1, 0, -1):
        for run in range(len(positions)):
            position = positions[run, step]
            positions[run, step - 1] = (position - back[(start + position) % len(back)]) % rows
