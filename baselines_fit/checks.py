"""Checks of arguments. Each error names the argument, what it got and what is allowed."""

import math
import os
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Check = Callable[[str, Any], Any]  # It takes a name and a value, and gives the value to record.


def integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def optional_integer(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def integers(name: str, values: Any) -> tuple[int, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of positive integers, got {values!r}")
    return tuple(integer(f"each of {name}", value) for value in values)


def shape(name: str, value: Any) -> tuple[int, ...]:
    return integers(name, (value,) if isinstance(value, Integral) else value)


def number(
    name: str, value: Any, low: float = 0.0, high: float = math.inf, *, closed: str = ""
) -> float:
    """Return the value as a float, if it lies between the bounds.

    It may equal ``low`` if ``closed`` holds "[", and ``high`` if ``closed`` holds "]".
    """
    opening = "[" if "[" in closed else "("
    closing = "]" if "]" in closed else ")"
    problem = f"{name} must be a number in {opening}{low:g}, {high:g}{closing}, got {value!r}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(problem)
    result = float(value)
    on_a_bound = (result == low and opening == "[") or (result == high and closing == "]")
    if not (low < result < high or on_a_bound):
        raise ValueError(problem)
    return result


def optional_number(name: str, value: Any) -> float | None:
    return None if value is None else number(name, value)


def fraction(name: str, value: Any) -> float:
    return number(name, value, 0, 1, closed="[]")


def or_auto(check: Check) -> Check:
    return lambda name, value: value if value == "auto" else check(name, value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return value


def float_dtype(value: Any) -> str:
    try:
        name = None if value is None else np.dtype(value).name
    except TypeError:
        name = str(value)
    return str(choice("dtype", name, ("float32", "float64")))


def numeric(name: str, value: Any) -> Array:
    """Return an array of real numbers, in the caller's own dtype and memory where possible."""
    if type(value) is not np.ndarray:
        value = _as_array(name, value)
    if value.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
    return value


def _as_array(name: str, value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        # A masked cell is a missing one; what lies under the mask is not data.
        return np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
    try:
        return np.asarray(_without_tensors(value))
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def _without_tensors(value: Any) -> Any:
    """Turn a PyTorch tensor, or a list of them, into NumPy arrays without importing PyTorch."""
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        tensor = value.detach().cpu()
        if "bfloat16" in str(tensor.dtype):  # NumPy has no such type.
            tensor = tensor.float()
        return tensor.numpy()
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return [_without_tensors(item) for item in value]
    return value


def frozen(array: Any) -> Array:
    """Return a read-only view, so that nothing downstream can write to the array."""
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view


def printable(text: object) -> str:
    """Spell out control characters, so that a terminal shows them and never obeys them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def require_compiler() -> None:
    if os.environ.get("NUMBA_DISABLE_JIT", "0").strip() not in ("", "0"):
        raise ValueError("NUMBA_DISABLE_JIT is set, and this library runs only compiled; unset it")
