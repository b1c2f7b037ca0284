"""Threads and processes that share a directory, a logger, an error file, statistics or BLAS."""

import gc
import json
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from environments import Counting
from helpers import python, regression, regressor, unbounded

import baselines_fit as bf
from baselines_fit.storage.files import pack, read_npz, unpack

SECOND_WRITER = """
import sys, baselines_fit as bf
try:
    bf.TabularLogger(sys.argv[1]).close()
    print("let in")
except ValueError as error:
    print(error)
"""


def is_held(directory):
    return "being written by another process" in python(SECOND_WRITER, directory)


def in_threads(function, count):
    """Switching threads very often brings out races that would otherwise be rare."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(function, range(count)))
    finally:
        sys.setswitchinterval(interval)


def test_a_run_that_copies_its_directory_still_holds_it(tmp_path):
    with bf.TabularLogger(tmp_path / "run"):
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        assert is_held(tmp_path / "run")
        assert not is_held(tmp_path / "copy")
    assert not is_held(tmp_path / "run")
    assert (tmp_path / "run" / ".lock").exists()


def test_the_last_logger_of_a_process_frees_the_directory_from_any_thread(tmp_path):
    first = bf.TabularLogger(tmp_path)
    second = bf.TabularLogger(tmp_path)
    first.close()
    assert is_held(tmp_path)
    in_threads(lambda _: second.close(), 1)
    assert not is_held(tmp_path)


def test_a_directory_that_is_made_again_is_held_again(tmp_path):
    with bf.TabularLogger(tmp_path / "run"):
        shutil.rmtree(tmp_path / "run")
        with bf.TabularLogger(tmp_path / "run"):
            assert is_held(tmp_path / "run")


FORKS = """
import os, sys, time, baselines_fit as bf
log = bf.TabularLogger(sys.argv[1])
if os.fork() == 0:
    log.close()
    try:
        bf.TabularLogger(sys.argv[1])
    except ValueError:
        print("refused", flush=True)
    os._exit(0)
os.wait()
parent = os.getpid()
if os.fork() == 0:
    while os.getppid() == parent:
        time.sleep(0.01)
    bf.TabularLogger(sys.argv[1])
    print("let in", flush=True)
os._exit(0)
"""


def test_a_forked_child_neither_frees_the_directory_nor_keeps_it(tmp_path):
    assert python(FORKS, tmp_path, OPENBLAS_NUM_THREADS="1").split("\n") == ["refused", "let in"]


def test_two_threads_cannot_train_into_one_directory(tmp_path):
    refusals = []

    def second_run(_):
        with pytest.raises(ValueError, match="another run of this process") as refusal:
            bf.train(Counting, tmp_path, baseline=Meddling, resume=True)
        refusals.append(refusal)

    class Meddling(bf.ZeroBaseline):
        def fit(self, paths):
            in_threads(second_run, 1)
            return super().fit(paths)

    bf.train(Counting, tmp_path, iterations=1, steps=20, baseline=Meddling)
    assert len(refusals) == 1
    assert len(bf.read_log(tmp_path)) == 1


@pytest.mark.parametrize("keys", [("a", "b"), ("a", "a")], ids=["own keys", "one key"])
def test_two_threads_lose_and_repeat_no_value(keys, tmp_path):
    def record(thread):
        for number in range(thread, 600, 2):
            log.record_tabular(keys[thread], number)
            log.dump_tabular()

    with bf.TabularLogger(tmp_path) as log:
        in_threads(record, 2)
    table = bf.read_log(tmp_path)
    values = np.concatenate([table[key].dropna() for key in set(keys)])
    assert sorted(values) == list(range(600))
    assert log.rows_written == len(table)


def test_the_fits_of_two_threads_each_get_a_whole_row(tmp_path):
    def fit(thread):
        model = unbounded(logger=log, optimizer=bf.AdamOptimizer(max_epochs=1))
        for _ in range(20):
            model.fit(*regression(20))
            log.dump_tabular()

    with bf.TabularLogger(tmp_path) as log:
        in_threads(fit, 2)
    assert bf.read_log(tmp_path)[["LossBefore", "LossAfter"]].notna().sum().tolist() == [40, 40]
    assert log.rows_written == 40


def test_each_thread_has_its_own_prefix_or_else_the_main_threads():
    log = bf.TabularLogger()
    both_inside = threading.Barrier(2)

    def record(thread):
        with log.tabular_prefix(f"{thread}/"):
            both_inside.wait()
            log.record_tabular("own", thread)
            both_inside.wait()
        log.record_tabular("plain", 2)

    with log.tabular_prefix("main/"):
        in_threads(record, 2)
    assert log.current_row == {"0/own": 0, "1/own": 1, "main/plain": 2}


def fails_eight_times(file, number):
    xs, ys = regression(20)
    model = unbounded(error_file=file, on_nonfinite="raise")
    for failure in range(8):
        xs[0] = [np.nan, number, failure, 0]
        with pytest.raises(bf.NonFiniteError):
            model.fit(xs, ys)


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_every_failure_into_one_error_file_gets_its_own_record(kind, tmp_path):
    file = tmp_path / "errors.jsonl"
    if kind == "threads":
        in_threads(lambda number: fails_eight_times(file, number), 4)
    else:
        bf.run_workers(fails_together, 4, file, start_method="spawn")
    names = [json.loads(line)["file"] for line in file.read_text().splitlines()]
    assert sorted(names) == [f"errors-{number:04d}.npz" for number in range(1, 33)]
    marks = set()
    for name in names:
        with np.load(tmp_path / name) as record:
            marks.add(tuple(record["xs"][0, 1:3]))
    assert len(marks) == 32


def fails_together(group, file):
    unbounded().force_compile()
    group.allreduce(0)
    fails_eight_times(file, group.rank)


def feeds_both(group, pair):
    def feed(which):
        for _ in range(3000):
            pair[which].feed(1.0)

    group.allreduce(0)
    in_threads(feed, 2)


def test_threads_of_two_processes_feed_two_statistics():
    pair = [bf.SharedStats(1), bf.SharedStats(1)]
    bf.run_workers(feeds_both, 2, pair, start_method="spawn")
    assert [stats.n for stats in pair] == [6000, 6000]


def fits_in_threads():
    from threadpoolctl import ThreadpoolController

    xs, ys = regression()
    regressor().fit(xs, ys)  # This loads SciPy's BLAS.
    blas = ThreadpoolController().select(user_api="blas")
    # A limit that is set for good, by a thread that then ends, stands for a machine of three cores.
    in_threads(lambda _: blas.limit(limits=3), 1)

    def threads():
        return {library["num_threads"] for library in blas.info()}

    seen = []

    def fit(pause=lambda: None):
        class Watched(bf.PenaltyLbfgsOptimizer):
            def minimize(self, *arguments):
                pause()
                seen.append(threads())
                return super().minimize(*arguments)

        model = bf.GaussianMLPRegressor((4,), 1, optimizer=Watched(), seed=0)
        model.fit(xs, ys)
        return model.get_param_values().tobytes()

    results = [fit()]
    with ThreadPoolExecutor(2) as pool:
        results.append(pool.submit(fit).result())
        assert threads() == {3}

        # The fit that began first also ends first, while the second is under way.
        began = [threading.Event(), threading.Event()]
        first = pool.submit(fit, lambda: (began[0].set(), began[1].wait()))
        began[0].wait()
        second = pool.submit(fit, lambda: (began[1].set(), first.result()))
        results += [first.result(), second.result()]
    assert seen == [{1}] * 4
    assert len(set(results)) == 1
    assert threads() == {3}
    with blas.limit(limits=2):
        assert threads() == {2}, "the program can no longer set its own limit"


def test_blas_has_one_thread_in_every_fit_and_gets_its_threads_back():
    python("from parallel.test_shared_use import fits_in_threads; fits_in_threads()")


@pytest.mark.parametrize("read", [read_npz, lambda file: unpack(file.read_bytes())])
def test_threads_read_arrays_though_a_collection_interrupts_their_parsing(read, tmp_path):
    file = tmp_path / "arrays.npz"
    file.write_bytes(pack({"a": np.arange(3)}))

    def reads(depth):
        if depth:  # Python mixes up the depths of the threads' stacks, so they must differ.
            return reads(depth - 1)
        for _ in range(200):
            assert read(file)["a"].tolist() == [0, 1, 2]

    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda phase, info: time.sleep(1e-6))
    gc.set_threshold(1, 10**6, 10**6)
    try:
        in_threads(reads, 4)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
