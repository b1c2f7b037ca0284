"""The sizes past which input is refused, before it takes the memory. docs/limits.md lists them."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import cgroups, checks

OBSERVED = 2**23  # A frame of full HD in colour has three quarters of this.
CHOICES = 2**18  # Each choice is a column in every row.
PARAMETERS = 2**28
ENVIRONMENTS = 2**16
WORKERS = 1024
EPOCHS = 1000  # PPO lists the rows of all its epochs at once.
PANELS = 100


def require(what: str, size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        raise ValueError(f"{what} may be at most {limit:,}, got {size:,}{advice and '; '}{advice}")


def integer_up_to(limit: int) -> Callable[[str, Any], int]:
    """Return a check of a positive integer."""

    def check(name: str, value: Any) -> int:
        require(name, checks.integer(name, value), limit)
        return int(value)

    return check


def require_memory(what: str, needed: int, advice: str) -> None:
    """Refuse what would need more bytes than the machine, its job or `ulimit` allows."""
    limits = [2**40]  # This stands where the system does not say.
    with suppress(AttributeError, ImportError, ValueError, OSError):
        import resource

        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        limits += [
            resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
        ]
    available = min(limit for limit in (*limits, cgroups.memory()) if limit > 0)
    if needed > available:
        raise ValueError(
            f"{what} would need {needed / 2**30:,.1f} GiB, and this process may have "
            f"{available / 2**30:,.1f} GiB; {advice}"
        )
