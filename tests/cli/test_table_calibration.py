"""`fit --target` stops and calibrates on held-out rows, unless its flags say otherwise."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_state

import baselines_fit as bf
from baselines_fit.cli.main import main


def noisy(rows, seed=0):
    """Return inputs, and two targets with so much noise that a network soon overfits them."""
    rng = np.random.default_rng(seed)
    xs = rng.normal(size=(rows, 10))
    ys = xs[:, :2] + rng.normal(size=(rows, 2))
    return xs, ys * [1, 1000]


@pytest.fixture
def fit(tmp_path):
    def run(rows, name, *flags, status=0):
        file = tmp_path / f"{rows}.csv"
        pd.DataFrame(np.hstack(noisy(rows)), columns=[*"abcdefghij", "y", "z"]).to_csv(file)
        out = tmp_path / name
        command = ["fit", str(file), "--target", "y", "--target", "z", "--out", str(out)]
        assert main([*command, *flags]) == status
        return out

    return run


def coverage(run):
    """Return the share of new rows that are inside each target's 95% interval."""
    xs, ys = noisy(5000, seed=1)
    predicted = bf.load(run / "model.npz").predict_distribution(xs)
    return (np.abs(ys - predicted.mean) < 1.96 * np.exp(predicted.log_std)).mean(axis=0)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_the_default_stops_and_its_intervals_cover_new_rows(fit, workers):
    run = fit(500, "run", "--workers", workers)
    losses = bf.read_log(run)["ValidationLoss"]
    assert len(losses) == losses.argmin() + 51
    assert coverage(run) == pytest.approx([0.94, 0.94], abs=0.04)


def test_without_calibration_the_same_table_is_overfitted(fit):
    run = fit(500, "run", "--no-calibrate")
    log = bf.read_log(run)
    assert len(log) == 100
    assert "ValidationLoss" not in log
    assert (coverage(run) < 0.8).all()


def test_a_number_of_epochs_is_run_in_full_and_the_best_model_is_kept(fit):
    run = fit(100, "run", "--epochs", "80")
    losses = bf.read_log(run)["ValidationLoss"]
    assert len(losses) == 80 > losses.argmin() + 51
    best = fit(100, "best", "--epochs", str(losses.argmin() + 1))
    assert_same_state(bf.load(run / "model.npz"), bf.load(best / "model.npz"))


@pytest.mark.parametrize("flags", [["--validation", "0.3"], ["--patience", "20"]])
def test_flags_for_validation_leave_the_intervals_calibrated(fit, flags):
    assert coverage(fit(500, "run", *flags)) == pytest.approx([0.94, 0.94], abs=0.04)


def test_with_no_rows_held_out_there_is_no_calibration(fit, capsys):
    given = fit(100, "given", "--epochs", "4", "--validation", "0")
    assert "std may be too small" in capsys.readouterr().err
    off = fit(100, "off", "--epochs", "4", "--no-calibrate")
    assert_same_state(bf.load(given / "model.npz"), bf.load(off / "model.npz"))


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_calibrated_run_resumes_exactly(fit, workers):
    flags = ["--calibrate", "--patience", "4", "--workers", workers]
    whole = fit(100, "whole", *flags)
    fit(100, "parts", *flags, "--epochs", "3")
    parts = fit(100, "parts", "--resume", "--epochs", "500")
    logs = [bf.read_log(run).drop(columns="FitTime") for run in (whole, parts)]
    pd.testing.assert_frame_equal(*logs, check_exact=True)
    assert_same_state(bf.load(whole / "model.npz"), bf.load(parts / "model.npz"))


def test_a_run_that_records_no_calibration_resumes_without_it(fit):
    whole = fit(100, "whole", "--no-calibrate", "--epochs", "4")
    parts = fit(100, "parts", "--no-calibrate", "--epochs", "2")
    settings = json.loads((parts / "variant.json").read_text())
    del settings["calibrate"], settings["decimal"]
    (parts / "variant.json").write_text(json.dumps(settings))
    fit(100, "parts", "--resume", "--epochs", "4")
    assert_same_state(bf.load(whole / "model.npz"), bf.load(parts / "model.npz"))


@pytest.mark.parametrize("rows", [1, 22])
def test_a_tiny_table_is_fitted_whole_with_a_warning(fit, rows, capsys):
    run = fit(rows, "run", "--epochs", "2")
    assert "too few rows are held out" in capsys.readouterr().err
    assert "ValidationLoss" not in bf.read_log(run)


def test_calibration_that_is_asked_for_needs_enough_rows(fit, capsys):
    run = fit(100, "run", "--calibrate", "--validation", "0.02", status=2)
    assert "needs 5 held-out rows, but --validation gives 2" in capsys.readouterr().err
    assert not run.exists()


@pytest.mark.parametrize(
    "flags",
    [
        ["--epochs", "0"],
        ["--learning-rate", "0"],
        ["--anneal", "1.5"],
        ["--validation", "1"],
        ["--validation", "0", "--patience", "2"],
        ["--validation", "0", "--calibrate"],
    ],
)
def test_a_flag_that_is_out_of_range_is_named(fit, flags, capsys):
    assert not fit(100, "run", *flags, status=2).exists()
    assert f"{flags[0]} must be" in capsys.readouterr().err
