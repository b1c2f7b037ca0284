"""The steps that a critic replays, and the form in which they are stored. Each rank has its own."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from .. import limits
from ..checks import Array, frozen
from ..compiling.deferred import deferred_kernel
from ..data.batch import Batch, joined
from ..optimizers.context import State
from ..storage.state_dicts import prefixed, under
from .ring import Ring
from .transitions import other_observations

SEGMENT_STEPS = 16
_RECENT_ROWS = 1024
_RECENT_SHARE = 0.25
_OF_ONE_FIT = ("valid", "new", "ratios", "next_actions", "bonus")  # These columns are not kept.


@dataclass(frozen=True)
class ReplayBuffer:
    """The latest transitions. A step's *number* counts all that were added before it.

    The column ``back`` is the distance to the same environment's step before, which may be from
    an earlier call.
    """

    template: Batch  # It has no rows.
    capacity: int
    ring: Ring = field(default_factory=Ring)
    count: int = 0
    unseen: int = 0  # The last so many steps have not been fitted.
    latest: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # For each environment.
    # Of two buffers with one lineage, the steps with the same number are the same.
    lineage: object = field(default_factory=object)

    @property
    def oldest(self) -> int:
        return self.count - self.ring.rows

    def emptied(self) -> "ReplayBuffer":
        return ReplayBuffer(self.template, self.capacity)

    def holding(self, steps: Batch) -> "ReplayBuffer":
        """Return a new buffer with the latest of these steps from another, which count as seen."""
        rows, columns = len(steps), dict(steps.with_columns().columns)
        ring = Ring(columns, rows, 0, rows).last(self.capacity) if rows else Ring()
        return replace(self.emptied(), ring=ring, count=rows)

    def added(self, steps: Batch, per_env: Array) -> "ReplayBuffer":
        """Add steps that lie end to end, of which each environment has ``per_env``."""
        stops = self.count + np.cumsum(per_env)
        firsts = stops - per_env
        filled = per_env > 0
        columns = _kept_columns(steps) | {"back": np.ones(len(steps), np.int64)}
        latest = self.latest
        if len(latest) != len(per_env):
            # A new environment's first step comes after another's last, so a trace must end there.
            latest = firsts - 1
            columns["ends"] = columns["ends"] | np.isin(self.count + np.arange(len(steps)), latest)
        columns["back"][firsts[filled] - self.count] = (firsts - latest)[filled]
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
        """Draw the numbers of so many steps, in `runs`."""
        if rows == 0:
            return np.zeros(0, np.int64)
        return self.runs(-(-rows // SEGMENT_STEPS), SEGMENT_STEPS, rng).ravel()[-rows:]

    def runs(self, count: int, steps: int, rng: np.random.Generator) -> Array:
        """Draw a row of steps' numbers for each run, which are all from one environment.

        A run goes back from a drawn step, across episodes' ends and from the oldest step round to
        the newest. So the last steps of an episode come up as often as any other.
        """
        ring = self.ring
        positions = np.empty((count, steps), np.int64)
        positions[:, -1] = self.draw(count, rng) - self.oldest
        _walk_back(positions, frozen(ring.arrays["back"]), ring.start, ring.rows)
        return self.oldest + positions

    def since(self, number: int) -> "ReplayBuffer":
        """Return this buffer without the steps before this one."""
        return replace(self, ring=self.ring.last(self.count - number))

    def before(self, number: int) -> list[Batch]:
        """Return the steps before this one, as `Ring.parts` does."""
        rows = min(self.ring.rows, max(number - self.oldest, 0))
        return replace(self.ring, rows=rows).parts()

    def require_room(self, rows: int) -> None:
        """Refuse a buffer that would fill the machine hours into a run."""
        columns = _kept_columns(self.template).values()
        row_bytes = 8 + sum(a.itemsize * math.prod(a.shape[1:]) for a in columns)
        needed = 2 * rows * row_bytes  # Growing, saving and restoring each make a copy.
        limits.require_memory(f"a memory of {rows:,} steps", needed, "give a smaller memory")

    def entries(self) -> State:
        no_steps = self.template.with_columns(back=np.zeros(0, np.int64))
        return {
            **prefixed("steps.", stored(joined([no_steps, *self.ring.parts()]))),
            "count": np.array(self.count),
            "unseen": np.array(self.unseen),
            "latest": self.latest,
        }

    def restored(self, entries: State) -> "ReplayBuffer":
        """Take checked `entries`. A smaller buffer takes the latest steps."""
        buffer = self.holding(recalled(under("steps.", entries)))
        return replace(
            buffer,
            count=max(int(entries["count"]), buffer.count),
            unseen=int(np.clip(entries["unseen"], 0, buffer.ring.rows)),
            latest=entries["latest"],
        )


def stored(steps: Batch) -> dict[str, Array]:
    """Return the steps with each observation only once, which halves their size."""
    columns = _kept_columns(steps)
    others, successors = other_observations(Batch(columns))
    del columns["next_observations"]
    others = others.astype(np.result_type(others, columns["observations"]), copy=False)
    return columns | {"leads_elsewhere": successors >= len(steps), "other_observations": others}


def recalled(arrays: State) -> Batch:
    """Undo `stored`."""
    columns = dict(arrays)
    others = columns.pop("other_observations")
    following = np.roll(columns["observations"], -1, axis=0).astype(others.dtype, copy=False)
    following[columns.pop("leads_elsewhere")] = others
    return Batch(columns | {"next_observations": following})


def _kept_columns(steps: Batch) -> dict[str, Array]:
    return {name: steps[name] for name in steps.columns if name not in _OF_ONE_FIT}


@deferred_kernel
def _walk_back(positions: Array, back: Array, start: int, rows: int) -> None:
    """Fill each run in from its last step. The runs advance together, so their reads overlap."""
    for step in range(positions.shape[1] - 1, 0, -1):
        for run in range(len(positions)):
            position = positions[run, step]
            positions[run, step - 1] = (position - back[(start + position) % len(back)]) % rows
