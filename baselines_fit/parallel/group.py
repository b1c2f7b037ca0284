"""A group adds up its ranks' sums. One process is a group of one."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np

from ..checks import Array

Result = TypeVar("Result")


class Group(Protocol):
    """Every rank makes the same calls in the same order, with arrays of one shape and dtype."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def allreduce(self, array: Any) -> Array:
        """The sum over ranks, as a new array with the same bits on each."""
        ...

    def broadcast(self, array: Any) -> Array:
        """Rank 0's array, as a new array."""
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
    """Every rank's array, stacked in rank order."""
    values = np.asarray(values)
    slots = np.zeros((group.size, *values.shape), values.dtype)
    slots[group.rank] = values
    return group.allreduce(slots)


def gather_bytes(group: Group, data: bytes) -> list[bytes]:
    if group.size == 1:
        return [data]
    edges = np.cumsum([0, *gather(group, len(data))])
    joined = np.zeros(edges[-1], np.uint8)
    joined[edges[group.rank] : edges[group.rank + 1]] = np.frombuffer(data, np.uint8)
    return [part.tobytes() for part in np.split(group.allreduce(joined), edges[1:-1])]


def gather_json(group: Group, value: Any) -> list[Any]:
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

    def evaluate_together(point: Array) -> Any:
        return evaluate(group.broadcast(np.append(point, 1.0))[:-1])

    if group.rank == 0:
        return group.broadcast(np.append(solve(evaluate_together), 0.0))[:-1]
    while (message := group.broadcast(np.zeros(length + 1)))[-1]:
        evaluate(message[:-1])
    return message[:-1]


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
        if group.allreduce(int(error is not None)):
            error = shared_error(group, error)
    if error is not None:
        raise error
    return result


def shared_error(group: Group, own: Exception | None) -> Exception:
    """This rank's own error, or else that of the first rank that has one."""
    reports = gather_json(group, own and [isinstance(own, TypeError), str(own)])
    rank, (wrong_type, message) = next(item for item in enumerate(reports) if item[1])
    return own or (TypeError if wrong_type else ValueError)(f"on rank {rank}: {message}")


@contextmanager
def announcing_errors(group: Group) -> Iterator[None]:
    """Tell the other ranks if this one drops out of a series of exchanges."""
    try:
        yield
    except BaseException as error:
        if hasattr(group, "abandon"):
            group.abandon(error)
        raise
