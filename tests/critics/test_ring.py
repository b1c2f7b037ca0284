"""The ring buffer against a plain list."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from baselines_fit.critics.ring import Ring
from baselines_fit.data.batch import Batch, joined


def numbered(numbers, dtype="int64"):
    numbers = np.array(numbers, dtype)
    return Batch({"number": numbers, "pair": np.column_stack([numbers, -numbers])})


def contents(ring):
    rows = joined([numbered([]), *ring.parts()])
    np.testing.assert_array_equal(rows["pair"], numbered(rows["number"], float)["pair"])
    return rows["number"].tolist()


@given(st.integers(1, 20), st.lists(st.tuples(st.integers(0, 30), st.booleans()), max_size=40))
def test_it_holds_the_latest_rows_whichever_additions_are_rolled_back(capacity, additions):
    ring, expected, first = Ring(), [], 0
    for count, is_kept in additions:
        numbers = list(range(first, first := first + count))
        added = ring.added(numbered(numbers), capacity)
        assert contents(added) == (expected + numbers)[-capacity:]
        assert contents(ring) == expected
        assert added.size <= 2 * capacity
        if is_kept:
            ring, expected = added, contents(added)


def test_it_grows_as_it_fills_and_is_then_written_in_place():
    ring = Ring().added(numbered(range(10)), 1000)
    assert ring.size == 10
    ring = ring.added(numbered(range(10)), 1000)
    assert ring.size == 40
    for _ in range(100):
        ring = ring.added(numbered(range(10)), 1000)
    arrays = ring.arrays
    for _ in range(300):
        ring = ring.added(numbered(range(10)), 1000)
    assert ring.arrays["pair"] is arrays["pair"]
    assert ring.size == 1010


def test_a_wider_dtype_is_not_cut():
    ring = Ring().added(numbered([1, 2], "int8"), 9).added(numbered([0.5], "float32"), 9)
    assert contents(ring) == [1, 2, 0.5]
