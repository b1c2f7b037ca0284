"""The compiled backward recursion behind returns and advantages."""

from ..checks import Array
from ..jit import kernel


@kernel
def discounted_sums(terms: Array, ends: Array, ratios: Array, factor: float, out: Array) -> None:
    """``out[t] = terms[t] + factor * out[t + 1]`` down each column, starting afresh at an end.

    If there are ``ratios``, each ``out[t]`` is multiplied by its own. Across an end nothing is
    multiplied, so a NaN stays within its episode.
    """
    last = terms.shape[0] - 1
    for t in range(last, -1, -1):
        ratio = ratios[t] if len(ratios) else 1.0
        for column in range(terms.shape[1]):
            starts_afresh = t == last or factor == 0 or ends[t, column]
            later = 0.0 if starts_afresh else factor * out[t + 1, column]
            out[t, column] = ratio * (terms[t, column] + later)
