"""A compiled shuffle. NumPy's own took a twentieth of an Adam epoch."""

from ..checks import Array
from ..jit import kernel


@kernel
def shuffled(uniforms: Array, order: Array) -> None:
    """Fill ``order`` by the inside-out Fisher-Yates shuffle, from a draw in [0, 1) per place."""
    for place in range(len(order)):
        other = min(int(uniforms[place] * (place + 1)), place)
        order[place] = order[other]
        order[other] = place
