"""Files of the first formats. Never write them again: every release must open them as they are."""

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
