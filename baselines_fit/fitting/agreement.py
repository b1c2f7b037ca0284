"""The start of a fit: the ranks agree that they can go on, and from which state."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..parallel.group import Group, announcing_errors, gather, gather_json, shared_error
from .fit import Screened, screen
from .learner import State
from .rows import Rows


class _Announcement(NamedTuple):
    """What one rank tells the others. All are numbers, so that one exchange carries them."""

    failed: float = 0
    given_rows: float = 0
    weighted_rows: float = 0
    epsilon: float = 0
    settings_digest: float = 0
    state_digest: float = 0


def agree(
    group: Group,
    prepare: Callable[[], Rows],
    describe: Callable[[], Mapping[str, Any]],
    state: State,
) -> tuple[Screened, State]:
    """Give the screened rows and rank 0's state. Bad input raises on all ranks, in step."""
    error: Exception | None = None
    with announcing_errors(group):
        try:
            screened = screen(prepare())
            own = _announcement_of(screened)
        except Exception as caught:
            error = caught
            own = _Announcement(failed=1)
        if group.size > 1:
            arrays = (np.ascontiguousarray(array).tobytes() for array in state.values())
            own = own._replace(
                settings_digest=_digest(json.dumps(describe(), sort_keys=True).encode()),
                state_digest=_digest(b"".join(arrays)),
            )
        ranks = [_Announcement(*row) for row in gather(group, np.array(own, np.float64))]

        if any(rank.failed for rank in ranks):
            error = shared_error(group, error)
        elif len({rank.settings_digest for rank in ranks}) > 1:
            error = ValueError(_differences(gather_json(group, dict(describe()))))
        elif not any(rank.given_rows for rank in ranks):
            where = " in the whole group" if group.size > 1 else ""
            error = ValueError(f"there are no rows to fit{where}")
        elif not any(rank.weighted_rows for rank in ranks):
            error = ValueError("weights are all zero; at least one must be positive")
        elif len({rank.state_digest for rank in ranks}) > 1:
            state = {name: group.broadcast(array) for name, array in state.items()}
    # This is outside the block, since an error that all ranks share does not break the group.
    if error is not None:
        raise error
    epsilon = float(max(rank.epsilon for rank in ranks))
    return screened._replace(good=replace(screened.good, epsilon=epsilon)), state


def _announcement_of(screened: Screened) -> _Announcement:
    good, bad = screened
    return _Announcement(
        given_rows=len(good.xs),
        weighted_rows=len(good) + len(bad),
        epsilon=good.epsilon if len(good) else 0,
    )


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
