import numpy as np
import pytest
from helpers import ROOT, episodes, score

import baselines_fit as bf


def next_scores(baseline, iterations):
    scores = []
    for paths in iterations:
        bf.add_returns(paths)
        scores.append(score(baseline, paths))
        baseline.fit(paths)
    return scores[1:]


def test_it_beats_the_others_on_real_rollouts():
    iterations = bf.read_rollouts(ROOT / "examples" / "cartpole.npz")
    kinds = (bf.ValueBaseline, bf.LinearFeatureBaseline, bf.GaussianMLPBaseline)
    value, *others = (np.mean(next_scores(kind(4, seed=0), iterations)) for kind in kinds)
    assert value > max(others)


def curved(seed):
    """The network fits these returns, and the ridge model explains none of their variance."""
    x = np.random.default_rng(seed).normal(size=(2000, 2))
    return {"observations": x, "returns": np.sin(2 * x[:, 0]) * x[:, 1]}


def linear_and_wide(seed):
    """The ridge model fits these returns. With so few rows, the network alone scores 0.96."""
    x = np.random.default_rng(seed).normal(size=(500, 400))
    return {"observations": x, "returns": x.sum(axis=1)}


@pytest.mark.parametrize(
    ("make_path", "fits", "least"), [(curved, 12, 0.9), (linear_and_wide, 6, 0.995)]
)
def test_it_follows_whichever_model_is_right(make_path, fits, least):
    unseen = make_path(99)
    width = unseen["observations"].shape[1]
    baseline = bf.ValueBaseline(width, time_feature=False, seed=0)
    assert not baseline.predict(unseen).any()
    for seed in range(fits):
        baseline.fit([make_path(seed)])
    assert score(baseline, [unseen]) > least


def test_the_step_number_is_used_unless_turned_off():
    paths = [{"observations": np.ones((50, 1)), "rewards": np.ones(50)} for _ in range(20)]
    assert next_scores(bf.ValueBaseline(1, seed=0), [paths] * 3)[-1] > 0.99
    assert abs(next_scores(bf.ValueBaseline(1, seed=0, time_feature=False), [paths] * 3)[-1]) < 0.01


@pytest.mark.parametrize(
    "growth", [lambda i: 8 * i, lambda i: 2 * (-1) ** i], ids=["steady", "swinging"]
)
def test_steady_growth_is_anticipated_and_swings_are_not(growth):
    baseline = bf.ValueBaseline(3, seed=0)
    for i in range(10):
        paths = [{**p, "returns": p["returns"] + growth(i)} for p in episodes(100, seed=i)]
        last = score(baseline, paths)
        baseline.fit(paths)
    assert last > 0.9


@pytest.mark.parametrize("spoil", [0, 1e12], ids=["all zero", "huge"])
@pytest.mark.parametrize("key", ["returns", "observations"])
def test_it_recovers_from_a_finite_but_absurd_batch(key, spoil):
    baseline = bf.ValueBaseline(3, seed=0)
    for i in range(8):
        paths = episodes(50, seed=i)
        baseline.fit([{**p, key: spoil * p[key]} for p in paths] if i == 4 else paths)
    assert score(baseline, episodes(50, seed=9)) > 0.9


def test_wide_inputs_keep_the_state_small():
    baseline, paths = bf.ValueBaseline(5000, seed=0), episodes(4, width=5000)
    baseline.fit(paths)
    assert sum(array.nbytes for array in baseline.state_dict().values()) < 5e6
    assert score(baseline, paths) > 0.3


def test_flat_parameters_carry_the_predictions():
    baseline, other, paths = bf.ValueBaseline(3), bf.ValueBaseline(3), episodes()
    next_scores(baseline, [episodes(seed=i) for i in range(3)])
    other.set_param_values(baseline.get_param_values())
    np.testing.assert_array_equal(other.predict(paths[0]), baseline.predict(paths[0]))
