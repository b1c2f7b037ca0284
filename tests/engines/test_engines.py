"""The fused engine against the graph engine, and against formulas."""

import platform
from dataclasses import replace

import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import python
from hypothesis import example, given
from hypothesis import strategies as st

from baselines_fit.engines.base import Block
from baselines_fit.engines.choice import build_engine
from baselines_fit.engines.losses import NegativeLogLikelihood, Surrogate
from baselines_fit.networks.activations import NONLINEARITIES
from baselines_fit.networks.mlp import MLP
from baselines_fit.networks.network import Network
from baselines_fit.stats.normalization import identity

WIDTHS = st.sampled_from([1, 2, 7, 16, 33, 64, 130])
CASES = {
    "inputs": WIDTHS,
    "hidden": st.lists(WIDTHS, max_size=3),
    "outputs": st.sampled_from([1, 2, 9]),
    "activation": st.sampled_from(NONLINEARITIES),
    "std": st.sampled_from(["fixed", "vector", "network", "shared"]),
    "rows": st.sampled_from([1, 5, 63, 64, 65, 200, 1100]),
    "dtype": st.sampled_from(["float32", "float64"]),
}


def problem(inputs, hidden, outputs, activation, std, rows, dtype, choices=()):
    rng = np.random.default_rng(rows)
    mean = MLP((inputs, *hidden, outputs * (1 + (std == "shared"))), activation)
    std_tower = MLP((inputs, 5, outputs), "tanh") if std == "network" else None
    kind, learned = ("vector", False) if std == "fixed" else (std, True)
    network = Network(inputs, outputs, mean, kind, std_tower, learned, choices=choices)
    params = network.initial_params(rng) + 0.05 * rng.normal(size=network.size)
    y = None
    if std == "none":
        y = np.hstack([np.eye(n)[rng.integers(n, size=rows)] for n in choices or [outputs]])
    arrays = {
        "x": rng.normal(size=(rows, inputs)),
        "y": rng.normal(size=(rows, outputs)) if y is None else y,
        "weights": rng.uniform(size=rows),
        "advantages": rng.normal(size=rows),
        "old_mean": rng.normal(size=(rows, outputs)),
        "old_log_std": 0.2 * rng.normal(size=(rows if network.std_per_row else 1, outputs)),
    }
    block = Block(**{name: array.astype(dtype) for name, array in arrays.items()})
    return network, params.astype(dtype), block


def assert_agree(fused, graph, dtype):
    tolerance = 1e-10 if dtype == "float64" else 2e-4
    np.testing.assert_allclose(fused, graph, rtol=0, atol=tolerance * (1 + np.abs(graph).max()))


def compare_engines(*case, loss_class=NegativeLogLikelihood, other="pytensor"):
    (network, params, block), dtype = problem(*case), case[-1]
    fused, graph = (build_engine(name, network, dtype) for name in ("fused", other))
    blocks = [block]
    if loss_class is NegativeLogLikelihood:
        blocks.append(Block(x=block.x, y=block.y))
    loss = loss_class(kl_penalty=0.7)
    for block_given in blocks:
        sums = (e.sums(params, block_given, loss, 1, with_gradient=True) for e in (fused, graph))
        for ours, theirs in zip(*sums, strict=True):
            assert_agree(ours, theirs, dtype)
    constants = identity(network.inputs, network.outputs)
    ours, theirs = (e.predictor(params, constants, None, 1)(block.x, True) for e in (fused, graph))
    assert_agree(np.stack(ours[:2]), np.stack(theirs[:2]), dtype)


@given(**CASES)
@example(1, [1], 1, "relu", "vector", 1, "float32")
@example(33, [33, 33], 2, "tanh", "network", 65, "float32")
@example(33, [33, 1], 9, "sigmoid", "shared", 63, "float64")
@example(7, [], 2, "relu", "fixed", 5, "float64")
@example(1, [64], 1, "identity", "fixed", 1, "float64")
def test_gradients_agree(inputs, hidden, outputs, activation, std, rows, dtype):
    compare_engines(inputs, hidden, outputs, activation, std, rows, dtype)


@pytest.mark.parametrize("std", ["fixed", "vector", "network", "shared", "none"])
def test_surrogates_agree(std, engine):
    if engine != "fused":
        compare_engines(
            5, [33, 7], 3, "tanh", std, 70, "float64", loss_class=Surrogate, other=engine
        )
    network, params, block = problem(5, [7], 3, "tanh", std, 70, "float64")
    sums = build_engine(engine, network, "float64").sums
    direction = np.zeros_like(params)
    direction[: network.trainable] = np.random.default_rng(0).normal(size=network.trainable)
    loss = Surrogate(kl_penalty=0.7)
    ahead = sums(params + 1e-6 * direction, block, loss, 1, with_gradient=False)
    behind = sums(params - 1e-6 * direction, block, loss, 1, with_gradient=False)
    slope = (ahead.loss - behind.loss + 0.7 * (ahead.kl - behind.kl)) / 2e-6
    gradient = sums(params, block, loss, 1, with_gradient=True).gradient
    assert gradient @ direction[: network.trainable] == pytest.approx(slope, rel=1e-6)


def near_its_old_outputs(std, choices):
    """A policy whose ratios lie on both sides of PPO's clip."""
    network, params, block = problem(5, [33, 7], 6, "tanh", std, 200, "float64", choices)
    predict = build_engine("fused", network, "float64").predictor(params, identity(5, 6), None, 1)
    mean, log_std, _ = predict(block.x, True)
    old_log_std = log_std if network.std_per_row else log_std[:1]
    block = replace(block, old_mean=mean + 0.2 * block.old_mean, old_log_std=old_log_std)
    return network, params, block, mean, log_std


PPO_POLICIES = [("vector", ()), ("network", ()), ("none", ()), ("none", (3, 1, 2))]


@pytest.mark.parametrize(("std", "choices"), PPO_POLICIES)
def test_ppos_gradients_agree(std, choices, engine):
    network, params, block, _, _ = near_its_old_outputs(std, choices)
    loss = Surrogate(clip=0.2, entropy=0.3, kl_penalty=0.7)
    names = ("fused", "pytensor" if engine == "fused" else engine)
    engines = [build_engine(name, network, "float64") for name in names]
    sums = [each.sums(params, block, loss, 1, with_gradient=True) for each in engines]
    for ours, theirs in zip(*sums, strict=True):
        assert_agree(ours, theirs, "float64")


@pytest.mark.parametrize(("std", "choices"), PPO_POLICIES)
def test_ppos_loss_is_the_published_one(std, choices):
    network, params, block, mean, log_std = near_its_old_outputs(std, choices)

    def log_prob_and_entropy(mean, log_std):
        if std != "none":
            gaussian = scipy.stats.norm(mean, np.exp(log_std))
            return gaussian.logpdf(block.y).sum(axis=1), gaussian.entropy().sum(axis=1)
        parts = np.split(mean, np.cumsum(choices)[:-1], axis=1)
        p = np.hstack([scipy.special.softmax(part, axis=1) for part in parts])
        return (block.y * np.log(p)).sum(axis=1), scipy.special.entr(p).sum(axis=1)

    log_prob, entropy = log_prob_and_entropy(mean, log_std)
    ratio = np.exp(log_prob - log_prob_and_entropy(block.old_mean, block.old_log_std)[0])
    assert (ratio < 0.8).any()
    assert (ratio > 1.2).any()
    gain = np.minimum(ratio * block.advantages, ratio.clip(0.8, 1.2) * block.advantages)
    sums = build_engine("fused", network, "float64").sums
    loss = sums(params, block, Surrogate(clip=0.2, entropy=0.3), 1, with_gradient=False).loss
    assert loss == pytest.approx(-block.weights @ (gain + 0.3 * entropy))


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
    loss_class = Surrogate if std == "none" else NegativeLogLikelihood
    network, params, block = problem(5, [33, 7], 3, activation, std, 70, "float64", choices)
    built = build_engine(engine, network, "float64")
    mean, log_std, _ = built.predictor(params, identity(5, 3), None, 1)(block.x, True)
    old_log_std = log_std if network.std_per_row else log_std[:1]
    block = replace(block, old_mean=mean, old_log_std=old_log_std)
    vector = np.random.default_rng(0).normal(size=network.trainable)

    def kl_gradient(step):
        moved = params + step * np.pad(vector, (0, network.size - len(vector)))
        penalized = built.sums(moved, block, loss_class(kl_penalty=1.0), 1, with_gradient=True)
        plain = built.sums(moved, block, loss_class(), 1, with_gradient=True)
        return penalized.gradient - plain.gradient

    expected = (kl_gradient(1e-6) - kl_gradient(-1e-6)) / 2e-6
    product = built.fisher_product(params, block, vector, 1)
    np.testing.assert_allclose(product, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("dtype", "error"), [("float32", 5e-7), ("float64", 2e-15)])
def test_tanh_is_accurate(dtype, error):
    network = Network(1, 1, MLP((1, 1, 1), "tanh"), "vector")
    params = np.array([1, 0, 1, 0, 0], dtype)
    xs = np.concatenate([np.linspace(-25, 25, 20001), np.logspace(-20, 20, 200)]).astype(dtype)
    predict = build_engine("fused", network, dtype).predictor(params, identity(1, 1), None, 1)
    expected = np.tanh(xs.astype(np.float64))
    np.testing.assert_allclose(predict(xs[:, None], False).mean[:, 0], expected, rtol=error)


@pytest.mark.parametrize("activation", NONLINEARITIES)
def test_a_nan_reaches_the_loss(activation, engine):
    network, params, block = problem(3, [8, 8], 1, activation, "vector", 10, "float32")
    params[0] = np.nan
    built = build_engine(engine, network, "float32")
    with np.errstate(all="ignore"):
        sums = built.sums(params, block, NegativeLogLikelihood(), 1, with_gradient=True)
    assert np.isnan(sums.loss)


OTHER_UNIT = """
from baselines_fit.engines.fused import vectors
{change}
from engines.test_engines import compare_engines
compare_engines(33, [33, 1, 64], 2, "tanh", "network", 131, "float32")
compare_engines(1, [130, 7], 9, "relu", "shared", 63, "float32")
compare_engines(7, [], 1, "relu", "vector", 5, "float32")
print(vectors.VECTOR_BYTES)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
def test_a_narrower_vector_unit(tmp_path):
    cpu = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    assert python(OTHER_UNIT.format(change=""), NUMBA_CACHE_DIR=str(tmp_path), **cpu) == "16"


@pytest.mark.slow
def test_the_block_shape_of_avx512(tmp_path):
    # LLVM splits vectors that are too wide, so any CPU can run this shape.
    code = OTHER_UNIT.format(change="vectors.VECTOR_BYTES, vectors.BLOCK_ROWS = 64, 8")
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)) == "64"
