"""Statistics in shared memory, which any process may feed at any time."""

import multiprocessing.context
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import checks
from ..checks import Array
from ..parallel.segment import Segment, fence
from ..storage.state_dicts import checked_state, prefixed, under
from .moments import Moments, merged
from .running import require_valid

VARIANCE_FLOOR = 1e-6


class SharedStats:
    """The mean ``m``, variance ``v`` and count ``n`` of the rows fed so far, in shared memory.

    Processes that are started with it share it. Any of them may feed it at any time, and may be
    killed while it does. Any other copy or pickle is a snapshot.

    Args:
        o_size: The number of values in a row.
    """

    def __init__(self, o_size: int) -> None:
        size = checks.integer("o_size", o_size)
        copy_words = 2 * size + 1  # A copy holds the means, the variances and the count.
        self._attach(Segment.create(8 * (1 + 2 * copy_words)), size)

    def _attach(self, segment: Segment, size: int) -> None:
        # A change is written to the spare copy and one word then selects it, so a writer that is
        # killed leaves the old values whole. The kernel frees its lock.
        self._segment = segment
        self._size = size
        self._current = segment.words(1)
        self._copies = segment.array(8, (2, 2 * size + 1), np.float64)

    @property
    def m(self) -> Array:
        """A copy of the mean of each column."""
        return self.moments().mean

    @property
    def v(self) -> Array:
        """A copy of the population variance of each column."""
        return self.moments().var

    @property
    def n(self) -> int:
        """The number of rows."""
        return int(self.moments().weight)

    def moments(self) -> Moments:
        """Return the mean, variance and count, read with no other process's feed in between."""
        with self._segment.exclusive():
            return self._read_unlocked()

    def feed(self, row: Any) -> None:
        """Add one row of ``o_size`` values. If one is not finite, raise ValueError instead."""
        self.feed_and_read(row)

    def feed_and_read(self, row: Any) -> Moments:
        """Add one row as `feed` does, and return the `moments` as that row left them."""
        row = checks.numeric("the row", row)
        if row.size != self._size:
            raise ValueError(f"the row must have {self._size} values, got shape {row.shape}")
        flat = row.ravel()
        finite = np.isfinite(flat)
        if not finite.all():
            column = finite.argmin()
            raise ValueError(
                f"the row has {flat[column]} in column {column}; the statistics are unchanged"
            )
        return self._change(lambda own: merged(own, Moments(flat, np.zeros(()), 1)))

    def zero(self) -> None:
        """Forget all rows, so that the mean, variance and count are 0."""
        self._change(lambda _: Moments(np.zeros(self._size), np.zeros(self._size), 0))

    def load(self, other: "SharedStats") -> None:
        """Replace the values with those of another `SharedStats` of the same size."""
        theirs = self._moments_of(other)
        self._change(lambda _: theirs)

    def merge(self, other: "SharedStats") -> None:
        """Add the rows of another `SharedStats` of the same size, which stays as it is."""
        theirs = self._moments_of(other)
        self._change(lambda own: merged(own, theirs))

    def state_dict(self) -> dict[str, Array]:
        """Return copies of ``m``, ``v`` and ``n``, as a dict of arrays."""
        mean, var, count = self.moments()
        return {"m": mean, "v": var, "n": np.array(count, np.int64)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values that `state_dict` gave. Processes that are running see them too."""
        mean, var, count = checked_state(state, self.state_dict()).values()
        self._change(lambda _: Moments(mean, var, float(count)))

    def _moments_of(self, other: "SharedStats") -> Moments:
        if not isinstance(other, SharedStats):
            raise TypeError(f"other must be a SharedStats, got {type(other).__name__}")
        theirs = other.moments()
        if len(theirs.mean) != self._size:
            raise ValueError(f"other must have o_size {self._size}, got {len(theirs.mean)}")
        return theirs

    def _read_unlocked(self) -> Moments:
        values = self._copies[self._current[0]].copy()
        return Moments(values[: self._size], values[self._size : -1], float(values[-1]))

    def _change(self, change: Callable[[Moments], Moments]) -> Moments:
        with self._segment.exclusive():
            new = require_valid(change(self._read_unlocked()))
            spare = 1 - self._current[0]
            values = self._copies[spare]
            values[: self._size] = new.mean
            values[self._size : -1] = new.var
            values[-1] = new.weight
            fence()  # The spare copy must be whole before it is selected.
            self._current[0] = spare
        return new

    def __getstate__(self) -> dict[str, Any]:
        # Only a process that is being started can be handed the memory itself.
        if multiprocessing.context.get_spawning_popen() is not None:
            return {"segment": self._segment, "size": self._size}
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if "segment" in state:
            self._attach(state["segment"], state["size"])
        else:
            SharedStats.__init__(self, len(state["m"]))
            self.load_state_dict(state)


def _scaled(row: Array, moments: Moments) -> Any:
    scaled = (row.ravel() - moments.mean) / np.sqrt(moments.var + VARIANCE_FLOOR)
    return scaled.reshape(row.shape)[()]  # The empty index turns an array of no axes into a number.


class Normalizer:
    """Standardises observations by the statistics of all that it has been called with.

    Args:
        o_size: The number of values in an observation.

    Attributes:
        stats: The `SharedStats` that it feeds, which processes started with it share.
    """

    def __init__(self, o_size: int) -> None:
        self.stats = SharedStats(o_size)

    def __call__(self, o: Any) -> Any:
        """Feed one observation, and return ``(o - m) / sqrt(v + 1e-6)`` in the shape of ``o``."""
        row = checks.numeric("the row", o)
        return _scaled(row, self.stats.feed_and_read(row))

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of the statistics, as a dict of arrays."""
        return self.stats.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the statistics with those that `state_dict` gave."""
        self.stats.load_state_dict(state)


class StaticNormalizer:
    """Standardises observations by fixed statistics, while it gathers new ones.

    To bring the new ones into use, call ``offline_stats.load(online_stats)``.

    Args:
        o_size: The number of values in an observation.

    Attributes:
        online_stats: The `SharedStats` that each call feeds.
        offline_stats: The `SharedStats` that each call scales by.
    """

    def __init__(self, o_size: int) -> None:
        self.online_stats = SharedStats(o_size)
        self.offline_stats = SharedStats(o_size)

    def __call__(self, o: Any) -> Any:
        """Feed one observation, and return it standardised, unless ``offline_stats`` is empty."""
        row = checks.numeric("the row", o)
        self.online_stats.feed(row)
        offline = self.offline_stats.moments()
        if offline.weight == 0:
            return row.astype(np.float64)[()]
        return _scaled(row, offline)

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of both sets of statistics, as a dict of arrays."""
        online = prefixed("online.", self.online_stats.state_dict())
        offline = prefixed("offline.", self.offline_stats.state_dict())
        return online | offline

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace both sets of statistics with those that `state_dict` gave."""
        checked = checked_state(state, self.state_dict())
        self.online_stats.load_state_dict(under("online.", checked))
        self.offline_stats.load_state_dict(under("offline.", checked))
