"""The fused loops against the open engine, and the losses against formulas."""

import platform
from dataclasses import replace

import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import python
from hypothesis import example, given, settings

from baselines_fit.engines.adam import AdamState, Minibatches
from baselines_fit.engines.base import Engine
from baselines_fit.engines.choice import build_engine
from baselines_fit.engines.fused.vectors import VECTOR_BYTES
from baselines_fit.engines.losses import NegativeLogLikelihood, Surrogate
from baselines_fit.networks.layers import NONLINEARITIES, mlp
from baselines_fit.networks.network import Network
from baselines_fit.parallel.group import ALONE
from baselines_fit.stats.normalization import identity
from engines import problems
from engines.problems import TWO_LAYERS, compare_loops, convolutional, dense

POLICIES = [("vector", ()), ("network", ()), ("none", ()), ("none", (3, 1, 2))]


def images(activation="tanh", rows=131):
    case = (TWO_LAYERS, (9, 8, 3), False, (7,), activation, "vector", rows, "uint8", "float32")
    return convolutional(*case)


@given(problems.row_wise_problems())
def test_the_loops_give_the_open_engines_sums(case):
    compare_loops(case)


@settings(max_examples=15)
@pytest.mark.slow
@given(problems.image_problems())
def test_they_do_so_on_images(case):
    compare_loops(case)


@pytest.mark.parametrize(("std", "choices"), POLICIES)
def test_ppos_loss_is_the_published_one(std, choices):
    network, params, batch = case = dense((5, 33, 7, 6), "tanh", std, 200, "float64", choices)
    compare_loops(case)

    def log_prob_and_entropy(outputs):
        if std != "none":
            gaussian = scipy.stats.norm(outputs[:, :6], np.exp(outputs[:, 6:]))
            return gaussian.logpdf(batch["actions"]).sum(axis=1), gaussian.entropy().sum(axis=1)
        parts = np.split(outputs, np.cumsum(choices)[:-1], axis=1)
        p = np.hstack([scipy.special.softmax(part, axis=1) for part in parts])
        return (batch["actions"] * np.log(p)).sum(axis=1), scipy.special.entr(p).sum(axis=1)

    log_prob, entropy = log_prob_and_entropy(case.engine().outputs(params, batch["inputs"], 1))
    ratio = np.exp(log_prob - log_prob_and_entropy(batch["old_outputs"])[0])
    assert (ratio < 0.8).any()
    assert (ratio > 1.2).any()
    gain = np.minimum(ratio * batch["advantages"], ratio.clip(0.8, 1.2) * batch["advantages"])
    loss = Surrogate(network.distribution, clip=0.2, entropy=0.3)
    found = case.engine().sums(params, batch, loss, 1, with_gradient=False).loss
    assert found == pytest.approx(-batch["weights"] @ (gain + 0.3 * entropy))


@pytest.mark.parametrize("std", ["fixed", "vector", "network", "shared", "none"])
def test_a_losss_gradient_is_its_slope(std, engine):
    network, params, batch = case = dense((5, 7, 3), "tanh", std, 70, "float64")
    sums = case.engine(engine).sums
    direction = np.zeros_like(params)
    direction[: network.trainable] = np.random.default_rng(0).normal(size=network.trainable)
    for loss in case.losses():
        ahead = sums(params + 1e-7 * direction, batch, loss, 1, with_gradient=False)
        behind = sums(params - 1e-7 * direction, batch, loss, 1, with_gradient=False)
        slope = (ahead.loss - behind.loss + 0.7 * (ahead.kl - behind.kl)) / 2e-7
        gradient = sums(params, batch, loss, 1, with_gradient=True).gradient
        assert gradient @ direction[: network.trainable] == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize(
    ("std", "activation", "choices"),
    [
        ("fixed", "relu", ()),
        ("vector", "tanh", ()),
        ("network", "sigmoid", ()),
        ("shared", "identity", ()),
        ("none", "tanh", ()),
        ("none", "tanh", (1, 2)),
    ],
)
def test_fisher_product_is_the_curvature_of_the_kl(std, activation, choices, engine):
    network, params, batch = case = dense((5, 33, 7, 3), activation, std, 70, "float64", choices)
    built, loss = case.engine(engine), case.losses()[-1]
    batch = batch.with_columns(old_outputs=built.outputs(params, batch["inputs"], 1))
    vector = np.random.default_rng(0).normal(size=network.trainable)

    def kl_gradient(step):
        moved = params + step * np.pad(vector, (0, network.size - len(vector)))
        penalized, plain = (
            built.sums(moved, batch, replace(loss, kl_penalty=penalty), 1, with_gradient=True)
            for penalty in (1.0, 0.0)
        )
        return penalized.gradient - plain.gradient

    expected = (kl_gradient(1e-6) - kl_gradient(-1e-6)) / 2e-6
    product = built.fisher_product(params, batch, vector, 1)
    np.testing.assert_allclose(product, expected, atol=1e-5 * np.abs(expected).max())


@given(problems.row_wise_problems(dtypes=["float64"]))
@example(None)
def test_adams_loop_takes_the_open_engines_steps(case):
    network, params, batch = case = case or images()
    zeros = np.zeros(network.trainable, params.dtype)
    shuffled = batch.select(np.random.default_rng(0).permutation(len(batch)))
    edges = len(batch) * np.array([0, 5, 7, 10]) // 10
    steps = [Minibatches(shuffled, edges, np.tile([40, 1e-3, 0.1], (3, 1)))]
    arguments = (AdamState(params, zeros, zeros), steps, case.losses()[-1], 0.05, ALONE, 1)
    fused = case.engine().descend(*arguments)
    opened = Engine.descend(case.engine(), *arguments)
    for ours, theirs, start in zip(fused, opened, arguments[0], strict=True):
        move = theirs - start
        np.testing.assert_allclose(ours - start, move, atol=1e-12 + 1e-3 * np.abs(move).max())


def test_a_subclass_of_a_fused_loss_is_not_taken_for_it():
    class Doubled(NegativeLogLikelihood):
        def __call__(self, outputs, batch):
            return tuple(2 * part for part in super().__call__(outputs, batch))

    _, params, batch = case = dense((5, 7, 3), "tanh", "vector", 70, "float64")
    once, twice = (
        case.engine().sums(params, batch, loss, 1, with_gradient=True)
        for loss in (NegativeLogLikelihood(), Doubled())
    )
    np.testing.assert_allclose(twice.gradient, 2 * once.gradient)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 5e-7), ("float64", 2e-15)])
def test_tanh_is_accurate(dtype, error):
    engine = build_engine("fused", Network(1, 1, mlp((1, 1, 1), "tanh")), dtype)
    xs = np.concatenate([np.linspace(-25, 25, 20001), np.logspace(-20, 20, 200)]).astype(dtype)
    outputs = engine.outputs(np.array([1, 0, 1, 0], dtype), xs[:, None], 1)
    np.testing.assert_allclose(outputs[:, 0], np.tanh(xs.astype(np.float64)), rtol=error)


@pytest.mark.parametrize("activation", NONLINEARITIES)
def test_a_nan_reaches_the_loss(activation, engine):
    _, params, batch = case = dense((3, 8, 8, 1), activation, "vector", 10, "float32")
    params[0] = np.nan
    with np.errstate(all="ignore"):
        sums = case.engine(engine).sums(params, batch, case.losses()[-1], 1, with_gradient=True)
    assert np.isnan(sums.loss)


@pytest.mark.parametrize("activation", NONLINEARITIES)
def test_a_nan_in_an_image_reaches_the_loss_and_only_its_own_prediction(activation):
    network, params, batch = case = images(activation)
    predict = case.engine().predictor(params, identity(network.inputs, 2), None, 1)
    x = np.asarray(batch["inputs"], np.float32)
    expected = predict(x, False).outputs
    x[3, 0] = expected[3] = np.nan
    spoiled = batch.with_columns(inputs=x)
    sums = case.engine().sums(params, spoiled, NegativeLogLikelihood(), 1, with_gradient=True)
    assert np.isnan(sums.loss)
    np.testing.assert_equal(tuple(predict(x, False)), (expected, 1))


def test_threads_change_no_bit_on_images():
    _, params, batch = case = images(rows=5000)
    sums = case.engine().sums
    one, two = (sums(params, batch, NegativeLogLikelihood(), n, with_gradient=True) for n in (1, 2))
    np.testing.assert_array_equal(one.gradient, two.gradient)


OTHER_UNIT = """
from baselines_fit.engines.fused import vectors
{change}
from engines.problems import compare_loops, compare_passes, dense
from engines.test_open_engine import with_norms
for case in (
    dense((33, 33, 1, 64, 2), "tanh", "network", 131, "float32"),
    dense((1, 130, 7, 9), "relu", "shared", 63, "float32"),
    dense((7, 1), "relu", "vector", 5, "float32"),
    with_norms(dtype="float32"),
):
    compare_passes(case)
    compare_loops(case)
from baselines_fit.engines.fused import convolution
assert convolution.header_of.signatures, "the kernels came from a cache"
assert not convolution.forward_stem.signatures, "an MLP has compiled the convolutions"
print(vectors.VECTOR_BYTES)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
def test_a_narrower_vector_unit(tmp_path):
    cpu = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    assert python(OTHER_UNIT.format(change=""), NUMBA_CACHE_DIR=str(tmp_path), **cpu) == "16"


@pytest.mark.slow
def test_the_block_shape_of_avx512(tmp_path):
    if VECTOR_BYTES == 64:
        pytest.skip("every other test runs this shape here")
    # LLVM splits vectors that are too wide, so any CPU can run this shape.
    code = OTHER_UNIT.format(change="vectors.VECTOR_BYTES, vectors.BLOCK_ROWS = 64, 8")
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "64"
