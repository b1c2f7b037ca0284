"""Offline data: D4RL's HDF5, Minari's data sets, and fitting a single batch."""

import json
import re
import shutil
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from analysis.test_show import shown
from helpers import ROOT, assert_same_state, episodes, python, score, without_times

import baselines_fit as bf
from baselines_fit.cli.main import main

h5py = pytest.importorskip("h5py")  # It comes late to each new Python.
minari = pytest.importorskip("minari")
EpisodeBuffer = pytest.importorskip("minari.data_collector").EpisodeBuffer


def constant_rows(count=20, length=200):
    """D4RL's arrays for a reward that is always 1, where only the time limit ends an episode."""
    observations = np.random.default_rng(0).normal(size=(count, length + 1, 3)).astype("f")
    rows = count * length
    return {
        "observations": observations[:, :-1].reshape(rows, 3),
        "next_observations": observations[:, 1:].reshape(rows, 3),
        "rewards": np.ones(rows),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % length == length - 1,
        "infos/qpos": np.arange(2 * rows).reshape(rows, 2),
    }


def write_hdf5(file, arrays):
    with h5py.File(file, "w") as archive:
        archive["metadata/algorithm"] = "SAC"
        archive["metadata/policy/bias"] = np.zeros(len(arrays["rewards"]))
        for name, array in arrays.items():
            archive.create_dataset(name, data=array, compression="gzip")
    return file


def test_hdf5_gives_what_the_same_arrays_give_in_an_npz(tmp_path):
    np.savez(tmp_path / "d.npz", **constant_rows())
    (paths,) = bf.read_rollouts(write_hdf5(tmp_path / "d.hdf5", constant_rows()))
    np.testing.assert_equal([paths], bf.read_rollouts(tmp_path / "d.npz"))
    assert [len(path["rewards"]) for path in paths] == [200] * 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "length", "lacking", "flags"),
    [
        (20, 200, None, []),
        (5, 1000, "next_observations", []),
        (300, 10, None, []),
        (3, 1000, None, ["--workers", "2"]),
    ],
)
def test_the_critic_bootstraps_time_outs(count, length, lacking, flags, tmp_path, capsys):
    arrays = {name: a for name, a in constant_rows(count, length).items() if name != lacking}
    file = write_hdf5(tmp_path / "d.hdf5", arrays)
    run = tmp_path / "run"
    assert main(["fit", str(file), "--baseline", "critic", "--out", str(run), *flags]) == 0
    np.testing.assert_allclose(bf.load(run).values(arrays["observations"]), 100, atol=5)
    assert shown(capsys, run).endswith("Nothing looks amiss.\n")


def test_the_other_baselines_end_the_return_at_a_time_out(tmp_path):
    file = write_hdf5(tmp_path / "d.hdf5", constant_rows())
    assert main(["fit", str(file), "--out", str(tmp_path / "run")]) == 0
    values = bf.load(tmp_path / "run").predict(bf.read_rollouts(file)[0][0])
    np.testing.assert_allclose(values, 100 * (1 - 0.99 ** np.arange(200, 0, -1)), atol=2)


@pytest.mark.parametrize("baseline", ["value", "mlp"])
def test_a_single_batch_is_fitted_until_held_out_episodes_stop_improving(
    baseline, tmp_path, capsys
):
    paths = episodes(40)
    bf.write_rollouts(tmp_path / "r.npz", [paths])
    run = tmp_path / "run"
    command = ["fit", str(tmp_path / "r.npz"), "--baseline", baseline, "--seed", "3"]
    assert main([*command, "--out", str(run)]) == 0
    log = bf.read_log(run)
    best = log["ValidationLoss"].argmin()
    assert len(log) == best + 11

    held_out = [paths[number] for number in np.random.default_rng(3).permutation(40)[:8]]
    r_squared = score(bf.load(run), held_out)
    assert r_squared == pytest.approx(log["ValidationR2"][best])
    assert f"On 8 held-out episodes, the model of iteration {best} " in capsys.readouterr().out
    assert r_squared > (0.9 if baseline == "value" else log["ValidationR2"][0])

    broken = tmp_path / "broken"
    assert main([*command, "--out", str(broken), "--epochs", "2", "--patience", "10"]) == 0
    assert main([*command, "--out", str(broken), "--epochs", "300", "--resume"]) == 0
    assert_same_state(bf.load(broken), bf.load(run))
    logs = [without_times(bf.read_log(each).to_dict("records")) for each in (run, broken)]
    assert logs[0] == logs[1]


def test_a_score_is_never_of_episodes_that_were_fitted(tmp_path, capsys):
    """The returns are noise that each episode's observations give away, and predict nothing."""
    rng = np.random.default_rng(0)
    paths = [
        {"observations": np.tile(rng.normal(size=30), (5, 1)), "rewards": np.full(5, rng.normal())}
        for _ in range(30)
    ]
    bf.write_rollouts(tmp_path / "r.npz", [paths])
    assert main(["fit", str(tmp_path / "r.npz"), "--out", str(tmp_path / "run")]) == 0
    log = bf.read_log(tmp_path / "run")
    assert log["vf_ExplainedVariance"].iloc[-1] > 0.8
    assert log["ValidationR2"].max() < -0.05
    assert "worse than a constant" in shown(capsys, tmp_path / "run")


def test_one_episode_is_fitted_without_a_score(tmp_path, capsys):
    file = write_hdf5(tmp_path / "d.hdf5", constant_rows(1, 2000))
    assert main(["fit", str(file), "--baseline", "critic", "--out", str(tmp_path / "run")]) == 0
    printed = capsys.readouterr()
    assert "one episode" in printed.err
    assert "has no score" in printed.out
    assert bf.load(tmp_path / "run").values(np.zeros(3)) == pytest.approx(100, abs=5)


def test_a_run_that_fitted_its_batch_once_resumes_as_it_began(tmp_path):
    bf.write_rollouts(tmp_path / "r.npz", [episodes()])
    run = tmp_path / "run"
    command = ["fit", str(tmp_path / "r.npz"), "--out", str(run)]
    assert main([*command, "--validation", "0", "--epochs", "1"]) == 0
    settings = json.loads((run / "variant.json").read_text())
    former = {k: v for k, v in settings.items() if k not in ("epochs", "patience", "validation")}
    (run / "variant.json").write_text(json.dumps(former))
    max(run.glob("checkpoints/*")).unlink()
    assert main([*command, "--resume"]) == 0
    assert len(bf.read_log(run)) == 1


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    return tmp_path / "store"


COLLECT = """
import pickle, sys, warnings, gymnasium, minari
warnings.simplefilter("ignore")
env = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=20))
env.action_space.seed(0)
episodes = []
for seed in range(12):
    steps, observation, ended = [], env.reset(seed=seed)[0], False
    while not ended:
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        steps.append((observation, action, reward))
        observation, ended = following, terminated or truncated
    path = dict(zip(("observations", "actions", "rewards"), zip(*steps)))
    episodes.append({**path, "terminated": terminated, "final_observation": observation})
env.create_dataset("cartpole/random-v0")
pickle.dump(episodes, open(sys.argv[1], "wb"))
"""


@pytest.mark.slow
def test_what_minaris_collector_wrote_is_read_back_exactly(store, tmp_path):
    python(COLLECT, tmp_path / "seen.pickle")
    seen = np.load(tmp_path / "seen.pickle", allow_pickle=True)
    assert {path["terminated"] for path in seen} == {True, False}
    folder = store / "cartpole" / "random-v0"
    for name in ("cartpole/random-v0", folder, folder / "data", folder / "data/main_data.hdf5"):
        np.testing.assert_equal(bf.read_rollouts(name), [seen])


@pytest.fixture
def rooms(store):
    """A data set with a Dict space, in which each step pays 1 in room 1 and nothing elsewhere."""
    buffers = [
        EpisodeBuffer(
            observations={"room": np.full(6, number % 3), "light": np.zeros((6, 2), "f")},
            actions=np.zeros(5, int),
            rewards=[float(number % 3 == 1)] * 5,
            terminations=[False] * 5,
            truncations=[False] * 4 + [True],
        )
        for number in range(30)
    ]
    observed = gym.spaces.Dict(room=gym.spaces.Discrete(3), light=gym.spaces.Box(0, 1, (2,)))
    with pytest.warns(UserWarning, match="None"):
        minari.create_dataset_from_buffers(
            "rooms-v0", buffers, observation_space=observed, action_space=gym.spaces.Discrete(2)
        )
    return store / "rooms-v0"


def test_fit_and_predict_use_a_data_sets_own_space(rooms, tmp_path):
    run = tmp_path / "run"
    command = ["fit", "rooms-v0", "--baseline", "critic", "--discount", "0.5", "--out", str(run)]
    assert main(command) == 0
    values = bf.load(run).values({"room": [0, 1, 2], "light": np.zeros((3, 2))})
    np.testing.assert_allclose(values, [0, 2, 0], atol=0.05)
    for _ in range(2):
        assert main(["predict", str(run), "rooms-v0", "-o", str(tmp_path / "v.csv")]) == 0
    assert len((tmp_path / "v.csv").read_text().splitlines()) == 151


@pytest.mark.parametrize("kind", ["hdf5", "minari"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut", "(truncated file"), ("large", "--max-bytes"), ("no extra", ".[offline]")],
)
def test_bad_data_gets_one_message(kind, fault, message, rooms, tmp_path, capsys, monkeypatch):
    file = write_hdf5(tmp_path / "d.hdf5", constant_rows())
    source = file
    if kind == "minari":
        source = rooms
        file = rooms / "data" / "main_data.hdf5"
    if fault == "cut":
        file.write_bytes(file.read_bytes()[:5000])
    if fault == "no extra":
        monkeypatch.setitem(sys.modules, "h5py", None)
        monkeypatch.setitem(sys.modules, "minari", None)
    limit = "1k" if fault == "large" else "1G"
    assert main(["fit", str(source), "--out", str(tmp_path / "run"), "--max-bytes", limit]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["unknown/set-v0"], "minari download unknown/set-v0"),
        (["."], "not a Minari data set"),
        (["cartpole.npz", "--patience", "3"], "a single batch"),
    ],
)
def test_a_wrong_source_or_flag(arguments, message, store, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples" / "cartpole.npz", tmp_path)
    assert main(["fit", *arguments, "--out", "run"]) == 2
    assert message in capsys.readouterr().err


def write_minari(name, observation_space, observations):
    steps = {"actions": np.zeros(5, int), "rewards": np.ones(5), "truncations": np.zeros(5, bool)}
    buffer = EpisodeBuffer(observations=observations, terminations=np.arange(5) == 4, **steps)
    spaces = {"observation_space": observation_space, "action_space": gym.spaces.Discrete(2)}
    with warnings.catch_warnings(action="ignore"):  # It asks for an author, and the like.
        minari.create_dataset_from_buffers(name, [buffer] * 3, **spaces)


def test_a_part_that_is_text_is_named_and_can_be_left_out(store, tmp_path, capsys):
    space = gym.spaces.Dict(mission=gym.spaces.Text(9), place=gym.spaces.Box(0, 9, (1,)))
    write_minari("text-v0", space, {"mission": ["go"] * 6, "place": np.ones((6, 1), "f")})
    command = ["fit", "text-v0", "--out", str(tmp_path / "run"), "--epochs", "1"]
    assert main(command) == 2
    assert re.search("part 'mission' is a Text.*--ignore mission", capsys.readouterr().err)
    assert main([*command, "--ignore", "misson"]) == 2
    assert main([*command, "--ignore", "mission"]) == 0
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "run"), "text-v0"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 16


def test_a_data_set_never_causes_an_import(store, tmp_path, monkeypatch):
    write_minari("sly-v0", gym.spaces.Box(0, 9, (1,)), np.ones((6, 1), "f"))
    (tmp_path / "sly.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    file = store / "sly-v0" / "data" / "metadata.json"
    described = json.loads(file.read_text())
    del described["action_space"]
    described["env_spec"] = gym.envs.registration.EnvSpec("Sly-v0", "sly:Env").to_json()
    file.write_text(json.dumps(described))
    with pytest.raises(ValueError, match="lacks an observation_space or an action_space"):
        bf.read_rollouts("sly-v0")
    assert "sly" not in sys.modules


def test_hdf5_never_reads_another_file(tmp_path):
    (tmp_path / "other").write_bytes(bytes(80))
    with h5py.File(tmp_path / "d.hdf5", "w") as archive:
        archive.create_dataset("rewards", (10,), "f8", external=[(str(tmp_path / "other"), 0, 80)])
    with pytest.raises(ValueError, match="lies in other files"):
        bf.read_rollouts(tmp_path / "d.hdf5")
