"""The wrappers that a user names. A run records their names, and never imports from its record."""

import ast
import pkgutil
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..errors import warn

Wrapper = str | Callable[[Any], Any]


def listed(wrappers: Any) -> list[Wrapper]:
    if wrappers is None:
        return []
    given = [wrappers] if isinstance(wrappers, str) or callable(wrappers) else wrappers
    is_list = isinstance(given, list | tuple)
    if not is_list or not all(isinstance(each, str) or callable(each) for each in given):
        raise TypeError(f'wrappers must be a list of functions or "module:Name", got {wrappers!r}')
    return list(given)


def wrapped(env: Any, wrapper: Wrapper) -> Any:
    wrap = _imported(wrapper) if isinstance(wrapper, str) else wrapper
    try:
        outer = wrap(env)
    except (
        TypeError,
        ValueError,
        AssertionError,
    ) as error:  # Gymnasium checks arguments by asserting.
        raise ValueError(f"the wrapper {name_of(wrapper)} cannot be applied: {error!r}") from error
    if not hasattr(outer, "step"):
        raise TypeError(f"the wrapper {name_of(wrapper)} must return an environment, got {outer!r}")
    return outer


def name_of(wrapper: Wrapper) -> str:
    """Return the text that names a wrapper, as far as text can."""
    if isinstance(wrapper, str):
        return wrapper
    if isinstance(wrapper, partial):
        arguments = [f"{key}={_literal(value)}" for key, value in wrapper.keywords.items()]
        return f"{name_of(wrapper.func)}({', '.join(arguments)})"
    named: Any = wrapper if hasattr(wrapper, "__qualname__") else type(wrapper)
    return f"{named.__module__}:{named.__qualname__}"


def essence(names: Sequence[str]) -> list[str]:
    """Leave out what differs between two names of one wrapper, which several modules may hold."""
    return ["".join(name.partition(":")[2].split()).replace('"', "'") for name in names]


def advice(names: Sequence[str]) -> str:
    """Say how to pass these wrappers."""
    if any("<" in name or "=..." in name for name in names):  # No text can name these.
        return f"pass the functions {list(names)} as wrappers, in Python"
    flags = " ".join(f"--wrapper {shlex.quote(name)}" for name in names)
    return f"pass wrappers={list(names)} ({flags})"


def warn_of_missing(trained: Sequence[str], given: Sequence[Wrapper]) -> None:
    if not set(essence(trained)) <= set(essence(list(map(name_of, given)))):
        warn(
            f"the policy was trained in wrappers that it now lacks; {advice(trained)} to have them"
        )


def _literal(value: Any) -> str:
    """Other values would be written differently in each process."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return "..."
    return repr(value)


def _imported(text: str) -> Callable[[Any], Any]:
    module, _, rest = text.partition(":")
    try:
        node = ast.parse(rest.strip(), mode="eval").body
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        arguments = [ast.literal_eval(each) for each in call.args]
        keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except (ValueError, SyntaxError):
        raise ValueError(
            "a wrapper must be MODULE:NAME, or have plain values as its arguments, as in "
            f"gymnasium.wrappers:FrameStackObservation(stack_size=4), got {text!r}"
        ) from None
    try:
        function = pkgutil.resolve_name(f"{module.strip()}:{ast.unparse(call.func)}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"the wrapper {text!r} cannot be imported: {error}") from error
    return lambda env: function(env, *arguments, **keywords)
