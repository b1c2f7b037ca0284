"""How a rank waits for the others: a short spin, then ever longer sleeps with checks between."""

import os
import time
from collections.abc import Callable
from functools import partial

from ..errors import WorkerError

_BUSY_SECONDS = 3e-5
_SPIN_SECONDS = 2e-3  # Ranks that are fitting arrive within this; sleeping would cost them more.
_LONGEST_SLEEP = 0.02
_yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))  # Windows has only the second.


def wait_until(ready: Callable[[], object], check: Callable[[float], None]) -> None:
    """Wait for ``ready``. ``check`` gets the seconds waited, and raises if the wait is in vain."""
    started = time.monotonic()
    while not ready():
        waited = time.monotonic() - started
        if waited < _BUSY_SECONDS:
            continue
        if waited < _SPIN_SECONDS:
            _yield_core()  # With more ranks than cores, the awaited one needs this core.
        else:
            check(waited)
            time.sleep(min(waited / 20, _LONGEST_SLEEP))


def timed_out(ranks: list[int], timeout: float) -> WorkerError:
    names = ", ".join(f"rank {rank}" for rank in ranks) or "another rank"
    return WorkerError(f"{names} stayed away for over {timeout:g} s; a larger timeout waits longer")


def failure_message(rank: int, error: BaseException) -> str:
    """Return what a rank that drops out tells the others."""
    if isinstance(error, WorkerError):  # It lost another rank, and passes on the first cause.
        return str(error)
    message = f"rank {rank} raised {type(error).__name__}"
    return f"{message}: {error}" if str(error) else message


def out_of_step(rank: int, other: int) -> WorkerError:
    return WorkerError(
        f"rank {rank} and rank {other} are out of step: all ranks must make the same calls, "
        "with arrays of one shape and dtype"
    )
