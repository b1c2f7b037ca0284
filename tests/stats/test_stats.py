import copy
import multiprocessing
import os
import pickle
import signal

import numpy as np
import pytest
from groups import on_shared_memory
from helpers import assert_same_state, wait_for

import baselines_fit as bf

ROWS = np.random.default_rng(0).normal(5, 2, size=(4000, 3))


def test_batches_give_the_moments_of_all_rows():
    stats = bf.RunningMeanStd(epsilon=0, shape=(3,))
    mean, var, _ = stats.shared_variables()
    for batch in np.split(ROWS[:12], [3, 7, 7]):
        stats.update(batch)
    expected = [ROWS[:12].mean(0), ROWS[:12].var(0)]
    np.testing.assert_allclose([stats.mean, stats.var], expected)
    np.testing.assert_allclose([mean.get_value(), var.get_value()], expected)
    stats.update_from_moments(ROWS[12:].mean(0), ROWS[12:].var(0), 3988)
    np.testing.assert_allclose([stats.mean, stats.var], [ROWS.mean(0), ROWS.var(0)])
    assert stats.count == 4000
    assert bf.update_mean_var_count_from_moments(0, 0, 3, 4, 0, 1) == (1, 3, 4)


@pytest.mark.parametrize(
    ("bad", "message", "shared_message"),
    [
        ([1, np.inf], "inf at", "inf in column 1"),
        ([1e200, 0], "not be finite", "not be finite"),
        ([[1]], "shape", "must have 2 values"),
    ],
)
def test_a_bad_update_changes_nothing(bad, message, shared_message):
    stats, shared = bf.RunningMeanStd(), bf.SharedStats(2)
    with pytest.raises(ValueError, match=message):
        stats.update(bad)
    assert (stats.mean, stats.var, stats.count) == (0, 1, 1e-4)
    shared.feed([1, 2])
    with pytest.raises(ValueError, match=shared_message):
        shared.feed(bad)
    assert (shared.m.tolist(), shared.n) == ([1, 2], 1)


def feeds(group, stats):
    group.allreduce(0)
    for row in ROWS[group.rank :: group.size]:
        stats.feed(row)


def test_four_processes_feed_one():
    stats = bf.SharedStats(3)
    on_shared_memory(feeds, 4, stats)
    assert stats.n == 4000
    np.testing.assert_allclose([stats.m, stats.v], [ROWS.mean(0), ROWS.var(0)])


def dies_while_writing(stats):
    from baselines_fit.stats import shared

    stats.feed([1])
    shared.fence = lambda: os.kill(os.getpid(), signal.SIGKILL)
    stats.feed([1000])


def test_a_feeder_is_killed_with_the_lock_in_hand():
    stats = bf.SharedStats(1)
    process = multiprocessing.get_context("spawn").Process(target=dies_while_writing, args=(stats,))
    process.start()
    process.join()
    stats.feed(3)
    assert (process.exitcode, stats.m, stats.v, stats.n) == (-9, 2, 1, 2)


def awaits_new_values(stats):
    stats.feed(0)
    wait_for(lambda: stats.m == 7)


def test_running_workers_see_a_load():
    stats = bf.SharedStats(1)
    process = multiprocessing.get_context("spawn").Process(target=awaits_new_values, args=(stats,))
    process.start()
    wait_for(lambda: stats.n)
    stats.load_state_dict({"m": [7], "v": [1], "n": 5})
    process.join()
    assert process.exitcode == 0


def test_normalizers():
    online, static = bf.Normalizer(3), bf.StaticNormalizer(3)
    for row in ROWS[:20]:
        scaled = online(row[None])
        np.testing.assert_array_equal(static(row), row)
    expected = (ROWS[:20] - ROWS[:20].mean(0)) / np.sqrt(ROWS[:20].var(0) + 1e-6)
    np.testing.assert_allclose(scaled, expected[-1:], strict=True)
    static.offline_stats.merge(static.online_stats)
    static.online_stats.zero()
    np.testing.assert_allclose(static(ROWS[0]), expected[0])
    assert (static.online_stats.n, static.offline_stats.n) == (1, 20)
    online.stats.load(static.online_stats)
    assert online.stats.n == 1
    assert isinstance(bf.Normalizer(1)(2.0), float)


@pytest.mark.parametrize(
    "kind", [bf.Normalizer, bf.StaticNormalizer, bf.SharedStats, bf.RunningMeanStd]
)
def test_copies_are_snapshots(kind):
    def feed(stats):
        getattr(stats, "feed", getattr(stats, "update", stats))([4.0])

    stats, loaded = kind(1), kind(1)
    feed(stats)
    state = stats.state_dict()
    loaded.load_state_dict(state)
    copies = [loaded, pickle.loads(pickle.dumps(stats)), copy.deepcopy(stats)]
    feed(stats)
    for each in copies:
        assert_same_state(each, state)
