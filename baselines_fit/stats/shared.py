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
    """The mean ``m``, variance ``v`` and count ``n`` of the rows fed so far.

    Processes that are started with it share it; any other copy or pickle is a snapshot.
    """

    def __init__(self, o_size: int) -> None:
        size = checks.integer("o_size", o_size)
        self._attach(Segment.create(8 * (1 + 2 * (2 * size + 1))), size)

    def _attach(self, segment: Segment, size: int) -> None:
        # A change is written to the spare copy and one word then selects it, so a writer that is
        # killed leaves the old values whole. The kernel frees its lock.
        self._segment, self._size, self._current = segment, size, segment.words(1)
        self._copies = segment.array(8, (2, 2 * size + 1), np.float64)

    @property
    def m(self) -> Array:
        return self._read().mean

    @property
    def v(self) -> Array:
        return self._read().var

    @property
    def n(self) -> int:
        return int(self._read().weight)

    def feed(self, row: Any) -> None:
        """Add one row. A value that is not finite is an error."""
        self._feed(row)

    def zero(self) -> None:
        self._change(lambda _: Moments(np.zeros(self._size), np.zeros(self._size), 0))

    def load(self, other: "SharedStats") -> None:
        """Become a copy of another's values."""
        theirs = self._of(other)
        self._change(lambda _: theirs)

    def merge(self, other: "SharedStats") -> None:
        """Add another's rows."""
        theirs = self._of(other)
        self._change(lambda own: merged(own, theirs))

    def state_dict(self) -> dict[str, Array]:
        mean, var, count = self._read()
        return {"m": mean, "v": var, "n": np.array(count, np.int64)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Running processes see the new values."""
        mean, var, count = checked_state(state, self.state_dict()).values()
        self._change(lambda _: Moments(mean, var, float(count)))

    def _feed(self, row: Any) -> tuple[Array, Moments]:
        row = checks.numeric("the row", row)
        if row.size != self._size:
            raise ValueError(f"the row must have {self._size} values, got shape {row.shape}")
        if not (finite := np.isfinite(flat := row.ravel())).all():
            column = finite.argmin()
            raise ValueError(
                f"the row has {flat[column]} in column {column}; the statistics are unchanged"
            )
        return row, self._change(lambda own: merged(own, Moments(flat, np.zeros(()), 1)))

    def _of(self, other: "SharedStats") -> Moments:
        if not isinstance(other, SharedStats):
            raise TypeError(f"other must be a SharedStats, got {type(other).__name__}")
        if other._size != self._size:
            raise ValueError(f"other must have o_size {self._size}, got {other._size}")
        return other._read()

    def _unlocked(self) -> Moments:
        values = self._copies[self._current[0]].copy()
        return Moments(values[: self._size], values[self._size : -1], float(values[-1]))

    def _read(self) -> Moments:
        with self._segment.exclusive():
            return self._unlocked()

    def _change(self, change: Callable[[Moments], Moments]) -> Moments:
        with self._segment.exclusive():
            new, spare = require_valid(change(self._unlocked())), 1 - self._current[0]
            values = self._copies[spare]
            values[: self._size], values[self._size : -1], values[-1] = new
            fence()
            self._current[0] = spare
        return new

    def __getstate__(self) -> dict[str, Any]:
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
    return scaled.reshape(row.shape)[()]


class Normalizer:
    """Calling it feeds ``stats`` with a row, and gives ``(o - m) / sqrt(v + 1e-6)``."""

    def __init__(self, o_size: int) -> None:
        self.stats = SharedStats(o_size)

    def __call__(self, o: Any) -> Any:
        return _scaled(*self.stats._feed(o))

    def state_dict(self) -> dict[str, Array]:
        return self.stats.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stats.load_state_dict(state)


class StaticNormalizer:
    """Calling it feeds ``online_stats``, and scales by ``offline_stats`` unless that is empty."""

    def __init__(self, o_size: int) -> None:
        self.online_stats, self.offline_stats = SharedStats(o_size), SharedStats(o_size)

    def __call__(self, o: Any) -> Any:
        row, moments = self.online_stats._feed(o)[0], self.offline_stats._read()
        return _scaled(row, moments) if moments.weight else row.astype(np.float64)[()]

    def state_dict(self) -> dict[str, Array]:
        online, offline = self.online_stats.state_dict(), self.offline_stats.state_dict()
        return prefixed("online.", online) | prefixed("offline.", offline)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        checked = checked_state(state, self.state_dict())
        self.online_stats.load_state_dict(under("online.", checked))
        self.offline_stats.load_state_dict(under("offline.", checked))
