"""The start of a fit: the ranks agree that they can go on, and from which state."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..parallel.group import Group, announcing_errors, gather, gather_json, shared_error
from .fit import Screened, screen
from .learner import State
from .rows import Rows


def agree(
    group: Group,
    prepare: Callable[[], Rows],
    describe: Callable[[], Mapping[str, Any]],
    state: State,
) -> tuple[Screened, State]:
    """The screened rows and rank 0's state. Bad input raises on all ranks, in step."""
    error: Exception | None = None
    rows = np.zeros(4)
    with announcing_errors(group):
        try:
            good, bad = screened = screen(prepare())
            rows[:] = len(good.xs), len(good) + len(bad), good.epsilon * (len(good) > 0), 0
        except Exception as caught:
            error, rows[-1] = caught, 1
        settings = describe() if group.size > 1 else {}
        arrays = (np.ascontiguousarray(a).tobytes() for a in state.values() if group.size > 1)
        digests = [
            _digest(json.dumps(settings, sort_keys=True).encode()),
            _digest(b"".join(arrays)),
        ]
        given, usable, epsilon, failed, models, states = gather(group, [*rows, *digests]).T
        if failed.any():
            error = shared_error(group, error)
        elif (models != models[0]).any():
            error = ValueError(_differences(gather_json(group, dict(settings))))
        elif not given.any():
            error = ValueError(
                "there are no rows to fit" + " in the whole group" * (group.size > 1)
            )
        elif not usable.any():
            error = ValueError("weights are all zero; at least one must be positive")
        elif (states != states[0]).any():
            state = {name: group.broadcast(array) for name, array in state.items()}
    if error is not None:
        raise error
    return screened._replace(good=replace(good, epsilon=float(epsilon.max()))), state


def _digest(data: bytes) -> int:
    """Short enough to be exact in a float64."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())


def _differences(settings: list[dict[str, Any]]) -> str:
    first = settings[0]
    rank, other = next(item for item in enumerate(settings) if item[1] != first)
    names = ["class"] if first["class"] != other["class"] else list(first | other)
    found = [
        f"{name} is {first.get(name)} on rank 0 and {other.get(name)} on rank {rank}"
        for name in names
        if first.get(name) != other.get(name)
    ]
    return "the ranks' models differ: " + "; ".join(found)
