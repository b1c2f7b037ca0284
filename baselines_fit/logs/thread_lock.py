"""The lock that lets threads share a logger."""

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])
_lock = threading.RLock()  # All loggers share it, so that they can still be pickled and forked.


def _renew_lock() -> None:
    """After a fork, the thread that held the old lock may not exist."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def one_thread_at_a_time(method: Method) -> Method:
    @wraps(method)
    def locked(*arguments: Any, **keywords: Any) -> Any:
        with _lock:
            return method(*arguments, **keywords)

    return cast(Method, locked)
