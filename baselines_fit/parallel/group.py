"""A group adds up its ranks' sums. One process is a group of one."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np

from ..checks import Array

Result = TypeVar("Result")

# The last number of a solver's message says what kind of point comes before it.
_TRIAL = 1.0
_SOLUTION = 0.0


class Group(Protocol):
    """Every rank makes the same calls in the same order, with arrays of one shape and dtype."""

    rank: int
    size: int

    def allreduce(self, array: Any) -> Array:
        """Return the sum over ranks, as a new array with the same bits on each."""
        ...

    def broadcast(self, array: Any) -> Array:
        """Return a copy of rank 0's array."""
        ...


class Alone:
    """The group of one."""

    rank = 0
    size = 1

    def allreduce(self, array: Any) -> Array:
        return np.array(array)

    broadcast = allreduce


ALONE = Alone()


def checked_group(group: Any) -> Group:
    if group is None:
        return ALONE
    if not all(hasattr(type(group), name) for name in ("allreduce", "broadcast")):
        raise TypeError(
            f"group must be an MPIGroup, the one that run_workers passes, or None, got {group!r}"
        )
    return group


def gather(group: Group, values: Any) -> Array:
    """Return every rank's array, stacked in rank order."""
    values = np.asarray(values)
    slots = np.zeros((group.size, *values.shape), values.dtype)
    slots[group.rank] = values
    return group.allreduce(slots)


def gather_bytes(group: Group, data: bytes) -> list[bytes]:
    """Return every rank's bytes, in rank order. Their lengths may differ."""
    if group.size == 1:
        return [data]
    edges = np.cumsum([0, *gather(group, len(data))])
    joined = np.zeros(edges[-1], np.uint8)
    joined[edges[group.rank] : edges[group.rank + 1]] = np.frombuffer(data, np.uint8)
    parts = np.split(group.allreduce(joined), edges[1:-1])
    return [part.tobytes() for part in parts]


def gather_json(group: Group, value: Any) -> list[Any]:
    """Return every rank's value, in rank order, as it is after a trip through JSON."""
    return [json.loads(part) for part in gather_bytes(group, json.dumps(value).encode())]


def solve_on_rank_zero(
    group: Group,
    solve: Callable[[Callable[[Array], Any]], Array],
    evaluate: Callable[[Array], Any],
    length: int,
) -> Array:
    """Run a solver on rank 0 alone, while every rank joins in each of its evaluations.

    A solver's own arithmetic can differ between machines, and then so would its trial points.
    """
    if group.size == 1:
        return solve(evaluate)

    def send(point: Array, kind: float) -> Array:
        return group.broadcast(np.append(point, kind))[:-1]

    if group.rank == 0:
        solution = solve(lambda point: evaluate(send(point, _TRIAL)))
        return send(solution, _SOLUTION)
    while True:
        message = group.broadcast(np.zeros(length + 1))
        point = message[:-1]
        if message[-1] == _SOLUTION:
            return point
        evaluate(point)


def together(group: Group, action: Callable[[], Result]) -> Result:
    """Run an action on each rank. An error on one is an error on all, which stay in step."""
    if group.size == 1:
        return action()
    error = None
    with announcing_errors(group):
        try:
            result = action()
        except Exception as caught:
            error = caught
        failed_ranks = group.allreduce(0 if error is None else 1)
        if failed_ranks > 0:
            error = shared_error(group, error)
    if error is not None:
        raise error
    return result


def shared_error(group: Group, own: Exception | None) -> Exception:
    """Return this rank's own error, or else one that repeats the first failed rank's.

    Every rank must call this, and at least one must have an error.
    """
    report = None if own is None else [isinstance(own, TypeError), str(own)]
    reports = gather_json(group, report)
    if own is not None:
        return own
    rank = next(rank for rank, report in enumerate(reports) if report is not None)
    is_type_error, message = reports[rank]
    kind = TypeError if is_type_error else ValueError
    return kind(f"on rank {rank}: {message}")


@contextmanager
def announcing_errors(group: Group) -> Iterator[None]:
    """Tell the other ranks if this one drops out of a series of exchanges."""
    try:
        yield
    except BaseException as error:
        if hasattr(group, "abandon"):
            group.abandon(error)
        raise
