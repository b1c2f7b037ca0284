"""Tells a model's constructor how many steps it is going to get, where the caller knows.

A constructor refuses a memory that the machine cannot hold. That must not stop a short run, or the
loading of a file from a larger machine, and neither is an argument of the model.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_steps: ContextVar[float] = ContextVar("planned_steps", default=math.inf)


def planned_steps() -> float:
    return _steps.get()


@contextmanager
def planning(steps: int) -> Iterator[None]:
    token = _steps.set(steps)
    try:
        yield
    finally:
        _steps.reset(token)
