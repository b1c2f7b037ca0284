"""Atomic, sequentially consistent operations on an int64 that threads or processes share."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from .vectors import INT64


@intrinsic
def load(typing_context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "seq_cst", 8)

    return types.int64(pointer), generate


@intrinsic
def add(typing_context: Any, pointer: Any, amount: Any) -> Any:
    """Add to the word. What was written before this is visible to whoever sees the sum."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], values[1], "seq_cst")

    return types.int64(pointer, types.int64), generate


@intrinsic
def advance_from(typing_context: Any, pointer: Any, expected: Any) -> Any:
    """Add 1 to the word if it still has this value, and say whether it had."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        following = builder.add(values[1], INT64(1))
        return builder.extract_value(builder.cmpxchg(*values, following, "seq_cst", "seq_cst"), 1)

    return types.boolean(pointer, types.int64), generate
