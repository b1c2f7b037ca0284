"""Fits across ranks against one process. Each launch runs many cases, since a start is slow."""

import warnings

import numpy as np
import pytest
from groups import BOTH_KINDS
from helpers import (
    BASELINES,
    Row,
    assert_same_state,
    episodes,
    r_squared,
    regression,
    regressor,
    score,
    unbounded,
)

import baselines_fit as bf

XS, YS = regression(600)
WEIGHTS = np.linspace(0, 2, 600)
FULL_BATCH = [
    {},
    {"use_trust_region": False, "hidden_nonlinearity": "tanh", "adaptive_std": True},
    {"optimizer": bf.ConjugateGradientOptimizer(), "hidden_nonlinearity": "tanh"},
    {"optimizer": bf.AdamOptimizer(0.01, 5, 600, max_grad_norm=0.1)},
    {"engine": "pytensor", "hidden_sizes": (5,), "optimizer": bf.PenaltyLbfgsOptimizer(5)},
    {"engine": "pytensor", "hidden_sizes": (5,), "optimizer": bf.AdamOptimizer(0.01, 5, 600)},
]


def shard(group, items):
    edges = len(items) * np.arange(group.size + 1) ** 2 // group.size**2
    return items[edges[group.rank] : edges[group.rank + 1]]


def full_batch_fits(group=None):
    own, seed = (
        (lambda items: shard(group, items), group.rank) if group else (lambda items: items, 0)
    )
    results = []
    for number, settings in enumerate(FULL_BATCH):
        model = regressor(dtype="float64", group=group, seed=seed, **settings)
        report = model.fit(own(XS), own(YS), weights=own(WEIGHTS) if number % 2 else None)
        results.append((model.state_dict(), [report.loss_after, report.total_kl, report.rows]))
    linear = bf.LinearFeatureBaseline(3, group=group, logger=(log := Row()))
    for data_seed in (0, 1):
        linear.fit(own(episodes(30, seed=data_seed)))
    del log["vf_FitTime"]
    return [*results, (linear.state_dict(), list(log.values()))]


@pytest.mark.slow
@BOTH_KINDS
@pytest.mark.parametrize("workers", [2, 3, 5])
def test_full_batch_fits_match_one_process(launch, workers):
    alone, ranks = full_batch_fits(), launch(full_batch_fits, workers)
    for (state, figures), *theirs in zip(alone, *ranks, strict=True):
        for their_state, their_figures in theirs:
            assert_same_state(their_state, theirs[0][0])
            np.testing.assert_allclose(their_figures, figures, rtol=1e-6, atol=1e-6)
        for name in state.keys() - {"generator"}:
            np.testing.assert_allclose(theirs[0][0][name], state[name], rtol=0, atol=1e-6)


def minibatch_fits(group=None):
    own = (lambda items: shard(group, items)) if group else (lambda items: items)
    results = []
    for feeding in ({}, {"sampling": "replacement"}, {"shuffle_buffer": 100}):
        model = unbounded(
            optimizer=bf.AdamOptimizer(0.003, 30, 32, **feeding), batchsize=300, group=group
        )
        model.fit(own(XS), own(YS))
        results.append((model.state_dict(), r_squared(model.predict(XS), YS)))
    for kind in BASELINES:
        baseline = kind(3, seed=0, group=group)
        for seed in range(3):
            baseline.fit(own(episodes(60, seed=seed)))
        results.append((baseline.state_dict(), score(baseline, episodes(60, seed=9))))
    return results


@BOTH_KINDS
def test_minibatches_and_baselines_score_as_in_one_process(launch):
    for (_, expected), *theirs in zip(minibatch_fits(), *launch(minibatch_fits, 3), strict=True):
        for state, found in theirs:
            assert_same_state(state, theirs[0][0])
            assert found == pytest.approx(expected, abs=0.02)


def constants_cases(group):
    model = regressor(1, group=group)
    own = [[[0], [0], [0]], [[4]], []][group.rank]
    model.fit(own, own)
    assert model.normalization.x_mean == 1
    assert model.normalization.x_std**2 == pytest.approx(3)

    xs = 1e8 + np.full((50 * (group.rank < 2), 1), (-3, 3, 0)[group.rank])
    model = unbounded(1, group=group)
    model.fit(xs, xs - 1e8)
    assert model.normalization.x_std == pytest.approx(3)
    assert model.predict([[1e8 - 3], [1e8 + 3]])[:, 0] == pytest.approx([-3, 3], abs=0.01)

    model = regressor(group=group, subsample_factor=0.5)
    assert model.fit(shard(group, XS) + 100, shard(group, YS)).rows == pytest.approx(300, abs=2)
    assert model.normalization.x_mean == pytest.approx(100, abs=0.3)

    rows = (130, 1, 0)[group.rank]
    model = regressor(group=group, batchsize=32, optimizer=bf.AdamOptimizer(batch_size=8))
    report = model.fit(XS[:rows], YS[:rows])
    assert (report.rows, report.batches) == (131, 5)
    return model.state_dict()


@BOTH_KINDS
def test_constants_and_uneven_shards(launch):
    first, *others = launch(constants_cases, 3)
    for state in others:
        assert_same_state(state, first)


def one_rank_has_a_nan(group, folder):
    xs = XS[group.rank :: 2].copy()
    xs[17, 1] = (0, np.nan)[group.rank]
    model = regressor(group=group, batchsize=200, error_file=folder / "e.jsonl")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = model.fit(xs, YS[group.rank :: 2])
    assert (len(caught), report.batches) == (1, 2)
    careful = regressor(group=group, on_nonfinite="raise")
    with pytest.raises(bf.NonFiniteError, match="rank 1"):
        careful.fit(xs, YS[:300])
    assert careful.fit(XS, YS).rows == 1200
    return model.state_dict(), report.failures[0], xs


@BOTH_KINDS
def test_a_nan_on_one_rank_rolls_back_on_all(launch, tmp_path):
    ranks = launch(one_rank_has_a_nan, 2, tmp_path)
    assert_same_state(ranks[0][0], ranks[1][0])
    assert len((tmp_path / "e.jsonl").read_text().splitlines()) == 1
    for rank, (_, failure, xs) in enumerate(ranks):
        assert "on rank 1, xs has nan at row 17, column 1" in failure.reason
        with np.load(failure.file) as record:
            np.testing.assert_array_equal(record["xs"][record["ranks"] == rank], xs[failure.rows])


def disagreements(group):
    odd = group.rank == 1
    for settings, message in [
        ({"hidden_sizes": (8,)}, r"hidden_sizes is \[32, 32\] on rank 0 and \[8\] on rank 1"),
        ({"step_size": 0.5}, "step_size is 0.01 on rank 0 and 0.5 on rank 1"),
        ({"optimizer": bf.PenaltyLbfgsOptimizer(3)}, "optimizer is"),
    ]:
        with pytest.raises(ValueError, match=message):
            regressor(group=group, **(settings if odd else {})).fit(XS, YS)
    with pytest.raises(ValueError, match="class is ZeroBaseline on rank 0 and ValueBaseline"):
        (bf.ValueBaseline if odd else bf.ZeroBaseline)(3, group=group).fit(episodes())
    model = regressor(group=group)
    with pytest.raises(ValueError, match=("" if odd else "on rank 1: ") + "xs must have shape"):
        model.fit(XS[:, : 4 - odd], YS)
    with pytest.raises(ValueError, match="no rows to fit in the whole group"):
        model.fit(XS[:0], YS[:0])
    with pytest.raises(ValueError, match="differ in shape"):
        bf.RunningMeanStd(shape=2 + odd).sync(group)
    return model.fit(XS, YS).rows


@BOTH_KINDS
def test_errors_reach_all_ranks_and_the_group_goes_on(launch):
    assert launch(disagreements, 3) == [1800] * 3


def synced(group):
    stats, rng = bf.RunningMeanStd(0, 2), np.random.default_rng(group.rank)
    rows = 1e6 + rng.normal(size=(5, 10, 2))
    for batch in rows:
        stats.update(batch)
        stats.sync(group)
    stats.sync(group)
    stats.load_state_dict(stats.state_dict())
    stats.sync(group)
    return stats.state_dict(), rows


@BOTH_KINDS
def test_sync_counts_each_row_once(launch):
    (first, rows), (second, more) = launch(synced, 2)
    assert_same_state(first, second)
    rows = np.concatenate([rows, more]).reshape(100, 2)
    assert first["count"] == 100
    np.testing.assert_allclose(
        [first["mean"], first["var"]], [rows.mean(0), rows.var(0)], rtol=1e-9
    )
