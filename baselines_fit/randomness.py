"""Seeds, and a generator's state as an array."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from . import checks
from .checks import Array

_WORD = 2**64


def resolved_seed(seed: Any) -> int:
    """Check a seed. For None, draw one from NumPy's global generator, which a user can seed."""
    if seed is None:
        return int(np.random.randint(2**63 - 1, dtype=np.int64))
    return checks.integer("seed", seed, 0)


def generator_state(rng: np.random.Generator | Mapping[str, Any]) -> Array:
    """Return a PCG64 generator, or its ``bit_generator.state``, as six words."""
    state: Any = rng if isinstance(rng, Mapping) else rng.bit_generator.state
    position = divmod(state["state"]["state"], _WORD)
    increment = divmod(state["state"]["inc"], _WORD)
    return np.array([*position, *increment, state["has_uint32"], state["uinteger"]], np.uint64)


def restored_generator(words: Array) -> np.random.Generator:
    """Return a generator that goes on from the words of `generator_state`."""
    state_high, state_low, inc_high, inc_low, has_uint32, uinteger = map(int, words)
    bits = np.random.PCG64(0)
    bits.state = {
        "bit_generator": "PCG64",
        "state": {"state": state_high * _WORD + state_low, "inc": inc_high * _WORD + inc_low},
        "has_uint32": has_uint32 % 2,
        "uinteger": uinteger % 2**32,
    }
    return np.random.Generator(bits)
