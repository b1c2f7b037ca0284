"""Adam's compiled loop: through the critics, in a pool of threads, and in a group."""

import os
import signal
import threading

import numpy as np
import pytest
from helpers import wait_for

import baselines_fit as bf
from baselines_fit.data.batch import Batch
from baselines_fit.engines.adam import AdamState, Minibatches
from baselines_fit.engines.base import Engine
from baselines_fit.engines.choice import build_engine
from baselines_fit.engines.fused import stepping
from baselines_fit.engines.fused.engine import FusedEngine
from baselines_fit.engines.fused.task_queue import YIELD_ADDRESS
from baselines_fit.engines.losses import NegativeLogLikelihood
from baselines_fit.engines.soft_value import ClippedDoubleQ, SoftValue
from baselines_fit.networks.layers import mlp
from baselines_fit.networks.network import Network
from baselines_fit.networks.squashed import SquashedGaussian
from baselines_fit.networks.towers import normed_mlp
from baselines_fit.parallel.group import ALONE


def descent(engine, params, loss, columns, sizes, max_norm=np.inf):
    """Return a function that takes the steps. With so large an ε, they follow the gradient."""
    zeros = np.zeros(engine.network.trainable, np.float32)
    batch = Batch(columns, np.random.default_rng(0).permutation(sum(sizes)))
    steps = [Minibatches(batch, np.cumsum([0, *sizes]), np.tile([100, 0.1, 1], (len(sizes), 1)))]
    arguments = AdamState(params, zeros, zeros), steps, loss, max_norm

    def run(group=ALONE, threads=1, kind=FusedEngine):
        return np.array(kind.descend(engine, *arguments, group, threads)[1:])

    return run


def actors(observed=17, actions=6, hidden=(128, 128), pessimism=0.7, std=1.0, bad=None):
    rng = np.random.default_rng(0)
    tower = normed_mlp((observed, 128, 128, 2 * actions))
    actor = Network(observed, actions, tower, "shared", init_std=std)
    tower = normed_mlp((observed + actions, *hidden, 1))
    critic = Network(observed + actions, 1, tower, "vector", learn_std=False)
    twins = np.stack([critic.initial_params(rng, "float32") for _ in range(2 if pessimism else 1)])
    scale = 2 * np.float32(np.arange(actions) != 1)
    value = ClippedDoubleQ(build_engine("fused", critic, "float32"), twins, pessimism, scale)
    loss = SoftValue(SquashedGaussian(actions), value, 0.1)
    sizes = [128, 127, 65, 3] * 3
    widths = {"inputs": observed, "noise": actions}
    columns = {name: rng.standard_normal((sum(sizes), n), np.float32) for name, n in widths.items()}
    if bad:
        {**columns, "twins": twins}[bad][1, 0] = np.nan
    params = actor.initial_params(rng, "float32")
    return descent(build_engine("fused", actor, "float32"), params, loss, columns, sizes)


def regressions(sizes, widths=(40, 300, 130, 2), seed=0, max_norm=0.5):
    rng = np.random.default_rng(seed)
    network = Network(widths[0], widths[-1], mlp(widths, "tanh"), "vector")
    shapes = {"inputs": (sum(sizes), widths[0]), "targets": (sum(sizes), widths[-1])}
    columns = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    params = network.initial_params(np.random.default_rng(0), "float32")
    engine = build_engine("fused", network, "float32")
    return descent(engine, params, NegativeLogLikelihood(), columns, sizes, max_norm)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"observed": 3, "actions": 1, "pessimism": 1.0, "std": 0.02},
        {"observed": 31, "actions": 17, "hidden": (20,), "pessimism": 0.0, "std": 3.0},
        {"observed": 16, "actions": 2, "hidden": ()},
    ],
)
def test_the_actor_takes_the_open_engines_steps(settings):
    run = actors(**settings)
    for ours, theirs in zip(run(), run(kind=Engine), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3 * np.abs(theirs).max())


@pytest.mark.parametrize("bad", ["inputs", "noise", "twins"])
def test_a_nan_reaches_the_actors_state(bad):
    assert np.isnan(actors(bad=bad)()).any()


UNEVEN = [400, 64, 0, 333, 1] * 2


@pytest.mark.skipif(not YIELD_ADDRESS, reason="without sched_yield, one thread takes the steps")
@pytest.mark.parametrize(
    "make", [actors, lambda: regressions(UNEVEN), lambda: regressions(UNEVEN, max_norm=np.inf)]
)
def test_a_team_gives_the_bits_of_one_thread(make, monkeypatch):
    teams = []
    run_tasks = stepping.run_tasks
    monkeypatch.setattr(stepping, "run_tasks", lambda *a: teams.append(a[1]) or run_tasks(*a))
    run, before = make(), threading.active_count()
    for threads in (2, 5):
        np.testing.assert_array_equal(run(threads=threads), run())
    assert teams[0] == 2
    assert threading.active_count() == before


def test_a_team_ends_when_ctrl_c_comes_before_its_leader_begins(monkeypatch):
    run_tasks = stepping.run_tasks

    def interrupted(make_worker, *rest):
        def unless_leader():
            if threading.current_thread() is threading.main_thread():
                raise KeyboardInterrupt
            return make_worker()

        run_tasks(unless_leader, *rest)

    monkeypatch.setattr(stepping, "run_tasks", interrupted)
    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        regressions(UNEVEN)(threads=3)
    assert threading.active_count() == before


def test_a_team_does_without_helpers_that_cannot_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    run = regressions(UNEVEN)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    np.testing.assert_array_equal(run(threads=3), run())


class InPython:
    """The same group, which the compiled loop does not know."""

    def __init__(self, group):
        self.rank, self.size, self.allreduce = group.rank, group.size, group.allreduce


def test_the_compiled_exchange_gives_the_bits_of_pythons_and_mixes_with_it():
    def work(group):
        run = regressions([[90, 30, 0], [0, 7, 0], [200, 1, 5]][group.rank] * 9, seed=group.rank)
        mixed = InPython(group) if group.rank == 1 else group
        return run(group, threads=2), run(InPython(group)), run(mixed)

    regressions([1])()  # The workers need not each compile.
    results = np.array(bf.run_workers(work, 3))
    assert results.any()
    assert (results == results[0, 0]).all()


@pytest.mark.parametrize(("fault", "message"), [("kill", "rank 1"), ("other", "out of step")])
def test_the_compiled_exchange_notices_a_rank_that_is_lost(fault, message):
    def work(group):
        regressions([8] * 3)(group)
        if group.rank == 1 and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        regressions([8] * 3, widths=(4, 5 + 20 * group.rank, 1))(group)

    with pytest.raises(bf.WorkerError, match=message):
        bf.run_workers(work, 2, timeout=30)


def test_a_rank_that_waits_in_the_compiled_exchange_hears_a_signal():
    def work(group):
        if group.rank == 1:
            wait_for(lambda: group._rendezvous.why_gone(0))
            return
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        regressions([8])(group)

    regressions([1])()
    with pytest.raises(bf.WorkerError, match="rank 0 raised KeyboardInterrupt"):
        bf.run_workers(work, 2)
