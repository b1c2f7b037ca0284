"""The fused engine's convolutions against the graph engine's."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import python
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from baselines_fit.engines.base import AdamState, Block, InputScaling, Minibatches
from baselines_fit.engines.choice import build_engine
from baselines_fit.engines.losses import NegativeLogLikelihood, Surrogate
from baselines_fit.networks.activations import NONLINEARITIES
from baselines_fit.networks.convolution import ConvLayer, ConvNet
from baselines_fit.networks.network import Network
from baselines_fit.stats.normalization import identity
from engines.test_engines import assert_agree


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


LAYERS = st.builds(
    ConvLayer, st.sampled_from([1, 3, 16, 35]), pairs(1, 4), pairs(1, 3), pairs(0, 4)
)
TWO_LAYERS = [ConvLayer(5, (3, 2), (2, 1), (2, 1)), ConvLayer(17, (2, 3), (1, 2), (1, 2))]


def problem(layers, image, channels_first, hidden, activation, std, rows, pixels, dtype):
    """A network, its parameters, and a block of raw images of shape (height, width, channels)."""
    rng = np.random.default_rng(rows)
    shape = (image[2], *image[:2]) if channels_first else image
    data_format = "channels_first" if channels_first else "channels_last"

    def tower(outputs):
        return ConvNet(shape, data_format, tuple(layers), (*hidden, outputs), activation)

    inputs = int(np.prod(image))
    std_tower = tower(2) if std == "network" else None
    network = Network(inputs, 2, tower(4 if std == "shared" else 2), std, std_tower)
    params = network.initial_params(rng) + 0.02 * rng.normal(size=network.size)
    y = np.eye(2)[rng.integers(2, size=rows)] if std == "none" else rng.normal(size=(rows, 2))
    block = Block(
        x=rng.uniform(0, 256, (rows, inputs)).astype(pixels),
        y=y.astype(dtype),
        weights=rng.uniform(size=rows).astype(dtype),
        advantages=rng.normal(size=rows).astype(dtype),
        old_mean=rng.normal(size=(rows, 2)).astype(dtype),
        old_log_std=np.zeros((rows if network.std_per_row else 1, 2), dtype),
        scaling=InputScaling(*rng.uniform(60, 160, (2, 1, inputs)), clip=1.5),
    )
    return network, params.astype(dtype), block


def compare_engines(network, params, block):
    dtype = params.dtype.name
    engines = [build_engine(name, network, dtype) for name in ("fused", "pytensor")]
    loss = (Surrogate if network.categorical else NegativeLogLikelihood)(kl_penalty=0.7)
    sums = [engine.sums(params, block, loss, 1, with_gradient=True) for engine in engines]
    for ours, theirs in zip(*sums, strict=True):
        assert_agree(ours, theirs, dtype)
    assert engines[0].sums(params, block, loss, 1, with_gradient=False)[:2] == sums[0][:2]

    vector = np.random.default_rng(0).normal(size=network.trainable)
    assert_agree(*(engine.fisher_product(params, block, vector, 1) for engine in engines), dtype)

    mean, std, clip = block.scaling
    constants = identity(network.inputs, 2)._replace(x_mean=mean, x_std=std)
    outputs = (e.predictor(params, constants, clip, 1)(block.x, True)[:2] for e in engines)
    assert_agree(*map(np.stack, outputs), dtype)


@settings(max_examples=15)
@pytest.mark.slow
@given(
    layers=st.lists(LAYERS, min_size=1, max_size=3),
    image=st.tuples(st.integers(1, 14), st.integers(1, 14), st.sampled_from([1, 3, 17])),
    channels_first=st.booleans(),
    hidden=st.sampled_from([(), (7,), (33, 5)]),
    activation=st.sampled_from(NONLINEARITIES),
    std=st.sampled_from(["vector", "network", "shared", "none"]),
    rows=st.sampled_from([1, 9, 64, 131]),
    pixels=st.sampled_from(["uint8", "int16", "float32", "float64"]),
)
@example(TWO_LAYERS, (40, 31, 3), False, (7,), "tanh", "network", 131, "uint8")
@example(TWO_LAYERS, (9, 8, 3), True, (), "sigmoid", "none", 131, "float32")
def test_the_engines_agree(layers, image, channels_first, hidden, activation, std, rows, pixels):
    sides = np.array(image[:2])
    for layer in layers:
        sides = (sides + layer.pad - layer.size) // layer.stride + 1
        assume((sides > 0).all())
    case = (layers, image, channels_first, hidden, activation, std, rows, pixels)
    compare_engines(*problem(*case, "float64"))


def in_float32(activation="tanh", rows=131):
    return problem(TWO_LAYERS, (9, 8, 3), False, (7,), activation, "vector", rows, "u1", "float32")


def test_they_agree_in_float32():
    compare_engines(*in_float32())


def test_adam_agrees():
    network, params, block = in_float32()
    zeros = np.zeros_like(params)
    order = np.random.default_rng(0).permutation(131)
    steps = Minibatches(block, order, np.array([0, 70, 100, 131]), np.tile([40, 1e-3, 0.1], (3, 1)))
    moves = []
    for name in ("fused", "pytensor"):
        engine = build_engine(name, network, "float32")
        descent = engine.descent(AdamState(params, zeros, zeros), NegativeLogLikelihood(), 1.0, 1)
        descent.run(steps, None)
        moves.append(descent.result().params - params)
    np.testing.assert_allclose(*moves, atol=1e-3 * np.abs(moves[1]).max())


def test_threads_change_no_bit():
    network, params, block = in_float32(rows=5000)
    sums = build_engine("fused", network, "float32").sums
    one, two = (sums(params, block, NegativeLogLikelihood(), n, with_gradient=True) for n in (1, 2))
    np.testing.assert_array_equal(one.gradient, two.gradient)


@pytest.mark.parametrize("activation", NONLINEARITIES)
def test_a_nan_reaches_the_loss_and_only_its_own_prediction(activation):
    network, params, block = in_float32(activation)
    engine = build_engine("fused", network, "float32")
    predict = engine.predictor(params, identity(network.inputs, 2), None, 1)
    x = block.x.astype(np.float32)
    expected = predict(x, False).mean
    x[3, 0] = expected[3] = np.nan
    sums = engine.sums(params, replace(block, x=x), NegativeLogLikelihood(), 1, with_gradient=True)
    assert np.isnan(sums.loss)
    np.testing.assert_array_equal(predict(x, False).mean, expected)
    assert predict(x, False).bad_rows == 1


MLP_ONLY = """
import numpy as np
import baselines_fit as bf
from baselines_fit.engines.fused import convolution
model = bf.GaussianMLPRegressor(2, 1, optimizer=bf.AdamOptimizer())
model.fit(np.eye(2), np.ones(2))
print(len(convolution.forward_stem.signatures), len(convolution.header_of.signatures))
"""


@pytest.mark.slow
def test_an_mlp_compiles_no_convolution(tmp_path):
    assert python(MLP_ONLY, NUMBA_CACHE_DIR=str(tmp_path)) == "0 1"
