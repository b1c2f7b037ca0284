import copy
import json
import pickle

import numpy as np
import pytest
from helpers import BASELINES, Row, assert_same_state, episodes, regression, regressor

import baselines_fit as bf

XS, YS = regression()


def through_a_file(model, folder):
    bf.save(model, folder / "model")
    return bf.load(folder / "model")


WAYS = pytest.mark.parametrize(
    "duplicate",
    [
        through_a_file,
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: copy.copy(model),
        lambda model, _: copy.deepcopy(model),
    ],
    ids=["save", "pickle", "copy", "deepcopy"],
)


@WAYS
@pytest.mark.parametrize(
    "optimizer", [None, bf.AdamOptimizer(decay="linear")], ids=["lbfgs", "adam"]
)
def test_a_duplicate_regressor_goes_on_with_the_same_bits(duplicate, optimizer, tmp_path):
    model = regressor(
        batchsize=100, subsample_factor=0.9, optimizer=optimizer, hidden_sizes=[np.int64(9)]
    )
    model.fit(XS, YS)
    twin = duplicate(model, tmp_path)
    np.testing.assert_array_equal(twin.sample_predict(XS), model.sample_predict(XS))
    for each in (model, twin):
        each.fit(XS + 1, YS)
    assert_same_state(model, twin, generator=True)


@WAYS
@pytest.mark.parametrize("kind", BASELINES)
def test_a_duplicate_baseline_goes_on_with_the_same_bits(duplicate, kind, tmp_path):
    baseline, paths = kind(3, logger=bf.TabularLogger(tmp_path)), episodes(seed=1)
    baseline.fit(episodes())
    twin = duplicate(baseline, tmp_path)
    np.testing.assert_array_equal(twin.predict(paths[0]), baseline.predict(paths[0]))
    for each in (baseline, twin):
        each.fit(paths)
    assert_same_state(baseline, twin, generator=True)


class Labelled(bf.GaussianMLPRegressor):
    def __init__(self, label):
        super().__init__((4,), 1)
        self.label = label


def test_a_users_subclass_pickles():
    model = Labelled("mine")
    twin = pickle.loads(pickle.dumps(model))
    assert (type(twin), twin.label) == (Labelled, "mine")
    assert_same_state(model, twin)


def test_state_dicts_are_copies_and_are_checked():
    model, other = regressor(), regressor(seed=1)
    state = model.state_dict()
    other.load_state_dict(state)
    state["params"][:] = np.nan
    assert_same_state(model, other, generator=True)
    for bad, message in [
        (state, "finite"),
        (regressor(5).state_dict(), "shape"),
        (regressor(optimizer=bf.AdamOptimizer()).state_dict(), "lacks .*penalty"),
        ({**model.state_dict(), "y_std": np.zeros((1, 1))}, "positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(bad)
    assert_same_state(model, other, generator=True)


def test_an_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    bf.save(regressor(), tmp_path / "m.npz")
    monkeypatch.setattr(np.lib.format, "write_array", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bf.save(regressor(seed=1), tmp_path / "m.npz")
    assert [file.name for file in tmp_path.iterdir()] == ["m.npz"]
    assert_same_state(bf.load(tmp_path / "m.npz"), regressor())


def test_load_takes_a_logger_and_refuses_other_arguments(tmp_path):
    log = Row()
    bf.save(regressor(), tmp_path / "m.npz")
    bf.load(tmp_path / "m.npz", logger=log).fit(XS, YS)
    assert "LossAfter" in log
    with pytest.raises(TypeError, match="step_size"):
        bf.load(tmp_path / "m.npz", step_size=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2.*upgrade"),
        ({"model": "os.system"}, "does not have"),
        ({"settings": "{"}, "cannot be loaded"),
        (
            {
                "settings": json.dumps(
                    {"input_shape": [10**6], "output_dim": 1, "hidden_sizes": [10**7]}
                )
            },
            "cannot be loaded",
        ),
        ({"state.params": np.zeros(3)}, "must have shape"),
        ({"state.params": np.array([print])}, "pickled"),
    ],
)
def test_a_bad_model_file(tmp_path, change, message):
    bf.save(regressor(), tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as archive:
        np.savez(tmp_path / "bad.npz", **{**archive, **change})
    with pytest.raises(ValueError, match=message):
        bf.load(tmp_path / "bad.npz")
