"""What an engine needs to take Adam's steps. `optimizers/descent.py` prepares it."""

from typing import NamedTuple

from ..checks import Array
from ..data.batch import Batch

ADAM_BETAS = (0.9, 0.999)


class Minibatches(NamedTuple):
    """Steps of Adam, of which step k trains on the batch's rows from ``edges[k]`` to the next edge.

    ``schedule[k]`` holds the divisor of the gradient's sum, the step size and epsilon, the last
    two with Adam's bias corrections folded in.
    """

    batch: Batch
    edges: Array
    schedule: Array


class AdamState(NamedTuple):
    """All of a network's parameters, and Adam's moments for the trainable ones."""

    params: Array
    first_moment: Array
    second_moment: Array
