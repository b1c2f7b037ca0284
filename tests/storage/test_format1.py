"""Files of the first formats. Never write them again: every release must open them as they are."""

import json
import pickle
import shutil

import numpy as np
import pytest
from helpers import DATA

import baselines_fit as bf
from baselines_fit.cli.main import main

FORMAT1 = DATA / "format1"
with np.load(FORMAT1 / "expected.npz") as archive:
    EXPECTED = dict(archive)
XS = EXPECTED["xs"]


def paths():
    return bf.read_rollouts(FORMAT1 / "rollouts.npz")[0]


@pytest.mark.parametrize("name", ["regressor.npz", "regressor.pickle", "conv.npz"])
def test_a_regressor_predicts_as_it_did_and_fits(name):
    file = FORMAT1 / name
    model = bf.load(file) if file.suffix == ".npz" else pickle.loads(file.read_bytes())
    np.testing.assert_allclose(
        model.predict_log_likelihood(XS, XS[:, 0]), EXPECTED[file.stem], rtol=1e-4
    )
    assert model.fit(XS, XS[:, 0]).batches


@pytest.mark.parametrize("name", ["value", "mlp", "linear"])
def test_a_baseline_predicts_as_it_did_and_fits(name):
    baseline = bf.load(FORMAT1 / f"{name}.npz")
    np.testing.assert_allclose(baseline.predict(paths()[0]), EXPECTED[name], rtol=1e-4)
    assert baseline.fit(paths()).batches


def test_a_run_resumes_from_its_checkpoint(tmp_path):
    run = shutil.copytree(FORMAT1 / "run", tmp_path / "run")
    policy = bf.load(run / "policy.npz")
    np.testing.assert_allclose(policy.act(XS[0, :3]), EXPECTED["action"], rtol=1e-3)
    assert main(["train", "Pendulum-v1", "--out", str(run), "--resume", "--iterations", "3"]) == 0
    log = bf.read_log(run)
    assert log["Iteration"].tolist() == [0, 1, 2]
    assert log["vf_TargetMean"].iloc[-1] == pytest.approx(EXPECTED["third_target_mean"], rel=1e-3)


def test_a_failure_record_replays(capsys):
    assert main(["replay", str(FORMAT1 / "errors-0001.npz")]) == 0
    assert "came with the data: xs has nan at row 3, column 1" in capsys.readouterr().out


MODELS = FORMAT1 / "models"
with np.load(MODELS / "expected.npz") as archive:
    PREDICTED = dict(archive)
IMAGES = PREDICTED["images"]
OPTIMIZERS = {
    "LbfgsOptimizer": bf.LbfgsOptimizer(5),
    "PenaltyLbfgsOptimizer": bf.PenaltyLbfgsOptimizer(5),
    "ConjugateGradientOptimizer": bf.ConjugateGradientOptimizer(4),
    "AdamOptimizer": bf.AdamOptimizer(0.01, 3, 8, decay="linear"),
    "FirstOrderOptimizer": bf.FirstOrderOptimizer(0.01, 4),
}


@pytest.fixture(params=["npz", "pickle"])
def stored(request):
    def opened(name):
        file = MODELS / f"{name}.{request.param}"
        return bf.load(file) if request.param == "npz" else pickle.loads(file.read_bytes())

    return opened


def test_optimizers_and_results_unpickle():
    assert pickle.loads((FORMAT1 / "optimizers.pickle").read_bytes()) == OPTIMIZERS
    report, gaussian, statistics = pickle.loads((FORMAT1 / "trained.pickle").read_bytes())
    assert report.rows == 30
    np.testing.assert_array_equal(gaussian.mean, XS[:2])
    assert statistics.var.tolist() == [1, 1]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_regressor_with_each_optimizer(stored, optimizer):
    name = f"GaussianMLPRegressor-{optimizer}"
    model = stored(name)
    assert model.optimizer == OPTIMIZERS[optimizer]
    np.testing.assert_allclose(model.predict(XS), PREDICTED[name], atol=1e-5)
    assert model.fit(XS, XS[:, 0]).batches


def test_the_models_of_images(stored):
    regressor = stored("GaussianConvRegressor")
    np.testing.assert_allclose(
        regressor.predict(IMAGES), PREDICTED["GaussianConvRegressor"], rtol=1e-4
    )
    assert regressor.fit(IMAGES, IMAGES[:, 0, 0, 0]).batches

    baseline = stored("GaussianConvBaseline")
    path = {"observations": IMAGES, "returns": IMAGES[:, 0, 0, 0] / 10}
    np.testing.assert_allclose(baseline.predict(path), PREDICTED["GaussianConvBaseline"], rtol=1e-4)
    assert baseline.fit(path).batches


@pytest.mark.parametrize(
    "name", ["ValueBaseline", "GaussianMLPBaseline", "LinearFeatureBaseline", "ZeroBaseline"]
)
def test_every_baseline_also_on_steps_that_it_has_not_seen(stored, name):
    baseline = stored(name)
    path = {**paths()[0], "steps": 7 * np.arange(10)}
    np.testing.assert_allclose(baseline.predict(path), PREDICTED[name], rtol=1e-4, atol=1e-5)
    assert baseline.fit(paths()).batches


def test_the_policy(stored):
    policy = stored("Policy")
    assert [policy.act(x) for x in np.resize(XS, (30, 4))] == PREDICTED["Policy"].tolist()


@pytest.mark.parametrize(
    ("name", "command", "key", "compared"),
    [
        ("unfinished_table", ["fit", FORMAT1 / "table.csv"], "ValidationLoss", 6),
        ("unfinished_fit", ["fit", FORMAT1 / "iterations.npz"], "vf_LossAfter", 4),
        # Later rows differ, because the baseline no longer feeds the step number back.
        ("unfinished_train", ["train", "CartPole-v1"], "vf_TargetMean", 3),
    ],
)
def test_an_interrupted_run_ends_as_it_would_have(name, command, key, compared, tmp_path):
    run = shutil.copytree(FORMAT1 / name, tmp_path / name)
    assert main([*map(str, command), "--out", str(run), "--resume"]) == 0
    logged = bf.read_log(run)[key]
    assert len(logged) == len(PREDICTED[name])
    np.testing.assert_allclose(logged[:compared], PREDICTED[name][:compared], rtol=1e-3, atol=1e-4)


def test_a_run_keeps_its_baseline_and_the_settings_that_it_lacks(tmp_path):
    run = shutil.copytree(FORMAT1 / "unfinished_train", tmp_path / "run")
    recorded = json.loads((run / "variant.json").read_text())
    lacking = {k: v for k, v in recorded.items() if k not in ("baseline", "gae_lambda")}
    (run / "variant.json").write_text(json.dumps(lacking))
    trained = bf.train("CartPole-v1", run, iterations=4, steps=50, resume=True)
    assert type(trained.baseline) is bf.ValueBaseline
    assert json.loads((run / "variant.json").read_text()).items() >= recorded.items()
    with pytest.raises(ValueError, match="has step_size = 0.05"):
        bf.train("CartPole-v1", run, step_size=0.01, resume=True)
    with pytest.raises(ValueError, match="has baseline = 'value'"):
        bf.train("CartPole-v1", run, steps=50, baseline="critic", resume=True)


@pytest.mark.parametrize(("name", "width"), [("run", 3), ("unfinished_train", 4)])
def test_a_runs_policy_loads_from_its_checkpoint(name, width):
    policy = bf.load(FORMAT1 / name)
    with np.load(max((FORMAT1 / name / "checkpoints").iterdir())) as checkpoint:
        np.testing.assert_array_equal(policy.get_param_values(), checkpoint["0/policy/params"])
    assert len(policy.act(np.zeros((5, width)))) == 5


def test_a_state_is_migrated_only_from_an_earlier_version(tmp_path):
    baseline = bf.load(FORMAT1 / "linear.npz")
    state = baseline.state_dict()
    with pytest.raises(ValueError, match=r"lacks \['step_range'\]"):
        baseline.load_state_dict({k: a for k, a in state.items() if k != "step_range"})
    with pytest.raises(ValueError, match="version 3.*later release"):
        baseline.load_state_dict({**state, "version": 3})
    bf.save(baseline, tmp_path / "new.npz")
    with np.load(tmp_path / "new.npz") as archive:
        assert archive["format_version"] == 2


def test_logs_open_whole():
    for file in FORMAT1.rglob("progress.csv"):
        assert len(bf.read_log(file)) == len(file.read_text().splitlines()) - 1 > 0
