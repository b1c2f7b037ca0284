"""A damaged file is read rightly or refused with one message, in little time and memory."""

import time
import tracemalloc
import warnings

import numpy as np
import pytest
from helpers import assert_same_state, episodes, regressor
from hypothesis import given, settings
from hypothesis import strategies as st

import baselines_fit as bf
from baselines_fit.storage.files import MAX_BYTES
from baselines_fit.tables.reader import parse_table
from baselines_fit.tables.text import read_text

MANY = settings(max_examples=150)
# A reader that trusted a damaged length would need far more than these, for files of kilobytes.
MOST_SECONDS = 5
MOST_BYTES = 2**25
ROWS = [{"Step": step, "Return": 1.25 * step - 7, "Loss": 100 / (step + 3)} for step in range(12)]


def flip(data, start, length):
    return data[:start] + bytes([data[start] ^ (1 << length % 8)]) + data[start + 1 :]


def cut(data, start, length):
    return data[:start]


def zero(data, start, length):
    return (data[:start] + bytes(length) + data[start + length :])[: len(data)]


def drop(data, start, length):
    return data[:start] + data[start + length :]


def repeat(data, start, length):
    return data[: start + length] + data[start:]


@st.composite
def damaged(draw, data, ways=(flip, cut, zero, drop, repeat)):
    """Return the damaged bytes, and where the damage begins. An archive's index is at its end."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    first = rng.choice([0, max(0, len(data) - 600)])
    start = int(rng.integers(first, len(data)))
    return rng.choice(ways)(data, start, int(rng.integers(1, 65))), start


def read_or_refused(read, file, data):
    """Return what is read from these bytes, or None if they are refused."""
    file.write_bytes(data)
    started = time.process_time()
    tracemalloc.start()
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return read(file)
    except ValueError as error:
        message = str(error)
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < MOST_BYTES
        assert time.process_time() - started < MOST_SECONDS
    assert file.name in message
    assert len(message) < 2000
    return None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    bf.save(regressor(hidden_sizes=(4,)), folder / "model.npz")
    paths = episodes(count=3, length=500)
    paths[0]["terminated"] = True
    bf.write_rollouts(folder / "rollouts.npz", [paths[:2], paths[2:]])
    with np.load(folder / "rollouts.npz") as archive:
        np.savez(folder / "uncompressed.npz", **archive)
    with bf.TabularLogger(folder / "run") as log:
        for row in ROWS:
            for key, value in row.items():
                log.record_tabular(key, value)
            log.dump_tabular()
    bf.read_log(folder / "run")  # Its imports do not count.
    return folder


def assert_same_rollouts(first, second):
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize(
    ("name", "read", "assert_same"),
    [
        ("model.npz", bf.load, assert_same_state),
        ("rollouts.npz", bf.read_rollouts, assert_same_rollouts),
        ("uncompressed.npz", bf.read_rollouts, assert_same_rollouts),
    ],
)
@MANY
@given(st.data())
def test_an_archive_is_read_as_it_was_written_or_refused(folder, name, read, assert_same, choices):
    right = read(folder / name)
    data, _ = choices.draw(damaged((folder / name).read_bytes()))
    result = read_or_refused(read, folder / "damaged.npz", data)
    if result is not None:
        assert_same(result, right)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"(1500, 3)", b"(1500, 2)"), (b"terminated.npy", b"terminated.npx")],
    ids=["a smaller shape", "another name in the index"],
)
def test_damage_that_leaves_a_readable_archive(folder, old, new):
    before, found, after = (folder / "uncompressed.npz").read_bytes().rpartition(old)
    assert found
    assert read_or_refused(bf.read_rollouts, folder / "damaged.npz", before + new + after) is None


def table_rows(file):
    columns = parse_table(file, read_text(file, MAX_BYTES)).columns
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def log_rows(file):
    return bf.read_log(file).to_dict("records")


@pytest.mark.parametrize("read", [table_rows, log_rows])
@MANY
@given(st.data())
def test_the_rows_of_a_text_before_its_damage_are_right(folder, read, choices):
    """Text has no checksum, so a digit that has changed cannot be known from a true one."""
    whole = (folder / "run" / "progress.csv").read_bytes()
    data, start = choices.draw(damaged(whole))
    rows = read_or_refused(read, folder / "damaged.csv", data)
    untouched = max(0, whole[:start].count(b"\n") - 1)
    if rows is not None:
        assert rows[:untouched] == ROWS[:untouched]


@pytest.mark.parametrize("read", [table_rows, log_rows])
def test_a_text_that_lacks_its_last_rows_is_not_refused(folder, read):
    lines = (folder / "run" / "progress.csv").read_bytes().splitlines(keepends=True)
    assert read_or_refused(read, folder / "damaged.csv", b"".join(lines[:-2])) == ROWS[:-2]


def test_our_log_gives_its_whole_rows_wherever_it_is_cut(folder, tmp_path):
    whole = (folder / "run" / "progress.csv").read_bytes()
    (tmp_path / ".lock").touch()
    for end in range(len(whole)):
        rows = read_or_refused(log_rows, tmp_path / "progress.csv", whole[:end])
        assert rows == ROWS[: max(0, whole[:end].count(b"\n") - 1)]


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    pytest.importorskip("tensorboard")
    folder = tmp_path_factory.mktemp("events")
    with bf.TabularLogger() as log:
        log.add_tensorboard_output(folder)
        for row in ROWS:
            log.record_tabular("Return", row["Return"])
            log.dump_tabular()
    (file,) = folder.iterdir()
    bf.read_log(file)
    return file


def test_events_that_are_cut_give_their_whole_points(events):
    rows = read_or_refused(log_rows, events.with_suffix(".damaged"), events.read_bytes()[:-1])
    assert [row["Return"] for row in rows] == [row["Return"] for row in ROWS[:-1]]


@MANY
@given(st.data())
def test_every_point_that_is_read_from_events_is_right(events, choices):
    data, _ = choices.draw(damaged(events.read_bytes()))
    rows = read_or_refused(log_rows, events.with_suffix(".damaged"), data)
    for row in rows or []:
        assert row["Return"] == ROWS[int(row["step"])]["Return"]
