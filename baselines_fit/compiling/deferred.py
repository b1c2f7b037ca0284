"""Small kernels that stand beside their callers, in modules that must import without Numba."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def deferred_kernel(function: Callable[..., Any]) -> Any:
    """Make a `jit.kernel` at the first call. It must be private, since it rebinds its own name."""

    @wraps(function)
    def first_call(*arguments: Any) -> Any:
        from .jit import kernel

        compiled = function.__globals__[function.__name__] = kernel(function)
        return compiled(*arguments)

    return first_call
