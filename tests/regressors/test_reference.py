"""Fits by rllab itself, in float64."""

import json

import numpy as np
import pytest
from helpers import DATA, Row

import baselines_fit as bf
from baselines_fit.data.batch import Batch
from baselines_fit.fitting.model import core_of
from baselines_fit.optimizers.context import Context
from baselines_fit.parallel.group import ALONE

REFERENCE = DATA / "reference"


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def start(file, engine):
    with np.load(file) as archive:
        data, log = dict(archive), Row()
    config = json.loads(str(data["config"]))
    model = bf.GaussianMLPRegressor(**config, dtype="float64", engine=engine, logger=log)
    model.set_param_values(data["params0"])
    return data, model, log


@pytest.mark.parametrize("file", sorted(REFERENCE.glob("*.npz")), ids=lambda file: file.stem)
def test_one_fit(file, engine):
    data, model, log = start(file, engine)
    xs, ys = data["xs"], data["ys"]
    close(model.predict(xs), data["predict0"])
    close(model.predict_log_likelihood(xs, ys), data["loglik0"])
    report = model.fit(xs, ys)
    for name, value in model.normalization._asdict().items():
        close(value, data[name])
    close(model.get_param_values(), data["params1"])
    close(model.predict(xs), data["predict1"])
    close(model.predict_log_likelihood(xs, ys), data["loglik1"])
    for key in data.keys() & {"LossBefore", "LossAfter", "dLoss", "MeanKL"}:
        close(log[key], data[key])
    assert report.evaluations == data["evals"]
    assert model.state_dict().get("optimizer.penalty") == data.get("penalty_after")

    model.set_param_values(data["params0"])
    core, context = core_of(model), Context(ALONE, None, 1, np.array([len(xs)]))
    objective = core.learner.objective(core.state, Batch({"xs": xs, "ys": ys}), context)
    close(objective.differentiate(objective.origin)[1], data["grad0"])


def test_successive_fits(engine):
    data, model, _ = start(REFERENCE / "successive" / "pendulum.npz", engine)
    for fit, (xs, ys) in enumerate(zip(data["xs"], data["ys"], strict=True)):
        close(model.fit(xs, ys).mean_kl, data["MeanKL"][fit])
        close(model.get_param_values(), data["params"][fit])
        assert model.state_dict()["optimizer.penalty"] == data["penalty_after"][fit]
