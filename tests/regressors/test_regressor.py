"""The regressor's arguments and methods, and awkward data."""

import numpy as np
import pytest
from helpers import STD_KINDS, Row, assert_same_state, r_squared, regression, regressor, unbounded
from scipy import stats

import baselines_fit as bf

XS, YS = regression()


def test_dloss_is_the_difference_of_the_logged_losses():
    log = Row()
    report = regressor(batchsize=100, logger=log, name="vf").fit(XS, YS)
    assert report.batches == 3
    assert log["vf_dLoss"] == log["vf_LossBefore"] - log["vf_LossAfter"] > 0
    keys = "LossBefore LossAfter dLoss MeanKL TotalKL RolledBack Stalled FitTime"
    assert list(log) == [f"vf_{key}" for key in keys.split()]


def test_no_kl_is_logged_without_a_trust_region_and_nothing_without_log():
    log = Row()
    model = unbounded(logger=log)
    model.fit(XS, YS, log=False)
    assert not log
    model.fit(XS, YS)
    assert list(log) == ["LossBefore", "LossAfter", "dLoss", "RolledBack", "Stalled", "FitTime"]


def test_total_kl_compares_the_whole_call():
    model = regressor(batchsize=100)
    before = model.predict_distribution(XS)
    report = model.fit(XS, YS)
    assert report.total_kl == pytest.approx(before.kl(model.predict_distribution(XS)).mean())
    assert report.mean_kl < 0.01 < report.total_kl


@pytest.mark.parametrize("odd_one", [np.float32(5), np.nextafter(np.float32(5), np.float32(6))])
def test_a_constant_column_is_harmless_later(odd_one):
    xs = XS.astype(np.float32)
    xs[:, 3], xs[7, 3] = 5, odd_one
    model = unbounded()
    model.fit(xs, YS)
    moved = xs + np.float32([0, 0, 0, 0.001])
    assert np.abs(model.predict(moved) - model.predict(xs)).max() < 0.01 * YS.std()


def test_float32_constants_are_exact():
    model = regressor(1)
    model.fit(np.float32([[1797], [1803]]), [0.1, 0.1])
    x_mean, x_std, y_mean, y_std = model.normalization
    assert (x_mean, x_std, y_mean, y_std) == ([[1800]], [[3 + 1e-8]], [[0.1]], [[1e-8]])


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_targets_scale_does_not_matter(scale):
    scores = []
    for ys in (YS, YS * scale):
        model = unbounded()
        model.fit(XS, ys)
        scores.append(r_squared(model.predict(XS), ys))
    assert scores[0] > 0.9
    assert scores[1] == pytest.approx(scores[0], abs=0.005)


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize("std", STD_KINDS, ids=str)
def test_a_collapsed_std_recovers(std, bounded):
    starved, fresh = (regressor(use_trust_region=bounded, **std) for _ in range(2))
    for _ in range(100):
        starved.fit(XS, np.zeros(len(XS)))
    for model in (starved, fresh):
        for _ in range(20):
            model.fit(XS, YS)
    assert r_squared(starved.predict(XS), YS) > r_squared(fresh.predict(XS), YS) - 0.05


def test_no_batch_is_a_single_row():
    xs, ys = regression(1025, noise=0.3)
    likelihoods = []
    for rows in (1024, 1025):
        model = unbounded(batchsize=64, hidden_sizes=())
        assert model.fit(xs[:rows], ys[:rows]).rows == rows
        likelihoods.append(model.predict_log_likelihood(xs, ys).mean())
    assert likelihoods[1] == pytest.approx(likelihoods[0], abs=0.2)


@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_row(bounded, dtype):
    model = regressor(use_trust_region=bounded, dtype=dtype)
    assert np.isfinite(model.fit(XS[:1], YS[:1]).loss_after)
    assert np.isfinite(model.predict(XS)).all()
    assert np.isfinite(model.predict_log_likelihood(XS, YS)).all()


@pytest.mark.parametrize(
    ("xs", "ys", "weights", "message"),
    [
        (XS[:0], YS[:0], None, "no rows"),
        ([], [], None, "no rows"),
        (XS, YS, np.zeros(300), "weights are all zero"),
        (XS, YS, -np.ones(300), "negative"),
        (XS, YS, np.ones((300, 1)), r"weights must have shape \(300,\)"),
        (XS, YS[1:], None, "same length, got 300 and 299"),
        (XS[:, :3], YS, None, r"xs must have shape \(N, 4\), got \(300, 3\)"),
        (XS, XS, None, r"ys must have shape \(N, 1\)"),
        (XS[0], YS[0], None, "xs must have shape"),
        ([[1, 2, 3, 4], [1]], [1, 2], None, "rectangular"),
    ],
)
def test_bad_rows_are_refused(xs, ys, weights, message):
    model = regressor()
    with pytest.raises(ValueError, match=message):
        model.fit(xs, ys, weights=weights)
    assert_same_state(model, regressor())


@pytest.mark.parametrize(
    "arguments",
    [
        {"hidden_sizes": (0,)}, {"hidden_sizes": 32}, {"hidden_nonlinearity": "gelu"},
        {"step_size": 0}, {"init_std": float("nan")}, {"batchsize": 2.5}, {"subsample_factor": 2},
        {"dtype": "float16"}, {"engine": "torch"}, {"threads": 0}, {"on_nonfinite": "ignore"},
        {"clip_inputs": -1}, {"seed": -1}, {"logger": "log"}, {"group": 2}, {"learn_std": "no"},
        {"optimizer": bf.LbfgsOptimizer()}, {"optimizer": bf.AdamOptimizer}, {"mean_network": 3},
        {"use_trust_region": False, "optimizer": bf.PenaltyLbfgsOptimizer()},
        {"std_share_network": True, "learn_std": False},
        {"engine": "fused", "hidden_nonlinearity": abs},
    ],
    ids=lambda arguments: "-".join(arguments),
)  # fmt: skip
def test_a_bad_argument_is_named(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))) as caught:
        regressor(**arguments)
    assert "unexpected keyword" not in str(caught.value)  # Python's own error would name it too.


def test_targets_may_be_a_vector():
    column, vector = regressor(), regressor()
    column.fit(XS, YS)
    vector.fit(XS, YS[:, 0])
    assert_same_state(column, vector)
    likelihoods = vector.predict_log_likelihood(XS, YS[:, 0])
    np.testing.assert_array_equal(likelihoods, column.predict_log_likelihood(XS, YS))
    assert likelihoods.shape == (300,)


class Tensor:
    """Like a PyTorch tensor on a GPU that needs a gradient: it converts only the long way."""

    dtype = "torch.float32"

    def __init__(self, array, steps=()):
        self.array, self.steps = array, steps

    def detach(self):
        return Tensor(self.array, (*self.steps, "detach"))

    def cpu(self):
        return Tensor(self.array, (*self.steps, "cpu"))

    def numpy(self):
        assert self.steps == ("detach", "cpu")
        return self.array


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist, np.asfortranarray, Tensor, np.ma.masked_invalid,
        lambda a: a.astype(np.int32), lambda a: a.astype(np.float16), lambda a: a.astype(">f8"),
        lambda a: np.repeat(a, 2, axis=0)[::2], lambda a: np.broadcast_to(a, a.shape),
    ],
)  # fmt: skip
def test_any_form_of_array_gives_the_same_fit(form):
    xs, ys = np.round(10 * XS), np.round(10 * YS)
    clean, other = regressor(batchsize=150), regressor(batchsize=150)
    other.fit(form(xs), form(ys))
    np.testing.assert_array_equal(xs, np.round(10 * XS))
    np.testing.assert_array_equal(ys, np.round(10 * YS))
    clean.fit(xs, ys)
    assert_same_state(clean, other)
    np.testing.assert_array_equal(other.predict(form(xs)), clean.predict(xs))


def test_a_fit_that_finds_no_step_stalls():
    model = regressor(step_size=1e-30)
    report = model.fit(XS, YS)
    assert (report.stalled, report.failures) == (1, [])
    np.testing.assert_array_equal(model.get_param_values(), regressor().get_param_values())
    np.testing.assert_allclose(model.normalization.y_mean[0], YS.mean(axis=0))


def test_subsampling_comes_before_the_constants():
    model = regressor(subsample_factor=0.1)
    assert model.fit(XS, YS).rows == 30
    # The mean of all the rows would differ only by rounding.
    assert 1e-3 < abs(model.normalization.y_mean.item() - YS.mean()) < 1


@pytest.mark.parametrize("std", STD_KINDS, ids=str)
def test_init_std_takes_effect(std):
    log_std = regressor(init_std=3, **std).predict_distribution(np.zeros((1, 4))).log_std
    assert np.exp(log_std) == pytest.approx(3)


@pytest.mark.parametrize("std", STD_KINDS[2:], ids=str)
def test_a_std_network_learns_the_noise_from_normalised_inputs(std):
    rng = np.random.default_rng(0)
    xs = rng.uniform(-1, 1, (2000, 1))
    ys = np.exp(xs) * rng.normal(size=xs.shape)
    model = unbounded(1, hidden_nonlinearity="tanh", **std)
    model.fit(xs + 1000, ys)
    assert r_squared(model.predict_distribution(xs + 1000).log_std, xs) > 0.95


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_fixed_std_stays(adaptive):
    model = unbounded(learn_std=False, adaptive_std=adaptive)
    before, trainable = model.get_param_values(), len(model.get_param_values(trainable=True))
    model.fit(XS, YS)
    assert trainable == 1249 < len(before)
    np.testing.assert_array_equal(model.get_param_values()[trainable:], before[trainable:])


@pytest.mark.parametrize("std", STD_KINDS, ids=str)
def test_preserved_outputs_survive_new_constants(std):
    model = regressor(preserve_outputs=True, step_size=1e-30, init_std=1e-3, dtype="float64", **std)
    model.fit(XS, YS)
    before = model.predict(XS)
    assert model.fit(2 * XS + 1, 1000 * YS).stalled
    np.testing.assert_allclose(model.predict(XS), before, atol=1e-9)


def test_preserved_outputs_keep_a_learned_std():
    model = regressor(preserve_outputs=True, step_size=1e-30, adaptive_std=True)
    before = model.predict_distribution(XS).log_std
    model.fit(XS + 1, 0.1 * YS)
    np.testing.assert_allclose(model.predict_distribution(XS).log_std, before, atol=1e-5)


def test_whole_weights_are_repeated_rows(engine):
    weights = np.arange(300) % 3
    settings = {
        "dtype": "float64",
        "engine": engine,
        "hidden_sizes": (5,),
        "hidden_nonlinearity": "tanh",
    }
    weighted, repeated = regressor(**settings), regressor(**settings)
    weighted.fit(XS, YS, weights=1e60 * weights)
    repeated.fit(XS.repeat(weights, axis=0), YS.repeat(weights, axis=0))
    np.testing.assert_allclose(weighted.predict(XS), repeated.predict(XS), atol=1e-7)


def test_clip_inputs(engine):
    model = unbounded(clip_inputs=1, engine=engine, hidden_sizes=())
    report = model.fit(XS, YS)
    mean, std, _, y_std = model.normalization
    np.testing.assert_allclose(model.predict(mean + 50 * std), model.predict(mean + std), rtol=1e-6)
    loss = -model.predict_log_likelihood(XS, YS).mean() - np.log(y_std.item())
    assert report.loss_after == pytest.approx(loss, abs=1e-5)


def test_inputs_may_have_several_axes():
    model, flat = bf.GaussianMLPRegressor((2, 2), 1, seed=0), regressor()
    model.fit(XS.reshape(-1, 2, 2), YS)
    flat.fit(XS, YS)
    np.testing.assert_array_equal(model.predict(XS.reshape(-1, 2, 2)), flat.predict(XS))
    assert model.normalization.x_mean.shape == (1, 2, 2)


def test_the_global_seed_repeats_a_run():
    def run(seed):
        np.random.seed(seed)
        model = regressor(seed=None, batchsize=150)
        model.fit(XS, YS)
        return model.sample_predict(XS).tolist()

    assert run(1) == run(1) != run(2)


def test_the_distribution_against_scipy():
    xs, ys = regression(outputs=2)
    model = unbounded(outputs=2, adaptive_std=True)
    first = model.predict_distribution(xs)
    model.fit(xs, ys)
    second = model.predict_distribution(xs)
    normal = stats.norm(second.mean, np.exp(second.log_std))
    np.testing.assert_allclose(second.log_likelihood(ys), normal.logpdf(ys).sum(axis=1))
    np.testing.assert_allclose(second.entropy(), normal.entropy().sum(axis=1))
    assert stats.kstest(normal.cdf(model.sample_predict(xs)).ravel(), "uniform").pvalue > 0.01
    draws = [second.sample(seed) for seed in range(50)]
    estimate = np.mean([second.log_likelihood(y) - first.log_likelihood(y) for y in draws])
    assert second.kl(first).mean() == pytest.approx(estimate, rel=0.02)


def test_an_optimizer_of_the_same_kind_keeps_the_state():
    model = regressor()
    model.fit(XS, YS)
    penalty = model.state_dict()["optimizer.penalty"]
    model.optimizer = bf.PenaltyLbfgsOptimizer(max_opt_itr=1, adapt_penalty=False)
    assert model.fit(XS, YS).evaluations < 10
    assert model.state_dict()["optimizer.penalty"] == penalty > 1
    with pytest.raises(ValueError, match="use_trust_region"):
        model.optimizer = bf.LbfgsOptimizer()
    model.optimizer = bf.AdamOptimizer()
    assert "optimizer.penalty" not in model.state_dict()
    assert model.fit(XS, YS).mean_kl <= 0.01
