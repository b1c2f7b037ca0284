"""Batches that fail, and their records."""

import errno
import json

import numpy as np
import pytest
from helpers import Row, assert_same_state, r_squared, regression, regressor, unbounded

import baselines_fit as bf
from baselines_fit.fitting import failures
from baselines_fit.optimizers.objective import Objective

XS, YS = regression(1000)
SPOILED = XS.copy()
SPOILED[123, 2] = np.nan


def fit_with_one_warning(model, xs, ys, match, **options):
    with pytest.warns(bf.NonFiniteWarning, match=match) as caught:
        report = model.fit(xs, ys, **options)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    return report


def test_nine_batches_train_and_the_tenth_is_recorded(tmp_path):
    log, errors = Row(), tmp_path / "new" / "errors.jsonl"
    model = regressor(batchsize=100, error_file=errors, logger=log)
    report = fit_with_one_warning(
        model, SPOILED, YS, "xs has nan at row 123, column 2.*errors-0001.npz"
    )
    (failure,) = report.failures
    assert (report.batches, report.rows, log["RolledBack"]) == (9, 900, 1)
    assert len(failure.rows) == 100
    assert 123 in failure.rows
    assert np.isfinite(list(log.values())).all()
    assert np.isfinite(model.predict(XS)).all()
    np.testing.assert_allclose(model.normalization.x_mean[0], np.delete(XS, 123, 0).mean(axis=0))
    line = json.loads(errors.read_text())
    assert (line["file"], line["rows"]) == (failure.file.name, failure.rows.tolist())
    with np.load(failure.file) as record:
        np.testing.assert_array_equal(record["rows"], failure.rows)
        np.testing.assert_array_equal(record["xs"], SPOILED[failure.rows])
        np.testing.assert_array_equal(record["ys"], YS[failure.rows])
    assert bf.load(failure.file).predict(XS).shape == YS.shape


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("array", ["xs", "ys", "weights"])
def test_a_single_failed_batch_changes_nothing(array, value):
    log = Row()
    model = regressor(logger=log, clip_inputs=5, subsample_factor=0.1)
    model.fit(XS, YS)
    before, keys = model.state_dict(), list(log)
    data = {"xs": 2 * XS, "ys": 2 * YS, "weights": np.ones(1000)}
    data[array][5] = value
    report = fit_with_one_warning(model, match=f"{array} has .* at row 5", **data)
    assert_same_state(model, before)
    assert np.isnan([report.loss_before, report.loss_after, report.mean_kl, log["TotalKL"]]).all()
    assert list(log) == keys


@pytest.mark.parametrize(("rate", "learn_std"), [(1e30, True), (1e3, False)])
def test_a_diverging_step(rate, learn_std, engine):
    model = unbounded(optimizer=bf.AdamOptimizer(max_epochs=1), learn_std=learn_std, engine=engine)
    model.fit(XS, YS)
    before = model.state_dict()
    model.optimizer = bf.AdamOptimizer(rate, max_epochs=2)
    report = fit_with_one_warning(model, XS, 2 * YS, "the data was finite, and the step diverged")
    assert "data was finite" in report.failures[0].reason
    assert_same_state(model, before)


@pytest.mark.parametrize(
    ("normalize", "reason"), [(True, "y_std overflowed"), (False, "the loss or its gradient")]
)
def test_finite_values_that_overflow(normalize, reason):
    model, ys = regressor(normalize_outputs=normalize), YS.copy()
    ys[3] = 1e200
    fit_with_one_warning(model, XS, ys, reason)
    assert_same_state(model, regressor())


def test_an_interrupt_changes_nothing(monkeypatch):
    differentiate = Objective.differentiate

    def interrupted(objective, *arguments):
        if objective.context.progress[0] > 0.5:
            raise KeyboardInterrupt
        return differentiate(objective, *arguments)

    monkeypatch.setattr(Objective, "differentiate", interrupted)
    model = regressor(batchsize=250)
    with pytest.raises(KeyboardInterrupt):
        model.fit(XS, YS)
    assert_same_state(model, regressor())


def test_drop_trains_on_the_rest(tmp_path):
    model, clean = unbounded(on_nonfinite="drop", logger=bf.TabularLogger(tmp_path)), unbounded()
    report = fit_with_one_warning(model, SPOILED, YS, "dropped")
    clean.fit(np.delete(XS, 123, 0), np.delete(YS, 123, 0))
    assert_same_state(model, clean)
    assert report.failures[0].rows.tolist() == [123]
    assert report.failures[0].file.parent == tmp_path
    assert fit_with_one_warning(model, np.nan * XS, YS, "1000 rows").batches == 0
    assert_same_state(model, clean)


def test_raise_records_and_restores(tmp_path):
    model = regressor(batchsize=100, on_nonfinite="raise", error_file=tmp_path / "e.jsonl")
    with pytest.raises(bf.NonFiniteError, match="row 123"):
        model.fit(SPOILED, YS)
    assert_same_state(model, regressor())
    assert (tmp_path / "e-0001.npz").exists()


@pytest.mark.parametrize(("cap", "value"), [("MAX_RECORDS", 2), ("MAX_RECORD_BYTES", 160_000)])
def test_records_are_capped_across_models(tmp_path, monkeypatch, cap, value):
    monkeypatch.setattr(failures, cap, value)
    for message in ("e-0001", "e-0002", "capped", "capped"):
        fit_with_one_warning(regressor(error_file=tmp_path / "e.jsonl"), SPOILED, YS, message)
    assert len(list(tmp_path.glob("*.npz"))) == 2
    assert len((tmp_path / "e.jsonl").read_text().splitlines()) == 4


def test_a_full_disk_does_not_end_the_fit(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    model = unbounded(batchsize=500, error_file=tmp_path / "e.jsonl")
    report = fit_with_one_warning(model, SPOILED, YS, "could not be written.*No space")
    assert report.failures[0].file is None
    assert r_squared(model.predict(XS), YS) > 0.9
    assert [file.name for file in tmp_path.iterdir()] == ["e.jsonl"]


def test_an_error_file_that_cannot_exist(tmp_path):
    (tmp_path / "file").touch()
    model = regressor(error_file=tmp_path / "file" / "e.jsonl")
    assert fit_with_one_warning(model, SPOILED, YS, "could not be").failures[0].file is None


def test_predict_gives_nan_for_exactly_the_bad_rows(engine):
    model, xs = regressor(engine=engine, clip_inputs=None), np.tile(XS, (20, 1))
    xs[[3, 19_000], 1], xs[4] = (np.inf, np.nan), 1e300
    with pytest.warns(bf.NonFiniteWarning, match="2 of 20000 rows, first in row 3") as caught:
        predicted = model.predict(xs)
    assert len(caught) == 1
    assert np.flatnonzero(~np.isfinite(predicted)).tolist() == [3, 19_000]
