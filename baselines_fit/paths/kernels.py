"""The compiled backward recursion behind returns and advantages."""

from ..checks import Array
from ..jit import kernel


@kernel
def discounted_sums(terms: Array, ends: Array, factor: float, out: Array) -> None:
    """``out[t] = terms[t] + factor * out[t + 1]`` down each column, starting afresh at an end.

    Across an end nothing is multiplied, so a NaN stays within its episode.
    """
    last = terms.shape[0] - 1
    for t in range(last, -1, -1):
        for column in range(terms.shape[1]):
            fresh = t == last or factor == 0 or ends[t, column]
            out[t, column] = terms[t, column] + (0.0 if fresh else factor * out[t + 1, column])
