"""Forward and backward passes against the graph engine, finite differences and formulas."""

import numpy as np
import pytest
from conftest import NO_THEANO
from hypothesis import given, settings

from baselines_fit.engines.choice import build_engine
from baselines_fit.networks.layers import Dense, RMSNorm
from baselines_fit.networks.network import Network
from engines import problems
from engines.problems import TWO_LAYERS, compare_passes, convolutional, dense


def with_norms(std="none", rows=70, dtype="float64"):
    def tower(outputs):
        hidden = (Dense(5, 33), RMSNorm(33, "relu"), Dense(33, 7, "sigmoid"), RMSNorm(7, "tanh"))
        return (RMSNorm(5), *hidden, Dense(7, outputs))

    return problems.problem(tower, 5, 3, std, rows, dtype)


def images(std="network", dtype="float64"):
    return convolutional(TWO_LAYERS, (9, 8, 3), False, (7,), "tanh", std, 70, "uint8", dtype)


@given(problems.row_wise_problems())
def test_the_passes_are_the_graphs(case):
    compare_passes(case)


@settings(max_examples=15)
@pytest.mark.slow
@given(problems.image_problems())
def test_the_passes_through_convolutions_are_the_graphs(case):
    compare_passes(case)


@pytest.mark.parametrize("other", ["pytensor", pytest.param("theano", marks=NO_THEANO)])
def test_every_kind_of_layer_is_in_both_libraries(other):
    compare_passes(with_norms("network"), other)
    compare_passes(images("vector", "float32"), other)


@pytest.mark.slow
def test_large_images_that_pass_in_several_bundles():
    case = ((40, 31, 3), True, (7,), "sigmoid", "network", 131, "float32", "float64")
    compare_passes(convolutional(TWO_LAYERS, *case))


def assert_slopes(case):
    network, params, batch = case
    engine, rng = case.engine(), np.random.default_rng(0)
    x = np.asarray(batch["inputs"], np.float64)
    weights = rng.normal(size=(len(x), network.width))
    gradients = engine.backward(engine.forward(params, x)[1], weights, inputs=True)
    along_params = np.zeros(network.size)
    along_params[: network.trainable] = rng.normal(size=network.trainable)
    along_x = rng.normal(size=x.shape)

    def slope(of_params, of_x):
        ahead, behind = (
            engine.forward(params + step * of_params, x + step * of_x)[0] for step in (1e-8, -1e-8)
        )
        return ((ahead - behind) * weights).sum() / 2e-8

    expected = [slope(along_params, 0), slope(0, along_x)]
    found = [
        gradients.params @ along_params[: network.trainable],
        (gradients.inputs * along_x).sum(),
    ]
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


@given(problems.row_wise_problems(dtypes=["float64"]))
def test_the_gradients_are_the_slopes(case):
    assert_slopes(case)


def test_the_gradients_of_images_are_the_slopes():
    assert_slopes(images())


@pytest.mark.parametrize("make", [with_norms, images])
def test_each_gradient_can_be_had_alone(make, engine):
    network, params, batch = case = make()
    built, weights = case.engine(engine), np.ones((70, network.width))

    def backward(**wanted):
        return built.backward(built.forward(params, batch["inputs"])[1], weights, **wanted)

    both = backward(inputs=True)
    np.testing.assert_equal(tuple(backward()), (both.params, None))
    np.testing.assert_equal(tuple(backward(params=False, inputs=True)), (None, both.inputs))


def test_a_tape_does_not_follow_the_callers_arrays(engine):
    _, params, batch = case = with_norms()
    built, x, weights = case.engine(engine), batch["inputs"].copy(), np.ones((70, 3))
    expected = built.backward(built.forward(params, x)[1], weights, inputs=True)
    _, tape = built.forward(params, x)
    x[:] = params[:] = 1
    np.testing.assert_equal(built.backward(tape, weights, inputs=True), expected)


def test_the_norm_is_the_published_one(engine):
    network = Network(3, 3, (RMSNorm(3), Dense(3, 3)))
    params = np.append(np.eye(3), np.zeros(3))
    x = np.array([[3.0, 0, -4], [0, 0, 0]])
    outputs, _ = build_engine(engine, network, "float64").forward(params, x)
    np.testing.assert_allclose(outputs, x * 3**0.5 / 5, atol=1e-6)


def test_a_std_at_its_floor_has_no_gradient(engine):
    case = dense((2, 1), "tanh", "vector", 3, "float64")
    built, params = case.engine(engine), np.array([1.0, 1, 0, -40])
    outputs, tape = built.forward(params, case.batch["inputs"])
    assert outputs[:, 1].tolist() == [-30] * 3
    assert built.backward(tape, np.ones((3, 2))).params[2:].tolist() == [3, 0]


def test_a_nan_stays_in_its_row_of_the_inputs_gradient():
    _, params, batch = case = with_norms(dtype="float32")
    x, engine = batch["inputs"].copy(), case.engine()
    x[3, 1] = np.nan
    outputs, tape = engine.forward(params, x)
    gradients = engine.backward(tape, np.ones_like(outputs), inputs=True)
    for array in (outputs, gradients.inputs):
        assert np.flatnonzero(np.isnan(array).any(axis=1)).tolist() == [3]
    assert np.isnan(gradients.params).any()


@pytest.mark.parametrize(
    "tower",
    [(Dense(3, 8), Dense(64, 2)), (Dense(3, 8), RMSNorm(5), Dense(5, 2)), (Dense(3, 1),)],
)
def test_layers_that_do_not_fit_are_refused(tower):
    with pytest.raises(ValueError, match="the layers get rows of the widths"):
        Network(3, 2, tower)


def test_arrays_that_do_not_fit_never_reach_the_kernels():
    _, params, batch = case = with_norms()
    engine, x = case.engine(), batch["inputs"]
    with pytest.raises(ValueError, match="params must have shape"):
        engine.forward(params[1:], x)
    with pytest.raises(ValueError, match="inputs must have shape"):
        engine.forward(params, x[:, 1:])
    outputs, tape = engine.forward(params, x)
    with pytest.raises(ValueError, match="gradients must have shape"):
        engine.backward(tape, outputs[1:])
    with pytest.raises(ValueError, match="a tape serves one backward pass"):
        engine.backward(tape, outputs)
    with pytest.raises(ValueError, match="cannot reshape"):
        engine.sums(params, batch.with_columns(actions=x), case.losses()[0], 1, with_gradient=True)
    assert engine.forward(params, x[:0])[0].shape == (0, 3)
