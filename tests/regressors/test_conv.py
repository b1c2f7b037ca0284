import tracemalloc

import numpy as np
import pytest
from groups import on_shared_memory
from helpers import assert_same_state, score
from scipy.signal import correlate

import baselines_fit as bf
from baselines_fit.fitting.model import core_of


def conv(shape=(8, 8, 1), **arguments):
    return bf.GaussianConvRegressor(
        "c", shape, 1, (8,), (4, 4), (3, 3), (1, 2), ("same", "valid"), seed=0, **arguments
    )


def dots(count, seed=0, side=8):
    """Images of two dots, and the distance between their rows."""
    rng = np.random.default_rng(seed)
    images, (rows, columns) = (
        np.zeros((count, side, side, 1), np.uint8),
        rng.integers(side, size=(2, 2, count)),
    )
    images[np.arange(count), rows, columns] = 255
    return images, np.abs(rows[0] - rows[1]).astype(float)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_convolution_against_scipy(engine, channels_last):
    rng, pads = np.random.default_rng(0), ("same", "full", (1, 0))
    model = bf.GaussianConvRegressor(
        None,
        (7, 9, 2) if channels_last else (2, 7, 9),
        1,
        (),
        (3, 2, 2),
        (3, (2, 3), 2),
        (2, 1, (1, 2)),
        pads,
        hidden_nonlinearity="tanh",
        dtype="float64",
        engine=engine,
    )
    model.set_param_values(rng.normal(size=len(model.get_param_values())))
    arrays, h = (
        core_of(model).learner.network.split(model.get_param_values()),
        rng.normal(size=(2, 7, 9)),
    )
    image = h.transpose(1, 2, 0) if channels_last else h
    for layer, (size, stride, pad) in enumerate(
        [((3, 3), (2, 2), (1, 1)), ((2, 3), (1, 1), (1, 2)), ((2, 2), (1, 2), (1, 0))]
    ):
        padded, banks = (
            np.pad(h, [(0, 0), *((n, n) for n in pad)]),
            arrays[2 * layer].T.reshape(-1, len(h), *size),
        )
        maps = [correlate(padded, bank, "valid")[0, :: stride[0], :: stride[1]] for bank in banks]
        h = np.tanh(maps + arrays[2 * layer + 1][:, None, None])
    np.testing.assert_allclose(model.predict(image[None])[0], h.ravel() @ arrays[6] + arrays[7])


def test_the_gradient_against_differences(engine):
    from baselines_fit.data.batch import Batch
    from baselines_fit.engines.losses import NegativeLogLikelihood

    model, rng = (
        conv(engine=engine, dtype="float64", hidden_nonlinearity="tanh", adaptive_std=True),
        np.random.default_rng(0),
    )
    params, block = (
        model.get_param_values(),
        Batch({"inputs": rng.normal(size=(5, 64)), "targets": rng.normal(size=(5, 1))}),
    )
    direction, sums = rng.normal(size=len(params)), core_of(model).learner.engine.sums
    loss = NegativeLogLikelihood()
    ahead = sums(params + 1e-6 * direction, block, loss, 1, with_gradient=False).loss
    behind = sums(params - 1e-6 * direction, block, loss, 1, with_gradient=False).loss
    gradient = sums(params, block, loss, 1, with_gradient=True).gradient
    assert gradient @ direction == pytest.approx((ahead - behind) / 2e-6)


@pytest.mark.slow
def test_it_learns_what_a_linear_model_cannot():
    def path(seed):
        images, distances = dots(1000, seed)
        return {"observations": images, "returns": distances, "steps": np.zeros(1000)}

    arguments = {
        "optimizer": bf.AdamOptimizer(0.01, 5, 50),
        "use_trust_region": False,
        "learn_std": False,
    }
    baselines = [
        bf.GaussianConvBaseline((8, 8, 1), 1, arguments, seed=0),
        bf.LinearFeatureBaseline((8, 8, 1)),
    ]
    for baseline in baselines:
        for seed in range(8):
            baseline.fit([path(seed)])
    assert score(baselines[1], [path(99)]) < 0.5 < 0.9 < score(baselines[0], [path(99)])


@pytest.mark.parametrize(
    "optimizer", [None, bf.ConjugateGradientOptimizer()], ids=["default", "cg"]
)
def test_trust_region_rollback_and_saving(optimizer, tmp_path):
    (images, ys), model = dots(60), conv(optimizer=optimizer)
    report = model.fit(images, ys)
    assert report.loss_after < report.loss_before
    assert 0 < report.mean_kl <= 0.01
    bf.save(model, tmp_path / "m.npz")
    with pytest.warns(bf.NonFiniteWarning):
        model.fit(images * np.nan, ys)
    assert_same_state(model, loaded := bf.load(tmp_path / "m.npz"))
    np.testing.assert_array_equal(loaded.predict(images), model.predict(images))


def test_a_pixel_that_never_varied_is_no_outlier():
    (images, ys), model = dots(60), conv()
    images[:, 0, 0] = 0
    model.fit(images, ys)
    assert model.normalization.x_std[0, 0, 0, 0] == pytest.approx(images.std(), rel=0.05)


def fitted(group=None):
    share = slice(None) if group is None else slice(group.rank, None, group.size)
    model = conv(
        group=group,
        dtype="float64",
        optimizer=bf.PenaltyLbfgsOptimizer(4),
        hidden_nonlinearity="tanh",
    )
    model.fit(*(array[share] for array in dots(41)))
    return model.get_param_values()


def test_in_a_group():
    np.testing.assert_allclose(on_shared_memory(fitted, 2), [fitted()] * 2, atol=1e-6)


def test_memory_does_not_follow_the_number_of_images():
    peaks, model = (
        [],
        bf.GaussianConvRegressor(
            None,
            (32, 32, 1),
            1,
            (),
            (2,),
            (4,),
            (4,),
            (0,),
            optimizer=bf.AdamOptimizer(max_epochs=1),
            threads=1,  # Only the largest fit would get a second thread, with a tile of its own.
        ),
    )
    for count in (10, 2500, 7500):
        images, ys = dots(count, side=32)
        tracemalloc.start()
        model.fit(images, ys)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_bad_shapes_are_refused():
    with pytest.raises(ValueError, match="data_format"):
        conv((8, 8, 8))
    assert conv((8, 8, 8), data_format="channels_last").predict(np.zeros((2, 8, 8, 8))).shape == (
        2,
        1,
    )
    with pytest.raises(ValueError, match=r"conv_filter_sizes\[1\]"):
        conv((2, 2, 1))
    with pytest.raises(ValueError, match="needs images"):
        bf.GaussianConvBaseline(4)
