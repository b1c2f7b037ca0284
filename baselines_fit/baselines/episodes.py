"""Tells the episodes of a baseline's steps apart, though one may go on through several calls.

Each step gets a *time*: its number in its episode, plus a large multiple of that episode's number.
"""

from typing import NamedTuple

import numpy as np

from .. import checks
from ..checks import Array
from ..data.path import Path

_SPACING = 10**9


class Pieces(NamedTuple):
    """The stretches of one episode each that a call's rows consist of."""

    lengths: Array
    continues: Array  # Whether its episode began in an earlier call.
    is_cut: Array  # Whether it will go on in a later one.


class Episodes(NamedTuple):
    begun: Array = np.zeros((), np.int64)
    unfinished: Array = np.zeros(0, np.int64)  # The times at which the cut ones go on.

    def timed(self, pieces: Pieces) -> tuple[Array, "Episodes"]:
        """Return each row's time. Episodes that were cut go on in the order of their cuts."""
        lengths, continues, is_cut = pieces
        starts = _SPACING * (self.begun + np.arange(len(lengths)))
        if np.count_nonzero(continues) == len(self.unfinished):
            starts[continues] = self.unfinished
        stops = starts + lengths
        times = np.repeat(stops - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        return times, Episodes(np.asarray(self.begun + len(lengths)), stops[is_cut])


def pieces_of(paths: list[Path], lengths: list[int]) -> Pieces:
    steps = (() if path.get("steps") is None else path["steps"] for path in paths)
    continues = [checks.numeric("steps", own).ravel()[:1].any() for own in steps]
    is_cut = [np.any(path.get("cut", False)) for path in paths]
    return Pieces(np.array(lengths, np.int64), np.array(continues, bool), np.array(is_cut, bool))
