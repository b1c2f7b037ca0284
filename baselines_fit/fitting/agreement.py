"""The start of a group's fit: the ranks agree that their models are one, and on its state."""

import hashlib
import json
from typing import Any

import numpy as np

from ..checks import Array
from ..optimizers.context import State
from ..parallel.group import announcing_errors, gather, gather_json
from .core import Core


def agree(core: Core[Any], facts: Array) -> tuple[Array, State]:
    """Return a row of each rank's facts, and rank 0's state. Other settings raise on all ranks."""
    group, state = core.options.group, core.state
    with announcing_errors(group):
        settings = core.description()
        digests = [
            _digest(json.dumps(settings, sort_keys=True).encode()),
            _digest(b"".join(np.ascontiguousarray(array).tobytes() for array in state.values())),
        ]
        ranks = gather(group, np.append(facts, digests))
        settings_differ, states_differ = (ranks[:, -2:] != digests).any(axis=0)
        if not settings_differ:
            if states_differ:
                state = {name: group.broadcast(array) for name, array in state.items()}
            return ranks[:, :-2], state
        differences = _differences(gather_json(group, settings))
    # This is outside the block, since an error that all ranks share does not break the group.
    raise ValueError(differences)


def _digest(data: bytes) -> int:
    """A hash that is short enough to be exact in a float64."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())


def _differences(settings: list[dict[str, Any]]) -> str:
    first = settings[0]
    rank = next(rank for rank, other in enumerate(settings) if other != first)
    other = settings[rank]
    names = ["class"] if first["class"] != other["class"] else list(first | other)
    found = [
        f"{name} is {first.get(name)} on rank 0 and {other.get(name)} on rank {rank}"
        for name in names
        if first.get(name) != other.get(name)
    ]
    return "the ranks' models differ: " + "; ".join(found)
