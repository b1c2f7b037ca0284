"""Groups themselves: how they start, and how they end when something goes wrong."""

import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from groups import BOTH_KINDS, NEEDS_MPI, on_mpi, on_shared_memory
from helpers import (
    ROOT,
    assert_same_state,
    is_running,
    python,
    regression,
    regressor,
    unbounded,
    wait_for,
)

import baselines_fit as bf
from baselines_fit.fitting.model import core_of
from baselines_fit.optimizers.objective import Objective

XS, YS = regression()


def exchanges(group):
    long = np.arange(300_000.0)  # More than a slot holds.
    np.testing.assert_array_equal(group.allreduce(long * group.rank), long * 3)
    np.testing.assert_array_equal(group.broadcast(long + group.rank), long)
    assert group.allreduce(np.ones((2, 3), "f")[:, ::2]).tolist() == [[3, 3], [3, 3]]
    assert group.allreduce(np.zeros(0)).shape == (0,)
    assert group.allreduce(True) == 3
    assert [group.allreduce(turn + group.rank) for turn in range(500)] == [
        3 * turn + 3 for turn in range(500)
    ]
    with pytest.raises(bf.WorkerError, match="out of step"):
        group.allreduce(np.zeros(1 + (group.rank == 2)))
    return group.rank, group.size


@BOTH_KINDS
def test_exchanges(launch):
    assert launch(exchanges, 3) == [(0, 3), (1, 3), (2, 3)]


def lost_inside_fit(group, how, folder):
    def fail(*arguments):
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise RuntimeError("no more")

    regressor(group=group).fit(XS, YS)  # A rank that is still compiling would only be stopped.
    (folder / f"pid{group.rank}").write_text(str(os.getpid()))
    if group.rank == 1:
        Objective.differentiate = fail
    model = regressor(group=group)
    try:
        model.fit(XS, YS)
    except bf.WorkerError as error:
        assert_same_state(model, regressor())
        (folder / f"saw{group.rank}").write_text(str(error))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "how", "message"),
    [
        (on_shared_memory, "killed", "rank 1 was killed by signal 9"),
        (on_shared_memory, "raises", "rank 1 raised RuntimeError: no more"),
        pytest.param(on_mpi, "raises", "RuntimeError: no more", marks=NEEDS_MPI),
    ],
)
def test_a_rank_is_lost_inside_fit(launch, how, message, tmp_path):
    with pytest.raises(bf.WorkerError, match=message):
        launch(lost_inside_fit, 3, how, tmp_path)
    assert ["rank 1" in (tmp_path / f"saw{rank}").read_text() for rank in (0, 2)] == [True, True]
    assert not any(is_running(int(file.read_text())) for file in tmp_path.glob("pid*"))


def stays_away(group, how, folder):
    group.allreduce(0)
    if how == "late":  # Set only now, since starting can take longer than this.
        group._timeout = getattr(group, "_rendezvous", group).timeout = 0.5
    if group.rank == 3:
        if how == "raises":
            raise KeyError("outside any exchange")
        return time.sleep(4 * (how == "late"))
    with pytest.raises(bf.WorkerError) as caught:
        group.allreduce(0)
    (folder / str(group.rank)).write_text(str(caught.value))


@pytest.mark.slow
@BOTH_KINDS
@pytest.mark.parametrize(
    ("how", "message"),
    [("raises", "raised KeyError"), ("returns", "has "), ("late", "stayed away")],
)
def test_a_rank_that_stays_away_is_named(launch, how, message, tmp_path):
    if how == "raises":
        with pytest.raises(bf.WorkerError, match="outside any exchange"):
            launch(stays_away, 4, how, tmp_path)
    else:
        launch(stays_away, 4, how, tmp_path)
    for rank in range(3):
        assert (tmp_path / str(rank)).read_text().startswith(f"rank 3 {message}")


def waits(group):
    group.allreduce(0)
    time.sleep(2 * group.rank)
    start = time.process_time()
    group.allreduce(0)
    return time.process_time() - start


@BOTH_KINDS
def test_waiting_burns_no_core(launch):
    assert launch(waits, 2)[0] < 0.5


def many_fits(group):
    model, readings = unbounded(group=group, optimizer=bf.LbfgsOptimizer(2)), []
    for fits in (5, 100, 100):
        for _ in range(fits):
            model.fit(XS, YS)
        gc.collect()
        tracemalloc.start()
        readings.append((len(os.listdir("/dev/fd")), tracemalloc.get_traced_memory()[0]))
    return np.diff(readings, axis=0).min(axis=0)  # A leak shows in both; a table's growth in one.


@BOTH_KINDS
@pytest.mark.slow
def test_many_fits_leak_nothing(launch):
    for handles, memory in launch(many_fits, 2):
        assert handles == 0
        assert memory < 100_000


def fit_own_share(group):
    model = regressor(group=group, seed=group.rank)
    model.fit(XS[group.rank :: group.size], YS[group.rank :: group.size])
    assert pickle.loads(pickle.dumps(model)).fit(XS, YS).rows == 300  # It left the group behind.
    return model.get_param_values().tobytes()


def own_process(model, rank, results):
    model.init_rank(rank)
    model.fit(XS[rank::3], YS[rank::3])
    core_of(model).options.logger.dump_tabular()
    results.put(model.get_param_values().tobytes())


def start_both_ways(method, folder):
    regressor(threads=2, optimizer=bf.PenaltyLbfgsOptimizer(1)).fit(*regression(50_000))
    expected = bf.run_workers(fit_own_share, 3, start_method=method)
    gc.collect()
    handles = os.listdir("/dev/fd")
    assert bf.run_workers(fit_own_share, 3, start_method=method) == [expected[0]] * 3
    gc.collect()
    assert os.listdir("/dev/fd") == handles

    model, context = regressor(logger=bf.TabularLogger(folder)), multiprocessing.get_context(method)
    model.init_par_objs(3)
    model.force_compile()
    assert_same_state(model, regressor(), generator=True)
    results = context.SimpleQueue()
    for rank in (1, 2):
        context.Process(target=own_process, args=(model, rank, results)).start()
    own_process(model, 0, results)
    assert [results.get() for _ in range(3)] == expected
    assert len(Path(folder, "progress.csv").read_text().splitlines()) == 2


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_every_start_method_after_a_threaded_fit(method, tmp_path):
    code = "import sys, parallel.test_workers as t; t.start_both_ways(*sys.argv[1:]); print('done')"
    assert python(code, method, tmp_path) == "done"


def dies_after_joining(model):
    model.init_rank(1)
    os.kill(os.getpid(), signal.SIGKILL)


def test_ones_own_process_dies_unreaped_or_never_comes():
    model = regressor()
    with pytest.raises(ValueError, match="init_par_objs"):
        model.init_rank(0)
    model.init_par_objs(2, timeout=0.2)
    model.init_rank(0)
    with pytest.raises(bf.WorkerError, match="rank 1 stayed away for over 0.2 s"):
        model.fit(XS, YS)
    model.init_par_objs(2, timeout=60)
    multiprocessing.get_context("spawn").Process(target=dies_after_joining, args=(model,)).start()
    model.init_rank(0)
    with pytest.raises(bf.WorkerError, match="rank 1 .* died"):
        model.fit(XS, YS)


def sleeps(group):
    os.write(1, f"{os.getpid()}\n".encode())
    time.sleep(100)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent(method, number):
    start = f"t.bf.run_workers(t.sleeps, 2, start_method='{method}')"
    code = f"import parallel.test_workers as t; {start}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT / "tests", **pipes) as parent:
        workers = [int(parent.stdout.readline()) for _ in range(2)]
        parent.send_signal(number)
        # Leaving the block waits for the parent, which might wait for its workers to wake.
        wait_for(lambda: not any(map(is_running, workers)))
