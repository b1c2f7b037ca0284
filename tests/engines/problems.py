"""Networks with parameters and a batch, for the engines to be compared on."""

from typing import Any, NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from baselines_fit.data.batch import Batch
from baselines_fit.engines.base import Engine
from baselines_fit.engines.choice import build_engine
from baselines_fit.engines.inputs import RawImages
from baselines_fit.engines.losses import NegativeLogLikelihood, Surrogate
from baselines_fit.networks.categorical import masked
from baselines_fit.networks.convolution import Filters, Image, convnet
from baselines_fit.networks.layers import NONLINEARITIES, Dense, RMSNorm, mlp
from baselines_fit.networks.network import Network
from baselines_fit.stats.normalization import identity

WIDTHS = st.sampled_from([1, 2, 7, 16, 33, 64, 130])
ACTIVATIONS = st.sampled_from(NONLINEARITIES)
STDS = st.sampled_from(["fixed", "vector", "network", "shared", "none"])
TWO_LAYERS = [Filters(5, (3, 2), (2, 1), (2, 1)), Filters(17, (2, 3), (1, 2), (1, 2))]


class Problem(NamedTuple):
    network: Any
    params: Any
    batch: Any

    def engine(self, name="fused"):
        return build_engine(name, self.network, self.params.dtype.name)

    def losses(self):
        losses = [Surrogate(self.network.distribution, 0.2, 0.3, kl_penalty=0.7)]
        if self.network.std_kind != "none":
            losses.append(NegativeLogLikelihood(kl_penalty=0.7))
        return losses


def problem(tower, inputs, outputs, std, rows, dtype, choices=(), std_tower=None):
    """``tower(outputs)`` gives the layers. The old outputs put ratios on both sides of a clip."""
    rng = np.random.default_rng(rows)
    kind, learned = ("vector", False) if std == "fixed" else (std, True)
    mean = tower(2 * outputs if std == "shared" else outputs)
    std_layers = (std_tower or tower)(outputs) if std == "network" else ()
    network = Network(inputs, outputs, mean, kind, std_layers, learned, choices=choices)
    params = network.initial_params(rng, "float64") + 0.03 * rng.normal(size=network.size)
    params = params.astype(dtype)
    x = rng.normal(size=(rows, inputs)).astype(dtype)
    old = build_engine("fused", network, dtype).outputs(params, x, 1)
    old[:, :outputs] += 0.2 * rng.normal(size=(rows, outputs))
    old[:, outputs:] += 0.05
    if std == "none" and rows % 2:  # Some choices are ruled out, but never a distribution's first.
        allowed = rng.random(old.shape) < 0.7
        allowed[:, network.distribution.edges[:-1]] = True
        old = masked(old, allowed)
    values = network.distribution.sample(old, rng)
    columns = {
        "inputs": x,
        "targets": values,
        "actions": values,
        "weights": rng.uniform(size=rows),
        "advantages": rng.normal(size=rows),
        "old_outputs": old,
    }
    return Problem(network, params, Batch({k: a.astype(dtype) for k, a in columns.items()}))


def dense(sizes, activation, std, rows, dtype, choices=()):
    def tower(outputs):
        return mlp((*sizes[:-1], outputs), activation)

    def std_tower(outputs):
        return mlp((sizes[0], 5, outputs), "tanh")

    return problem(tower, sizes[0], sizes[-1], std, rows, dtype, choices, std_tower)


def convolutional(filters, image, channels_first, hidden, activation, std, rows, pixels, dtype):
    """The batch has raw images of shape (height, width, channels)."""
    shape = (image[2], *image[:2]) if channels_first else image
    first = Image(shape, "channels_first" if channels_first else "channels_last")

    def tower(outputs):
        return convnet(first, filters, (*hidden, outputs), activation)

    network, params, batch = problem(tower, first.outputs, 2, std, rows, dtype)
    rng = np.random.default_rng(0)
    raw = rng.uniform(0, 256, (rows, first.outputs)).astype(pixels)
    images = RawImages(raw, *rng.uniform(60, 160, (2, 1, first.outputs)), clip=1.5)
    return Problem(network, params, batch.with_columns(inputs=images))


@st.composite
def row_wise_problems(draw, dtypes=("float32", "float64")):
    """Any sequence of dense layers and norms, each with any nonlinearity."""
    inputs = width = draw(WIDTHS)
    layers = []
    for _ in range(draw(st.integers(0, 4))):
        activation = draw(ACTIVATIONS)
        kinds = [Dense(width, draw(WIDTHS), activation)]
        if width > 2:  # A norm of fewer values is nearly a step.
            kinds.append(RMSNorm(width, activation))
        layers.append(draw(st.sampled_from(kinds)))
        width = layers[-1].outputs
    outputs = draw(st.sampled_from([1, 2, 9]))
    rows = draw(st.sampled_from([1, 5, 63, 64, 65, 200, 1100]))
    case = (inputs, outputs, draw(STDS), rows, draw(st.sampled_from(dtypes)))
    return problem(lambda outputs: (*layers, Dense(width, outputs)), *case)


@st.composite
def image_problems(draw):
    def pairs(low, high):
        return st.tuples(st.integers(low, high), st.integers(low, high))

    numbers = st.sampled_from([1, 3, 16, 35])
    each = st.builds(Filters, numbers, pairs(1, 4), pairs(1, 3), pairs(0, 4))
    filters = draw(st.lists(each, min_size=1, max_size=3))
    image = (*draw(pairs(1, 14)), draw(st.sampled_from([1, 3, 17])))
    sides = np.array(image[:2])
    for layer in filters:
        sides = (sides + layer.pad - layer.size) // layer.stride + 1
        assume((sides > 0).all())
    hidden = draw(st.sampled_from([(), (7,), (33, 5)]))
    rows = draw(st.sampled_from([1, 9, 64, 131]))
    pixels = draw(st.sampled_from(["uint8", "int16", "float32", "float64"]))
    case = (draw(st.booleans()), hidden, draw(ACTIVATIONS), draw(STDS), rows, pixels)
    return convolutional(filters, image, *case, "float64")


def assert_agree(ours, theirs, dtype):
    tolerance = 1e-10 if dtype == "float64" else 2e-4
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * (1 + np.abs(theirs).max()))


def compare_passes(case, other="pytensor"):
    """Hold the compiled forward and backward passes to those that a graph library derives."""
    network, params, batch = case
    given = np.random.default_rng(0).normal(size=(len(batch), network.width))
    vector = np.random.default_rng(1).normal(size=network.trainable)
    constants = identity(network.inputs, network.outputs)
    constants = constants._replace(y_mean=constants.y_mean + 3, y_std=constants.y_std / 2)
    results = []
    for engine in (case.engine(), case.engine(other)):
        outputs, tape = engine.forward(params, batch["inputs"])
        rows = np.asarray(batch["inputs"], params.dtype)
        results.append(
            [
                outputs,
                *engine.backward(tape, given, inputs=True),
                engine.fisher_product(params, batch, vector, 1),
                engine.outputs(params, batch["inputs"], 1),
                engine.predictor(params, constants, 1.0, 1)(rows, True).outputs,
            ]
        )
    for ours, theirs in zip(*results, strict=True):
        assert_agree(ours, theirs, params.dtype)


def compare_loops(case):
    """Hold the fused loops to the losses' NumPy, which goes through the open engine."""
    _, params, batch = case
    engine = case.engine()
    plain = Batch({name: batch[name] for name in ("inputs", "targets")})
    for loss in case.losses():
        for rows in [batch] if isinstance(loss, Surrogate) else [batch, plain]:
            fused = engine.sums(params, rows, loss, 1, with_gradient=True)
            opened = Engine.sums(engine, params, rows, loss, 1, with_gradient=True)
            for ours, theirs in zip(fused, opened, strict=True):
                assert_agree(ours, theirs, params.dtype)
            assert engine.sums(params, rows, loss, 1, with_gradient=False)[:2] == fused[:2]
