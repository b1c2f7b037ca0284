"""Files of commit 9c91be3. Never write them again: every release must open them as they are."""

import pickle
import shutil

import numpy as np
import pytest
from helpers import DATA, Row
from trainers import as_paths, drifting, regulated, remembered

import baselines_fit as bf
from baselines_fit.cli.main import main
from baselines_fit.critics.replay_buffer import recalled
from baselines_fit.storage.state_dicts import under

FORMAT3 = DATA / "format3"
with np.load(FORMAT3 / "expected.npz") as archive:
    EXPECTED = dict(archive)
XS = EXPECTED["xs"]  # The last two rows lie far beyond the inputs' clip.
STEPS = XS[:, :1], XS[:, 1:2]


def opened(name):
    file = FORMAT3 / name
    return pickle.loads(file.read_bytes()) if file.suffix == ".pickle" else bf.load(file)


@pytest.mark.parametrize("name", ["q_critic.npz", "q_critic.pickle"])
def test_a_q_critic_predicts_as_it_did(name):
    critic = opened(name)
    np.testing.assert_allclose(critic.values(*STEPS), EXPECTED["q_critic"], rtol=1e-5)
    np.testing.assert_allclose(critic.gradients(*STEPS), EXPECTED["q_gradients"], atol=1e-4)


def test_a_q_critic_goes_on_with_its_memory_and_its_last_ends():
    """Its last row ended both episodes, and it had met one reward of -1e6."""
    critic = bf.load(FORMAT3 / "q_critic.npz", logger=(row := Row()))
    batch = next(regulated(seed=3))
    with np.load(FORMAT3 / "q_critic.npz") as stored:
        batch["observations"][0] = stored["state.own.notes.earlier.next_observations"][:, -1]
    batch["rewards"][0] = 0
    critic.update(**batch, policy=lambda x: -0.5 * x)

    state = critic.state_dict()
    kept = recalled(under("own.steps.", state))
    steps = np.hstack(
        [kept[n] for n in ("observations", "actions", "rewards", "next_observations")]
    )
    assert len(steps) == 13 * 128 - 2
    assert EXPECTED["q_last_step"].tolist() in steps.tolist()
    assert row["qf_ClippedReward"] == 1e6
    np.testing.assert_allclose(critic.values(*STEPS)[:-2], EXPECTED["q_critic"][:-2], atol=4)


@pytest.mark.parametrize("name", ["critic.npz", "critic.pickle"])
def test_a_critic_predicts_as_it_did_and_has_its_memory_and_its_last_ends(name):
    critic = opened(name)
    np.testing.assert_allclose(critic.values(XS[:, :2]), EXPECTED["critic"], rtol=1e-5)
    batch = next(drifting(32, 8, seed=2, width=2))
    with np.load(FORMAT3 / "critic.npz") as stored:
        batch["observations"][0, 3] = stored["state.own.ends.observations"][0]
    batch["rewards"][0, 3] = 0
    advantages = critic.update(**remembered(batch))
    assert np.argwhere(advantages == 0).tolist() == [[0, 3]]
    assert len(critic.state_dict()["own.steps.rewards"]) == 6 * 256 + 32 + 255
    assert np.abs(critic.values(XS[:, :2])).max() < 1000  # Its memory has a reward of -1e9.


def test_a_value_baseline_predicts_as_it_did_and_goes_on():
    baseline = opened("value.npz")
    path = {"observations": XS[:, :2], "steps": np.arange(20)}
    np.testing.assert_allclose(baseline.predict(path), EXPECTED["value"], rtol=1e-4)
    bf.add_advantages(paths := as_paths(next(drifting(32, 8, width=2))), baseline)
    assert baseline.fit(paths).rows == 256


@pytest.mark.parametrize(
    ("name", "expected", "width"),
    [
        ("sac_policy.npz", "sac", 3),
        ("sac_policy.pickle", "sac", 3),
        ("sac", "sac", 3),
        ("sac_searching", "sac_searching", 2),
        ("ppo_masked", "ppo_masked", 1),
    ],
)
def test_a_policy_acts_as_it_did(name, expected, width):
    mask = np.tile([1, 0, 1, 1], (20, 1)) if "masked" in name else None
    found = opened(name).act(XS[:, :width], mask=mask)
    np.testing.assert_allclose(found, EXPECTED[expected], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("q_errors-0001.npz", "Repeated: the data was finite, and the step diverged"),
        ("q_errors-0002.npz", "came with the data"),
        ("critic_errors-0001.npz", "Repeated: the data was finite, and the step diverged"),
    ],
)
def test_a_failure_record_replays(name, words, capsys):
    assert main(["replay", str(FORMAT3 / name)]) == 0
    assert words in capsys.readouterr().out


def test_a_q_critics_record_holds_the_critic():
    values = opened("q_errors-0001.npz").values(*STEPS)
    np.testing.assert_allclose(values[:-2], EXPECTED["q_record"][:-2], rtol=0.1)


@pytest.mark.parametrize(
    ("name", "env", "tolerance"),
    [
        ("ppo_masked", "environments:Doors-v0", 1e-3),
        # An iteration of SAC has many updates, whose recipe may change.
        ("sac", "Pendulum-v1", 0.3),
        ("sac_searching", "MountainCarContinuous-v0", 1e-3),
    ],
)
def test_a_half_finished_run_resumes(name, env, tolerance, tmp_path):
    run = shutil.copytree(FORMAT3 / name, tmp_path / name)
    length = ["--iterations", "20"] if name == "sac_searching" else []
    assert main(["train", env, "--out", str(run), "--resume", *length]) == 0
    log = bf.read_log(run)
    assert log["Iteration"].tolist() == list(range(20 if length else 6))
    for key in (key for key in EXPECTED if key.startswith(f"{name}/")):
        expected = EXPECTED[key][:4].copy()
        if key == "sac/policy_Entropy":  # That release's target did not fall with the run.
            expected[3] += log["policy_TargetEntropy"][3] - log["policy_TargetEntropy"][2]
        np.testing.assert_allclose(log[key.split("/")[1]][:4], expected, rtol=tolerance)
    if name == "sac":
        assert len(bf.load(run / "model.npz").state_dict()["own.steps.rewards"]) == 6 * 800


def test_a_run_of_sac_gives_its_policy_alone_since_it_has_no_whole_episodes():
    run = bf.train("Pendulum-v1", start_from=FORMAT3 / "sac", steps=200, iterations=1, seed=0)
    assert len(run.baseline.state_dict()["own.steps.rewards"]) == 200
