"""The nonlinearities of hidden layers."""

from collections.abc import Callable
from typing import Any

from .. import checks

Nonlinearity = str | Callable[[Any], Any]

NONLINEARITIES = ("identity", "relu", "tanh", "sigmoid")


def checked_nonlinearity(name: str, value: Any) -> Nonlinearity:
    """Return a function or one of `NONLINEARITIES`. "rectify" is rllab's name for "relu"."""
    if callable(value):
        return value
    checks.choice(f"{name}, if not a function,", value, (*NONLINEARITIES, "rectify"))
    return "relu" if value == "rectify" else value


def activate(kind: Nonlinearity, h: Any, tensor: Any) -> Any:
    """Apply a nonlinearity to ``h``, using a graph library's ``tensor`` module."""
    if callable(kind):
        return kind(h)
    if kind == "relu":
        # Unlike max(h, 0), this keeps NaN and has derivative 0 at 0, as the fused engine does.
        return h * tensor.gt(h, 0)
    if kind == "sigmoid":
        return (tensor.tanh(h / 2) + 1) / 2
    if kind == "tanh":
        return tensor.tanh(h)
    return h
