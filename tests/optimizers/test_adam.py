"""Adam against the algorithm written out, and how it is fed."""

import signal
import tracemalloc

import numpy as np
import pytest
from helpers import STD_KINDS, assert_same_state, r_squared, regression, regressor, unbounded
from hypothesis import given
from hypothesis import strategies as st

import baselines_fit as bf
from baselines_fit.engines.fused.engine import FusedEngine
from baselines_fit.optimizers import minibatches
from baselines_fit.optimizers.descent import edges_of
from baselines_fit.parallel.threads import available_threads

XS, YS = regression()
RAW = {"normalize_inputs": False, "normalize_outputs": False, "learn_std": False}


@pytest.mark.parametrize("options", [{}, {"decay": "linear"}, {"max_grad_norm": 0.5}], ids=str)
def test_the_published_algorithm(engine, options):
    adam = bf.AdamOptimizer(0.05, 6, 300, **options)
    model = unbounded(hidden_sizes=(), optimizer=adam, dtype="float64", engine=engine, **RAW)
    theta, m, v = model.get_param_values(trainable=True), 0, 0
    design = np.hstack([XS, np.ones((300, 1))])
    for t in range(1, 13):
        g = design.T @ (design @ theta - YS[:, 0]) / 300
        g *= min(1, options.get("max_grad_norm", np.inf) / np.linalg.norm(g))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        rate = 0.05 * (1 - (t - 1) % 6 / 6 if "decay" in options else 1)
        theta = theta - rate * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    assert [model.fit(XS, YS).evaluations for _ in range(2)] == [6, 6]
    np.testing.assert_allclose(model.get_param_values(trainable=True), theta, rtol=1e-10)


@pytest.mark.parametrize("std", STD_KINDS, ids=str)
@pytest.mark.parametrize(
    "feeding", [{}, {"sampling": "replacement"}, {"shuffle_buffer": 100}], ids=str
)
def test_the_engines_agree(std, feeding):
    adam = bf.AdamOptimizer(0.01, 2, 70, max_grad_norm=1, **feeding)
    settings = {"optimizer": adam, "hidden_nonlinearity": "sigmoid", "hidden_sizes": (33, 5), **std}
    models = [unbounded(engine=e, dtype="float64", **settings) for e in ("fused", "pytensor")]
    for model in models:
        model.fit(XS, YS, weights=np.linspace(0, 1, 300))
    for name, array in models[0].state_dict().items():
        np.testing.assert_allclose(array, models[1].state_dict()[name], atol=1e-9, err_msg=name)


def minibatches_of(monkeypatch, batchsize=None, **feeding):
    seen, rates, descend = [], [], FusedEngine.descend

    def spy(engine, start, pieces, *arguments):
        pieces = list(pieces)
        for batch, edges, schedule in pieces:
            seen.extend(np.split(batch["inputs"][:, 0].astype(int), edges)[1:-1])
            rates.extend(schedule[:, 1] / schedule[:, 2] * 1e-8)
        return descend(engine, start, pieces, *arguments)

    monkeypatch.setattr(FusedEngine, "descend", spy)
    adam = bf.AdamOptimizer(1e-6, 1, 64, **feeding)
    unbounded(1, optimizer=adam, batchsize=batchsize, **RAW).fit(
        np.arange(1025)[:, None], np.zeros(1025)
    )
    return seen, np.array(rates) * (1 - 0.9 ** np.arange(1, len(rates) + 1)) / 1e-6


@pytest.mark.parametrize("buffer", [None, 1, 100, 300, 5000])
def test_an_epoch_uses_each_row_once(monkeypatch, buffer):
    seen, _ = minibatches_of(monkeypatch, shuffle_buffer=buffer)
    assert {len(rows) for rows in seen} == {60, 61}
    order = np.concatenate(seen).tolist()
    assert sorted(order) == list(range(1025)) != order
    for step, rows in enumerate(seen):
        assert rows.max() < 61 * step + max(61, buffer or 1025)


@pytest.mark.parametrize("buffer", [None, 300])
def test_replacement_repeats_rows(monkeypatch, buffer):
    order = np.concatenate(
        minibatches_of(monkeypatch, sampling="replacement", shuffle_buffer=buffer)[0]
    )
    assert len(order) == 1025
    assert len(set(order)) / 1025 == pytest.approx(1 - 1 / np.e, abs=0.06)


def test_decay_spans_all_batches_of_a_fit(monkeypatch):
    _, rates = minibatches_of(monkeypatch, batchsize=205, decay="linear")
    np.testing.assert_allclose(rates, 1 - np.arange(20) / 20)


def test_the_shuffle_is_uniform():
    rng, orders = np.random.default_rng(0), np.empty((6000, 3), np.int64)
    for order in orders:
        minibatches._shuffle(rng.random(3), order)
    np.testing.assert_allclose(
        np.unique(orders, axis=0, return_counts=True)[1], [1000] * 6, rtol=0.1
    )


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(1, 9))
def test_rows_are_dealt_evenly(counts, parts):
    ranks = range(len(counts))
    sizes = np.array([np.diff(edges_of(np.array(counts), r, parts, 0, parts)) for r in ranks])
    assert sizes.sum(axis=1).tolist() == counts
    assert sizes.sum(axis=0).tolist() == [len(p) for p in np.array_split(range(sum(counts)), parts)]
    assert sizes.min() >= 0


def test_adam_backs_off_to_the_trust_region():
    report = regressor(optimizer=bf.AdamOptimizer(0.01, 50, 32)).fit(XS, YS)
    assert 0.007 < report.mean_kl <= 0.01
    assert report.evaluations < 30
    stalling = regressor(optimizer=bf.AdamOptimizer(0.01), step_size=1e-30)
    assert stalling.fit(XS, YS).stalled == 1
    assert stalling.state_dict()["optimizer.steps"] == 0


def test_first_order_optimizer_stops_at_its_tolerance():
    assert vars(bf.FirstOrderOptimizer()) == vars(bf.AdamOptimizer(1e-3, 1000, 32, tolerance=1e-6))
    model = unbounded(optimizer=bf.FirstOrderOptimizer(tolerance=1e-3), learn_std=False)
    assert 20 < model.fit(XS, YS).evaluations < 1000
    assert r_squared(model.predict(XS), YS) > 0.85


def test_mapped_data_trains_in_bounded_memory(tmp_path):
    peaks = []
    for rows in (1000, 500_000, 2_000_000):
        data = np.lib.format.open_memmap(tmp_path / f"{rows}.npy", "w+", np.float32, (rows, 5))
        data[:] = np.hstack(regression(rows))
        data[7, 0] = np.nan
        adam = bf.AdamOptimizer(0.01, 1, shuffle_buffer=2000)
        model = regressor(
            hidden_sizes=(8,), optimizer=adam, step_size=1, learn_std=False, on_nonfinite="drop"
        )
        tracemalloc.start()
        with pytest.warns(bf.NonFiniteWarning):
            model.fit(data[:, :4], data[:, 4])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]
    assert r_squared(model.predict(XS), YS) > 0.9
    assert np.isnan(data[7, 0])


def test_ctrl_c_reaches_the_compiled_loop():
    unbounded(optimizer=bf.AdamOptimizer()).fit(XS, YS)
    model = unbounded(optimizer=bf.AdamOptimizer(max_epochs=10**6))
    before, previous = model.state_dict(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(XS, YS)
    signal.signal(signal.SIGALRM, previous)
    assert_same_state(model, before)


@pytest.mark.parametrize(
    "optimizer",
    [
        bf.PenaltyLbfgsOptimizer(3, max_penalty_itr=1, initial_penalty=50),
        bf.AdamOptimizer(1e-3, 2, 20_000),
        bf.ConjugateGradientOptimizer(2),
    ],
    ids=lambda optimizer: optimizer.kind,
)
def test_threads_change_no_bit(optimizer):
    xs, ys = regression(60_001)
    models = [regressor(optimizer=optimizer, threads=n) for n in (1, 2, 5)]
    for model in models:
        assert not model.fit(xs, ys).stalled
        assert_same_state(model, models[0])
        np.testing.assert_array_equal(model.predict(xs), models[0].predict(xs))


def test_threads_keep_to_omp_num_threads(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    for value, threads in [("2", 2), ("8", 3), ("1,4", 1), ("", 3)]:
        monkeypatch.setenv("OMP_NUM_THREADS", value)
        assert available_threads() == threads
