import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import BASELINES, Row, assert_same_state, episodes, score

import baselines_fit as bf

EVERY = pytest.mark.parametrize("kind", BASELINES)


def test_linear_features_against_lstsq():
    paths = episodes()
    paths[0]["observations"][0] = 50
    baseline = bf.LinearFeatureBaseline(3, reg_coeff=0.1)
    baseline.fit(paths)
    o = np.clip(np.concatenate([p["observations"] for p in paths]), -10, 10)
    t = np.tile(np.arange(40), 10)[:, None] / 100
    design = np.vstack([np.hstack([o, o**2, t, t**2, t**3, t**0]), np.sqrt(0.1) * np.eye(10)])
    targets = np.concatenate([*(p["returns"] for p in paths), np.zeros(10)])
    expected = np.linalg.lstsq(design, targets)[0]
    np.testing.assert_allclose(baseline.get_param_values(), expected, rtol=1e-8)
    np.testing.assert_allclose(baseline.predict(paths[0]), design[:40] @ expected)


def test_linear_with_a_singular_design():
    paths = episodes()
    for path in paths:
        path["observations"] = np.hstack([path["observations"]] * 2 + [np.zeros((40, 1))])
    baseline = bf.LinearFeatureBaseline(7, reg_coeff=0)
    baseline.fit(paths)
    assert score(baseline, paths) > 0.7


@EVERY
def test_logged_figures_come_from_before_the_fit(kind):
    log, paths = Row(), episodes(seed=1)
    baseline = kind(3, logger=log, seed=0)
    baseline.fit(episodes())
    returns, predicted = np.concatenate(
        [[p["returns"], baseline.predict(p)] for p in paths], axis=1
    )
    baseline.fit(paths)
    baseline.log_diagnostics(paths)
    expected = {
        "vf_ExplainedVariance": 1 - np.var(returns - predicted) / np.var(returns),
        "vf_TargetMean": returns.mean(),
        "vf_TargetStd": returns.std(),
        "vf_TargetMaxAbs": returns.max(),
        "vf_InputMaxAbs": max(np.abs(p["observations"]).max() for p in paths),
    }
    assert {key: log[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    gain = log["vf_LossBefore"] - log["vf_LossAfter"]
    assert gain == 0 if kind is bf.ZeroBaseline else gain > 0.01


@EVERY
@pytest.mark.parametrize(("key", "dropped"), [("rewards", 8), ("observations", 1)])
def test_one_nan_costs_only_its_rows(kind, key, dropped, tmp_path):
    paths, baseline = episodes(), kind(3, seed=0, error_file=tmp_path / "e.jsonl")
    paths[3][key][7] = np.nan
    bf.add_returns(paths)
    with pytest.warns(bf.NonFiniteWarning, match=f"{key} has nan in path 3 at step 7"):
        report = baseline.fit(paths)
    assert report.rows == 400 - dropped
    assert report.failures[0].rows.tolist() == list(range(128 - dropped, 128))
    assert isinstance(bf.load(report.failures[0].file), kind)
    assert np.isfinite(baseline.predict(paths[0])).all()

    careful = kind(3, seed=0, on_nonfinite="rollback")
    with pytest.warns(bf.NonFiniteWarning, match="rolled back"):
        careful.fit(paths)
    assert_same_state(careful, kind(3, seed=0))


@EVERY
def test_equal_returns_give_an_undefined_explained_variance(kind):
    log, paths = Row(), [{**path, "returns": np.full(40, 0.1)} for path in episodes()]
    kind(3, logger=log).fit(paths)
    assert np.isnan(log["vf_ExplainedVariance"])
    assert np.isnan(bf.explained_variance(predicted=np.arange(400), actual=np.full(400, 0.1)))


@EVERY
def test_parameters_round_trip(kind):
    baseline = kind(3)
    baseline.fit(episodes())
    flat = baseline.get_param_values()
    baseline.set_param_values(2 * flat)
    np.testing.assert_array_equal(baseline.get_param_values(), 2 * flat)
    with pytest.raises(ValueError, match="flat must have shape"):
        baseline.set_param_values(np.append(flat, 0))


@EVERY
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"returns": np.zeros(39)}, r"paths\[1\]\['returns'\] must have shape \(40,\)"),
        ({"observations": np.zeros((40, 2))}, r"paths\[1\]\['observations'\] must have shape"),
    ],
)
def test_a_bad_path_is_named(kind, change, message):
    paths = episodes()
    paths[1].update(change)
    with pytest.raises(ValueError, match=message):
        kind(3).fit(paths)
    with pytest.raises(ValueError, match="no rows"):
        kind(3).fit([])
    with pytest.raises(ValueError, match="add_returns"):
        kind(3).fit([{"observations": np.zeros((2, 3))}])


@EVERY
def test_float16_observations_give_the_same_fit(kind):
    states = []
    for dtype in (np.float16, np.float32):
        paths = [
            {**p, "observations": p["observations"].astype("f2").astype(dtype)} for p in episodes()
        ]
        paths[1]["observations"][2] = np.inf
        with pytest.warns(bf.NonFiniteWarning, match="inf in path 1 at step 2"):
            (baseline := kind(3, seed=0)).fit(paths)
        states.append(baseline.state_dict())
    assert_same_state(*states)


def test_a_flat_batch_needs_steps():
    paths, order = episodes(), np.random.default_rng(0).permutation(400)
    flat = {
        key: np.concatenate([p[key] for p in paths])[order] for key in ("observations", "returns")
    }
    shuffled, ordered = bf.LinearFeatureBaseline(3), bf.LinearFeatureBaseline(3)
    with pytest.raises(ValueError, match="steps"):
        shuffled.fit([flat])
    shuffled.fit([{**flat, "steps": order % 40}])
    ordered.fit(paths)
    np.testing.assert_allclose(shuffled.predict(paths[0]), ordered.predict(paths[0]))


def test_arguments_reach_the_regressor():
    arguments = {"hidden_sizes": (5,), "name": "critic"}
    log = Row()
    baseline = bf.GaussianMLPBaseline(3, 0.25, regressor_args=arguments, logger=log)
    assert baseline.fit(episodes()).rows == 100
    assert len(baseline.get_param_values()) == 3 * 5 + 5 + 5 + 1 + 1
    assert "critic_LossAfter" in log
    with pytest.raises(ValueError, match="seed is given twice"):
        bf.GaussianMLPBaseline(3, seed=1, regressor_args={"seed": 2})


def test_windows_of_observations():
    baseline = bf.GaussianMLPBaseline(1, num_seq_inputs=3)
    windows = {"observations": [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]}
    path = {"observations": [[1], [2], [3], [4]], "rewards": np.zeros(4)}
    np.testing.assert_array_equal(baseline.predict(path), baseline.predict(windows))


class RllabSpec:
    class observation_space:  # noqa: N801
        flat_dim = 4


@pytest.mark.parametrize(
    "spec", [4, (2, 2), RllabSpec, gym.make("CartPole-v1"), gym.make_vec("CartPole-v1", 3)]
)
def test_forms_of_env_spec(spec):
    assert len(bf.LinearFeatureBaseline(spec).get_param_values()) == 2 * 4 + 4


IMAGE = spaces.Box(0, 255, (3, 2, 1), np.uint8)


@pytest.mark.parametrize(
    "space",
    [
        IMAGE,
        spaces.Box(-1, 1, ()),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        spaces.MultiBinary(3),
        spaces.Tuple([spaces.Discrete(5), spaces.Discrete(2)]),
        spaces.Dict(z=IMAGE, a=spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (2,))])),
    ],
    ids=lambda space: type(space).__name__,
)
def test_observations_are_flattened_as_gymnasium_does(space, tmp_path):
    space.seed(0)
    samples = [space.sample() for _ in range(30)]
    stacked = gym.vector.utils.concatenate(
        space, samples, gym.vector.utils.create_empty_array(space, 30)
    )
    bf.save(bf.GaussianMLPBaseline(space), tmp_path / "b.npz")
    baseline = bf.load(tmp_path / "b.npz")
    flat = np.array([spaces.flatten(space, sample) for sample in samples])
    baseline.fit([{"observations": stacked, "returns": np.arange(30)}])
    expected = baseline.predict({"observations": flat})
    for observations in (samples, stacked):
        np.testing.assert_array_equal(baseline.predict({"observations": observations}), expected)


def test_a_discrete_observation_out_of_range():
    with pytest.raises(ValueError, match="3 at step 1; its space holds the integers from 0 to 2"):
        bf.GaussianMLPBaseline(spaces.Discrete(3)).predict({"observations": [0, 3]})


def test_returns():
    paths = [{"rewards": [1, 2, 4]}, {"rewards": []}]
    bf.add_returns(paths, 0.5)
    assert [path["returns"].tolist() for path in paths] == [[3, 4, 4], []]
    assert bf.explained_variance(predicted=[[1], [1], [4]], actual=[0, 2, 4]) == pytest.approx(0.75)
    assert bf.ZeroBaseline(None).predict(paths[0]).tolist() == [0, 0, 0]


def test_a_dict_space_with_integer_keys_is_saved(tmp_path):
    space = spaces.Dict({0: spaces.Box(-1, 1, (2,)), 1: spaces.Discrete(2)})
    path = {"observations": [space.sample() for _ in range(5)], "rewards": np.zeros(5)}
    baseline = bf.GaussianMLPBaseline(space)
    bf.save(baseline, tmp_path / "b.npz")
    np.testing.assert_array_equal(bf.load(tmp_path / "b.npz").predict(path), baseline.predict(path))


@pytest.mark.parametrize("kind", [*BASELINES, bf.Critic, bf.GaussianConvBaseline])
def test_two_models_of_one_name_both_keep_their_figures(kind, tmp_path):
    def paths(reward):
        step = {"observations": np.ones((1, 2, 2)), "terminated": True}
        return [{**step, "rewards": np.array([reward]), "returns": np.array([reward])}]

    with bf.TabularLogger(tmp_path) as log:
        first = kind((2, 2), logger=log)
        second = copy.deepcopy(first)
        for models in ([first, second, first], [second, first], [second]):
            for model in models:
                model.fit(paths(1.0 if model is first else 2.0))
            log.dump_tabular()
        kind((2, 2), logger=log).fit(paths(3.0))  # It replaces the first, as after a load.
    found = bf.read_log(tmp_path)[["vf_TargetMean", "vf2_TargetMean"]].fillna(0)
    assert found.to_numpy().tolist() == [[1, 2], [1, 2], [0, 2], [3, 0]]


def test_a_printing_logger_does_not_gather_models_that_are_gone():
    log = bf.TabularLogger()
    kept = bf.ZeroBaseline(3, logger=log)
    kept.fit(episodes())
    for _ in range(3):
        bf.ZeroBaseline(3, logger=log).fit(episodes())
    assert {key.partition("_")[0] for key in log.current_row} == {"vf", "vf2"}
