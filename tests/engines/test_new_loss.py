"""A loss from outside the package goes through the whole fit."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from groups import BOTH_KINDS
from helpers import assert_same_state, unbounded
from scipy.optimize import minimize
from scipy.special import huber

import baselines_fit as bf
from baselines_fit.engines.losses import Loss
from baselines_fit.fitting.model import core_of


@dataclass(frozen=True)
class Huber(Loss):
    """e² / 2 for an error e within ±delta, and a straight line beyond."""

    delta: float

    def __call__(self, outputs, batch):
        errors = outputs[:, :1] - batch["targets"]
        slopes = np.clip(errors, -self.delta, self.delta)
        losses = (slopes * (errors - slopes / 2)).sum(axis=1)
        return losses, np.hstack([slopes, np.zeros_like(slopes)])  # The std plays no part.


RNG = np.random.default_rng(0)
XS = RNG.normal(size=(2000, 4))
TRUTH = XS @ [1, -2, 0, 0.5]
YS = TRUTH + 0.1 * RNG.normal(size=2000) + 50 * (np.arange(2000) % 10 == 0)
ADAM = bf.AdamOptimizer(0.1, 30, 100, decay="linear")


def robust(**arguments):
    raw = {"normalize_inputs": False, "normalize_outputs": False, "learn_std": False}
    model = unbounded(hidden_sizes=(), **raw, **arguments)
    core = core_of(model)
    core.learner = replace(core.learner, loss=Huber(0.3))
    return model


def best_parameters():
    def total(params):
        return huber(0.3, XS @ params[:4] + params[4] - YS).mean()

    return minimize(total, np.zeros(5)).x


@pytest.mark.parametrize("optimizer", [ADAM, bf.LbfgsOptimizer(50)], ids=["adam", "lbfgs"])
def test_it_finds_the_minimum_that_scipy_does(optimizer, engine):
    model = robust(optimizer=optimizer, engine=engine)
    report = model.fit(XS, YS)
    np.testing.assert_allclose(model.get_param_values(True), best_parameters(), atol=0.01)
    errors = model.predict(XS)[:, 0] - YS
    assert report.loss_after == pytest.approx(huber(0.3, errors).mean(), rel=1e-5)
    assert np.abs(model.predict(XS)[:, 0] - TRUTH).max() < 0.1  # Squared errors would be 5 off.


def test_a_step_that_diverges_is_rolled_back(tmp_path):
    model = robust(optimizer=ADAM, error_file=tmp_path / "e.jsonl")
    model.fit(XS, YS)
    before = model.state_dict()
    model.optimizer = bf.AdamOptimizer(1e38, 1)
    with pytest.warns(bf.NonFiniteWarning, match="the step diverged"):
        (failure,) = model.fit(XS, YS).failures
    assert_same_state(model, before)
    assert failure.file.exists()


def fit_a_share(group):
    model = robust(optimizer=ADAM, group=group)
    own = slice(700) if group.rank else slice(700, None)
    model.fit(XS[own], YS[own])
    params = model.get_param_values(True)
    with pytest.warns(bf.NonFiniteWarning, match="rolled back: on rank 1, ys has nan"):
        model.fit(XS[own], YS[own] * (np.nan if group.rank else 1))
    np.testing.assert_array_equal(model.get_param_values(True), params)
    return params


@BOTH_KINDS
def test_two_workers_fit_and_roll_back_together(launch):
    first, second = launch(fit_a_share, 2)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, best_parameters(), atol=0.01)
