"""What a fit lends to its learner, and the learner to an optimiser."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..engines.base import Engine
from ..parallel.group import Group

# A state is replaced as a whole and never edited, so rolling back is keeping the old one.
State = Mapping[str, Array]
# The entries of a state whose names begin with this are the optimiser's own.
OPTIMIZER_PREFIX = "optimizer."


class Context(NamedTuple):
    group: Group
    rng: np.random.Generator
    threads: int
    counts: Array  # Each rank has this many rows of the batch.
    progress: tuple[float, float] = (0.0, 1.0)  # The batch lies from here to there in the fit.
    rounding: float = 0.0  # This is the inputs' relative rounding, in the coarsest rank's dtype.
    watcher: Callable[[Engine], Engine] | None = None  # A replay wraps each engine with this.
