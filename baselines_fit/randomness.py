"""Seeds, and a generator's state as an array."""

from typing import Any

import numpy as np

from . import checks
from .checks import Array

_WORD = 2**64


def resolved_seed(seed: Any) -> int:
    """None draws from NumPy's global generator, so that ``np.random.seed`` repeats a run."""
    if seed is None:
        return int(np.random.randint(2**63 - 1, dtype=np.int64))
    return checks.integer("seed", seed, 0)


def generator_state(rng: np.random.Generator) -> Array:
    state: Any = rng.bit_generator.state
    words = [word for name in ("state", "inc") for word in divmod(state["state"][name], _WORD)]
    return np.array([*words, state["has_uint32"], state["uinteger"]], np.uint64)


def restored_generator(words: Array) -> np.random.Generator:
    a, b, c, d, has_half, half = (int(word) for word in words)
    bits = np.random.PCG64(0)
    bits.state = {
        "bit_generator": "PCG64",
        "state": {"state": a * _WORD + b, "inc": c * _WORD + d},
        "has_uint32": has_half % 2,
        "uinteger": half % 2**32,
    }
    return np.random.Generator(bits)
