"""What only the graph engine does: users' graphs, networks and nonlinearities."""

import numpy as np
import pytest
from conftest import NO_THEANO
from helpers import STD_KINDS, r_squared, regression, regressor, unbounded

import baselines_fit as bf
from baselines_fit.compiling import symbolic

XS, YS = regression()
pytestmark = pytest.mark.parametrize("name", ["pytensor", pytest.param("theano", marks=NO_THEANO)])


class Quadratic:
    def initial_params(self, rng):
        return [rng.normal(size=(4, 1)), np.zeros((4, 1)), np.zeros(1)]

    def build(self, x, params):
        return x.dot(params[0]) + (x * x).dot(params[1]) + params[2]


@pytest.mark.parametrize("std", STD_KINDS, ids=str)
def test_the_symbolic_likelihood_follows_the_model(name, std):
    library, model = symbolic.load(name), regressor(clip_inputs=2, **std)
    x, y = library.variable("float64", 2), library.variable("float64", 2)
    function = library.module.function(
        [x, y], [model.log_likelihood_sym(x, y)], mode="FAST_COMPILE"
    )
    changes = (
        lambda: model.fit(XS, YS),
        lambda: model.set_param_values(0.5 * model.get_param_values()),
        lambda: model.load_state_dict(regressor(seed=1, **std).state_dict()),
    )
    for change in changes:
        change()
        expected = model.predict_log_likelihood(XS, YS)
        np.testing.assert_allclose(function(XS, YS)[0], expected, rtol=1e-4, atol=1e-5)


def test_a_mean_network(name, tmp_path):
    ys = XS[:, 0] ** 2 - XS[:, 1] + 0.01 * YS[:, 0]
    model = unbounded(mean_network=Quadratic(), engine=name)
    model.fit(XS, ys)
    assert r_squared(model.predict(XS)[:, 0], ys) > 0.99
    bf.save(model, tmp_path / "m.npz")
    with pytest.raises(ValueError, match=r"load\(file, mean_network="):
        bf.load(tmp_path / "m.npz")
    loaded = bf.load(tmp_path / "m.npz", mean_network=Quadratic())
    np.testing.assert_array_equal(loaded.predict(XS), model.predict(XS))


def test_a_mean_network_of_the_wrong_width(name):
    with pytest.raises(ValueError, match="mean_network.build must give"):
        unbounded(outputs=2, mean_network=Quadratic(), engine=name).fit(XS, XS[:, :2])


def test_a_function_nonlinearity(name):
    function = unbounded(
        hidden_nonlinearity=symbolic.load(name).tensor.tanh, engine=name, dtype="float64"
    )
    named = unbounded(hidden_nonlinearity="tanh", dtype="float64")
    xs, ys = regression(5000)  # More than one chunk.
    for model in (function, named):
        model.optimizer = bf.LbfgsOptimizer(3)
        model.fit(xs, ys)
    np.testing.assert_allclose(function.predict(xs), named.predict(xs), atol=1e-8)
